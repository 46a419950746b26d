"""Fetch batches from an iterable dataset, and find the place again after an error, a death or a checkpoint.

fetcher        delivers the batches, and records what is needed to come back
takeover       gives a new process what earlier epochs have left
missing_edits  raises where that cannot be done
retries        does work again after an error
live_stream    where the stream should stand, and the trials that bring it back there
way_back       opens the stream again: from a saved state, from the epoch's start, or unchecked
reader         one iterator, cut into batches
"""
