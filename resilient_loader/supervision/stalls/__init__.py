"""Tell a hang from slow, healthy work, and decide what to do about it.

condition   what a thread that makes no progress is doing
watchdog    when to raise an alarm
policy      whether the worker is killed, kept, or stopped while a new one is tried

Those decide, and do no I/O. `health` carries the watching out.
"""
