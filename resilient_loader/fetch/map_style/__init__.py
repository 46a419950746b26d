"""Fetch a batch of a map-style dataset.

fetcher     the batch: its samples, its losses and its collation
executors   how its samples are run: in turn, or on threads
sample      what is done for each sample: retry it, rewind its random draws, replace it
"""
