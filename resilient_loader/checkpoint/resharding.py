"""Turn a checkpoint into one for another world size or batch size.

Any one rank's checkpoint tells how much of the epoch all ranks have used. That count is trusted only on evidence: the
order that this job's sampler makes must give the saved checksum when it is dealt out in the old way, and the sampler's
own batches when it is dealt out in the new way.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from resilient_loader.checkpoint.dealing import Dealer, Remainder, Shard
from resilient_loader.checkpoint.records import NO_RANK, Checkpoint, EpochPosition, LoaderSpec
from resilient_loader.checkpoint.resume_policy import STREAM, misfit
from resilient_loader.checkpoint.rng_registry import epochs_in
from resilient_loader.checkpoint.sampler_replay import SamplerReplay, SamplerTrace
from resilient_loader.checksum import WHOLE, WHOLE_VERSION

_OR_START_ANEW = "Resume with the earlier ranks and batch size, or leave the loader's state out to begin the epoch anew"
_STREAM = f"Only the stream knows which samples are left, so they cannot be dealt out anew. {_OR_START_ANEW}"
_OTHER_SAMPLER = (
    "The rest of an epoch can be dealt out anew only if both jobs use a DistributedSampler, with its usual sharding "
    f"and plain batches. One with num_replicas=1 and rank=0 serves a single process. {_OR_START_ANEW}"
)
_OTHER_ORDER = (
    "The rest of the epoch cannot be dealt out anew, because the sampler does not give the order that the saved job "
    f"had. Give it that job's seed, shuffle and drop_last. {_OR_START_ANEW}"
)
_OUT_OF_ORDER = (
    "With in_order=False, one rank's state does not tell which samples the others have used, so the rest of the epoch "
    f"cannot be dealt out anew. {_OR_START_ANEW}"
)


class Resharded(NamedTuple):
    checkpoint: Checkpoint  # it is no rank's own
    batches_left: int  # in the saved epoch, on each rank
    message: str  # for the log


class _Change(NamedTuple):
    name: str
    saved: int | None
    here: int | None


def is_needed(checkpoint: Checkpoint, spec: LoaderSpec, replay: SamplerReplay) -> bool:
    return bool(_changes(checkpoint, spec, replay))


def reshard(checkpoint: Checkpoint, loader: DataLoader[Any], spec: LoaderSpec, replay: SamplerReplay) -> Resharded:
    """Raises ValueError, with the remedy, if the rest of the epoch cannot be dealt out. Changes nothing."""
    dealer, saved, changes = Dealer(replay.sampler), checkpoint.position, _changes(checkpoint, spec, replay)
    try:
        if not dealer.is_distributed and _depends_on_saved_pass(checkpoint):
            raise _Refused(_STREAM if spec.kind == STREAM else _OTHER_SAMPLER)
        if saved is None or saved.finished:
            remainder, samples_left = None, 0
        elif saved.delivered_out_of_order or (not loader.in_order and checkpoint.num_workers > 1):
            raise _Refused(_OUT_OF_ORDER)
        else:
            remainder = _remainder_of(checkpoint, saved, dealer, replay)
            samples_left = len(dealer.sampler.dataset) - remainder.used
    except _Refused as refusal:
        raise ValueError(f"{misfit(*changes[0])}. {refusal}") from refusal.__cause__

    workers = saved.workers if saved and spec.kind != STREAM else ()  # They are only checked against.
    position = EpochPosition(0, 0, workers, finished=not remainder) if remainder or workers else None
    epochs = epochs_in(remainder.rng_states if remainder else checkpoint.rngs)
    trace = SamplerTrace(None, {}, remainder=remainder)
    earlier = checkpoint.earlier if remainder or position else checkpoint.earlier.after(saved)
    return Resharded(
        Checkpoint(
            NO_RANK, checkpoint.num_workers, spec, epochs, trace, None, position, shard=replay.shard, earlier=earlier
        ),
        dealer.count(samples_left, dealer.shard, dealer.batch_size) if remainder else 0,
        _describe(changes, samples_left if remainder else None),
    )


class _Refused(Exception):
    """The checkpoint cannot be resharded. The text gives the reason and the remedy."""


def _depends_on_saved_pass(checkpoint: Checkpoint) -> bool:
    """Whether an epoch is under way, or the next goes on from the sampler's or the stream's own state."""
    has_stream_state = checkpoint.spec.kind == STREAM and checkpoint.holds_stream_position
    return not checkpoint.between_epochs or checkpoint.sampler is not None or has_stream_state


def _changes(checkpoint: Checkpoint, spec: LoaderSpec, replay: SamplerReplay) -> list[_Change]:
    saved, here = checkpoint.shard, replay.shard
    changes = [
        _Change("world size", checkpoint.spec.world_size, spec.world_size),
        _Change("batch size", checkpoint.spec.batch_size, spec.batch_size),
    ]
    if saved and here and (saved.num_replicas, here.num_replicas) != changes[0][1:]:
        changes.append(_Change("sampler's num_replicas", saved.num_replicas, here.num_replicas))
    return [change for change in changes if change.saved != change.here]


def _remainder_of(checkpoint: Checkpoint, saved: EpochPosition, dealer: Dealer, replay: SamplerReplay) -> Remainder:
    trace, batch_size = checkpoint.trace, checkpoint.spec.batch_size
    at_first_item = trace.rng_entries[0].rng_states if trace.rng_entries else epochs_in(checkpoint.rngs)
    used, rng_states = trace.remainder or Remainder(0, trace.at_iter | at_first_item)
    with replay.rngs.preserved():
        try:
            replay.rngs.set(rng_states)
            order = dealer.order()
            replay.rngs.set(rng_states)
            is_usual = len(order) == len(dealer.sampler.dataset) and _checksum(dealer.usual_batches()) == _checksum(
                dealer.deal(order, 0, dealer.shard, dealer.batch_size)
            )
        except (AssertionError, AttributeError, LookupError) as error:  # A subclass may not work as a single rank.
            raise _Refused(_OTHER_SAMPLER) from error
    if not is_usual:
        raise _Refused(_OTHER_SAMPLER)
    for shard in _possible_shards(checkpoint):
        asked = itertools.islice(dealer.deal(order, used, shard, batch_size), trace.asked)
        if _checksum(asked, trace.checksum_version) == trace.checksum:
            if saved.batches >= dealer.count(len(order) - used, shard, batch_size):
                return Remainder(len(order), rng_states)  # What `drop_last` has dropped does not come back.
            return Remainder(used + saved.batches * (batch_size or 1) * shard.num_replicas, rng_states)
    raise _Refused(_OTHER_ORDER)


def _possible_shards(checkpoint: Checkpoint) -> Iterator[Shard]:
    """Format 1 does not name the saved shard. It is most likely the rank's own, but ranks may have shared one."""
    if checkpoint.shard is not None:
        yield checkpoint.shard
        return
    world_size = checkpoint.spec.world_size
    yield Shard(world_size, checkpoint.rank)
    for num_replicas in range(world_size, 0, -1):
        if world_size % num_replicas == 0:
            yield from (Shard(num_replicas, rank) for rank in range(num_replicas))


def _checksum(batches: Iterable[Any], version: int = WHOLE_VERSION) -> int:
    checksum = 0
    for batch in batches:
        checksum = WHOLE[version](batch, checksum)
    return checksum


def _describe(changes: Sequence[_Change], samples_left: int | None) -> str:
    changed = " and ".join(f"the {name} has changed from {old} to {new}" for name, old, new in changes)
    outcome = "the next epoch is an ordinary one"
    if samples_left is not None:
        outcome = f"the {samples_left} samples left in this epoch are dealt out anew"
    return f"{changed}, so {outcome}; the random numbers are not restored"
