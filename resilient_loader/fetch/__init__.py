"""Indices in, a batch and a state out. Workers and `num_workers=0` use the same pipeline, from `build_fetcher`.

pipeline     the one function that assembles a `fetcher.Fetcher`
map_style    a batch of a map-style dataset
executors    how its samples are run: in turn, or on threads
sample       what is done for each sample: retry it, rewind its random draws, replace it
stream       a batch of an iterable dataset, and the way back to its place after a failure
retrier      where a retry is carried out. `retry/` says which errors get one, and when
"""
