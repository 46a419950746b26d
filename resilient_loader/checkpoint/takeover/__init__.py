"""Go on from a position that no loader of ours on this rank has recorded, such as one in a state of torchdata's.

Such a position has no checksums and no generator states. So it is not turned into a `Checkpoint`: an epoch is begun
there, and is recorded like any other from then on.

- `torchdata.read` turns torchdata's dict into a `tracker.Takeover`, or says which part of it does not fit.
- `tracker.take_over` begins the epoch. A stream's own state is loaded in `fetch/streams/given_start.py`.
"""
