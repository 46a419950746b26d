"""Tell a hang from slow, healthy work, and decide what to do about it.

condition       what a thread that makes no progress is doing
watchdog        when that is a stall
backup_policy   when to try the same work in a second worker, and what that proves
policy          whether a stalled worker is killed, kept or given up

Those decide, and do no I/O. `health` and `backup` carry the watching out.
"""
