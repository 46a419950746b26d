"""Fetch batches from an iterable dataset, and find the place again after an error, a death or a checkpoint.

fetcher   delivers the batches, and keeps what is needed to come back
way_back  opens the stream again: from a saved state, from the epoch's start, or unchecked
reader    one live iterator, cut into batches
"""
