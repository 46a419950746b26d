"""Do failed work again, and show from facts that its result is right. Start with `ladder`.

ladder         what follows from each finding, and in which order a new process tries to take over
places, values the parts of the user's objects that can change
references     which objects those may keep alive
inventory      finds those places in a graph
snapshot       those places at one moment, and the way back there
view           those places by path
change_kinds   the ways in which they change
holdings       what fetching has changed, and the part of it that another process can be given
plain          the values that can be carried, as JSON
dataset_state  the dataset's own `state_dict`
in_place       rung 2: a retry in the same process
out_of_reach   watches, during that retry, what the snapshot leaves out
own_failures   recognises a dataset that counts its own failures
check          rung 3: compares what is fetched again with what was delivered
effects/       what work has done outside the process
"""
