"""The files, connections and locks that a dataset holds.

`object_graph` finds them, and `adapters` knows each type. `isolation` gives each forked worker its own descriptors.
`manager` resets them after a fork and renews them before a retry. `pickled_objects` sends them to a worker that is not
forked.
"""
