"""Try a resume of a stream after its first few batches, to tell whether it is exact, and what it costs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from resilient_loader import random_state
from resilient_loader.checkpoint.notices import NEEDS_REPLAY, REMEDY, stream_notice
from resilient_loader.checkpoint.records import Checkpoint
from resilient_loader.checkpoint.resume_policy import spec_of
from resilient_loader.checkpoint.sampler_replay import SamplerReplay
from resilient_loader.checkpoint.tracker import EpochTracker
from resilient_loader.checksum import Checksums, checksums_of
from resilient_loader.checksum.version_3 import FLOATS
from resilient_loader.compat.torch_internals import index_sampler
from resilient_loader.diagnostics.check.epoch import copy_loader
from resilient_loader.diagnostics.check.progress import QuietReporter
from resilient_loader.errors import ReplayError
from resilient_loader.iterators.context import IteratorContext, LoaderHistory
from resilient_loader.iterators.multi_process import MultiProcessIterator
from resilient_loader.options import Options

_BATCHES = 2  # of each worker, before the checkpoint and after it


def resume_warnings(loader: DataLoader[Any], options: Options) -> Iterator[str]:
    copy = copy_loader(loader, None, in_process=False)

    def read(resume: Checkpoint | None, options: Options) -> tuple[Checkpoint, list[Checksums]]:
        replay = SamplerReplay(index_sampler(copy), copy.dataset, copy.generator)
        tracker = EpochTracker(copy, replay, resume, True, 1)
        batches = MultiProcessIterator(copy, IteratorContext(options, LoaderHistory(QuietReporter()), tracker))
        with contextlib.closing(batches):
            list(itertools.islice(batches, 0 if resume else _BATCHES * copy.num_workers))
            checkpoint = Checkpoint(
                0, copy.num_workers, spec_of(copy, replay), {}, replay.trace, None, tracker.history[-1]
            )
            return checkpoint, [_without_floats(it) for it in itertools.islice(batches, _BATCHES * copy.num_workers)]

    def goes_on_from_its_state(checkpoint: Checkpoint, expected: list[Checksums]) -> bool:
        try:
            return read(checkpoint, replace(options, stream_recovery="approximate"))[1] == expected
        except Exception:  # It has just given these batches twice, so it cannot load its own state.
            return False

    options = replace(options, sync_ranks=False)
    # Any other error is the dataset's own, which the scan reports if it comes so far.
    with random_state.preserved(), contextlib.suppress(Exception):
        checkpoint, expected = read(None, options)
        if checkpoint.position is None or checkpoint.position.finished or options.stream_recovery != "exact":
            return
        try:
            read(checkpoint, options)
        except ReplayError:
            yield f"the stream cannot be resumed exactly, because it does not repeat its samples. Seed it. {REMEDY}"
            return
        if stream_notice(checkpoint.position.workers, options) or not goes_on_from_its_state(checkpoint, expected):
            yield f"{NEEDS_REPLAY}. {REMEDY}"


def _without_floats(batch: Any) -> Checksums:
    """They may have noise."""
    return {field: checksum for field, checksum in checksums_of(batch).items() if not field.endswith(FLOATS)}
