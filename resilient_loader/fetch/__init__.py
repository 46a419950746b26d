"""Indices in, a batch and a state out. Workers and `num_workers=0` use the same pipeline, from `build_fetcher`.

pipeline     the one function that assembles a `fetcher.Fetcher`
map_style/   a batch of a map-style dataset
streams/     a batch of an iterable dataset, and the way back to its place after a failure
retrying/    where a retry is carried out
waits/       what the fetching threads are waiting for, which the watchdog needs to know
"""
