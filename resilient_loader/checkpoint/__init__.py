"""Save where an epoch stands, and resume from there in another process.

`stateful.py` takes and loads the state. A resume is then decided in these steps:

- `format` and `schema` turn the stored dict into a `records.Checkpoint`, unless `damage` finds it damaged.
- `resume_policy.check_compatible` decides whether this loader may use it.
- `resharding` adapts it to another world size or batch size, and `peers` decides whether it is this rank's own.
- `tracker.EpochTracker` decides what is restored: the position, the seeds and the workers' states.
- `sampler_replay.SamplerReplay` brings the sampler to the saved position. A stream is brought there in `fetch/`.

A state of torchdata's takes another way, through `takeover`.
"""
