"""Fetch batches from an iterable dataset, and find the place again after an error, a death or a checkpoint.

reader    one live iterator, cut into batches
exact     the default: replay from a snapshot, and check what comes against what was delivered
inexact   `stream_recovery="approximate"` and `"restart"`
"""
