"""Name what the training loop waits for, and the one setting to change."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch.utils.data import IterableDataset

from resilient_loader.compat import cpu
from resilient_loader.compat.torch_internals import has_bulk_read
from resilient_loader.diagnostics.timing.loop_profile import LoopProfile
from resilient_loader.reporting import Reporter
from resilient_loader.resources.thread_safety import threads_can_share

Bottleneck = Literal["training", "io", "compute", "collate", "transfer", "backoff", "replay"]

CAUSES: dict[Bottleneck, str] = {
    "training": "the training step",
    "io": "I/O",
    "compute": "computing samples",
    "collate": "collating",
    "transfer": "the transfer of batches",
    "backoff": "the backoff before retries",
    "replay": "a replay after a fault or a resume",
}

_TOLERABLE_WAIT = 0.2  # of the loop's time
_UNEVEN = 0.4  # Workers that are this idle while the loop waits are held up by each other's slow batches.
_WORTH_A_WORKER = 0.0003  # seconds for a batch, below which handing it over costs as much as making it
_MIN_THREADS, _MAX_THREADS, _MAX_IO_WORKERS, _MAX_PREFETCH = 4, 64, 16, 16
_SHARD = "Each worker must yield only its own share of the stream"
_REMEDIES: dict[Bottleneck, str] = {
    "io": "Keep the data closer, or read it in larger pieces",
    "compute": "Make the samples cheaper, or give the job more cores",
    "collate": "Make collate_fn cheaper, or give the job more cores",
    "transfer": "Send fewer and denser batches: a few tensors of a small dtype, and not many Python objects",
    "backoff": "The log has the errors. Mend their source, or if it is a rate limit, ask for less at once",
    "replay": "Give a stream state_dict() and load_state_dict(), so that it need not be read again from its start",
}


class Remedy(NamedTuple):
    setting: tuple[str, Any] | None
    text: str


class Finding(NamedTuple):
    bottleneck: Bottleneck
    shares: dict[str, float]  # of the workers' time: the four bottlenecks that are theirs, and "idle"
    remedy: Remedy


def find_bottleneck(profile: LoopProfile, dataset: Any) -> Finding:
    shares = _shares(profile)
    waited, elapsed = _after_warm_up(profile)
    if max(waited, min(sum(profile.delays.seconds.values()), profile.waited)) <= _TOLERABLE_WAIT * elapsed:
        return Finding("training", shares, Remedy(None, "The loader keeps up"))
    delays: list[Bottleneck] = ["backoff", "replay"]
    if profile.delays.seconds[delay := max(delays, key=profile.delays.seconds.__getitem__)] > profile.waited / 2:
        return Finding(delay, shares, Remedy(None, _REMEDIES[delay]))
    if profile.sampling > profile.waited / 2:
        return Finding("compute", shares, Remedy(None, "No setting will help. The loop waits for its sampler"))
    working: list[Bottleneck] = ["compute", "io", "collate", "transfer"]
    bottleneck = "transfer" if profile.mostly_receives else max(working, key=shares.__getitem__)
    advisor = _Advisor(profile, dataset, shares, speedup=elapsed / max(elapsed - waited, elapsed / 100))
    return Finding(bottleneck, shares, advisor.remedy(bottleneck, waited))


def hint_at_bottleneck(profile: LoopProfile, dataset: Any, reporter: Reporter) -> None:
    finding = find_bottleneck(profile, dataset)
    if finding.bottleneck != "training":
        problem = f"the loop has mostly waited for batches for a minute. The bottleneck is {CAUSES[finding.bottleneck]}"
        reporter.advise("waiting", f"{problem}. {finding.remedy.text}. resilient_loader.diagnose(loader) says more")


def _after_warm_up(profile: LoopProfile) -> tuple[float, float]:
    """The seconds waited, and all the seconds. Whatever the settings, a job must start and stop its workers once."""
    start = profile.first_turnover if profile.batches > 1 else 0.0
    return profile.waited - start, profile.elapsed - start


def _shares(profile: LoopProfile) -> dict[str, float]:
    timings, settings = profile.timings, profile.settings
    io = timings.reading * timings.usage.io_share
    seconds = {"io": io, "compute": timings.reading - io, "collate": timings.collating, "transfer": timings.sending}
    if settings.num_workers:
        seconds["idle"] = timings.idle
    else:  # The loader is idle while the loop trains, and has nothing to transfer unless it pins.
        seconds["idle"] = sum(seconds.values()) * (profile.elapsed / profile.waited - 1) if profile.waited else 0.0
        if not settings.pin_memory:
            seconds.update(compute=seconds["compute"] + timings.sending, transfer=0.0)
    total = sum(seconds.values()) or 1.0
    return {name: max(each, 0.0) / total for name, each in seconds.items()}


class _Advisor:
    """`speedup` is how many times faster the loader must be for the loop not to wait."""

    def __init__(self, profile: LoopProfile, dataset: Any, shares: dict[str, float], speedup: float) -> None:
        self._profile, self._settings, self._dataset, self._shares = profile, profile.settings, dataset, shares
        self._speedup, self._cores = speedup, cpu.usable_cores()
        self._is_stream = isinstance(dataset, IterableDataset)
        timings = profile.timings
        self._per_batch = (timings.reading + timings.collating + timings.sending) / profile.batches

    def remedy(self, bottleneck: Bottleneck, waited: float) -> Remedy:
        """The first that applies."""
        candidates: list[Callable[[], Remedy | None]]
        if self._profile.mostly_receives:
            candidates = [self._no_workers]
        elif bottleneck == "io":
            candidates = [self._more_threads, self._deeper_prefetch, self._more_waiting_workers]
        else:
            candidates = [self._deeper_prefetch, self._a_worker_for_each_core]
        if self._profile.later_turnover > waited / 2:
            candidates.insert(0, self._keep_workers)
        found = (remedy for candidate in candidates if (remedy := candidate()))
        return next(found, Remedy(None, f"No setting will help. {_REMEDIES[bottleneck]}"))

    def _keep_workers(self) -> Remedy | None:
        """If an epoch's start takes longer than a few batches, it is the workers that start slowly."""
        is_slow = self._profile.later_turnover > 2 * self._per_batch * (self._profile.epochs - 1)
        if not self._settings.num_workers or self._settings.persistent_workers or not is_slow:
            return None
        return _change("persistent_workers", True, "Most of the waiting is for new workers, at each epoch's start")

    def _no_workers(self) -> Remedy | None:
        timings = self._profile.timings
        if timings.reading + timings.collating >= self._profile.receiving or self._settings.pin_memory:
            return None
        return _change("num_workers", 0, "Receiving a batch from a worker takes longer than making it")

    def _more_threads(self) -> Remedy | None:
        threads, usage = self._settings.concurrency, self._profile.timings.usage
        if threads == "auto" or self._is_stream:
            return None
        until_busy = usage.wall / usage.cpu if usage.cpu > 0 else math.inf  # the threads that keep one core busy
        wanted = min(max(2 * threads * self._speedup, _MIN_THREADS), max(until_busy, 2), _MAX_THREADS)
        wanted = 2 ** round(math.log2(wanted))
        if wanted <= threads or (threads == 1 and not self._suits_threads()):
            return None
        return _change("concurrency", wanted, "Each process then waits for that many samples at once")

    def _suits_threads(self) -> bool:
        dataset = self._dataset
        return not (self._profile.timings.unshareable or has_bulk_read(dataset)) and threads_can_share(dataset)

    def _deeper_prefetch(self) -> Remedy | None:
        depth = self._settings.prefetch_factor or 0
        if self._settings.num_workers < 2 or self._shares["idle"] < _UNEVEN or depth >= _MAX_PREFETCH:
            return None
        return _change("prefetch_factor", min(4 * depth, _MAX_PREFETCH), "Workers stand idle during a slow batch")

    def _more_waiting_workers(self) -> Remedy | None:
        """A worker that waits needs no core of its own."""
        busy = 1 - self._shares["io"] / (1 - self._shares["idle"])
        limit = min(int(self._cores / max(busy, 0.01)), max(_MAX_IO_WORKERS, self._cores))
        return self._more_workers(limit, "More processes then wait at once")

    def _a_worker_for_each_core(self) -> Remedy | None:
        if self._settings.num_workers > self._cores:
            return _change("num_workers", self._cores, "More workers than cores only take turns")
        if self._cores == 1:
            return None
        return self._more_workers(self._cores, f"This process may use {self._cores} cores")

    def _more_workers(self, limit: int, reason: str) -> Remedy | None:
        workers = self._settings.num_workers
        wanted = min(math.ceil(max(workers, 1) * self._speedup), limit)
        if wanted <= workers or self._per_batch < _WORTH_A_WORKER:
            return None
        return _change("num_workers", wanted, f"{reason}. {_SHARD}" if self._is_stream else reason)


def _change(name: str, value: Any, reason: str) -> Remedy:
    return Remedy((name, value), f"Set {name}={value!r}. {reason}")
