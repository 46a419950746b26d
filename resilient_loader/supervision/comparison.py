"""Check that a fresh interpreter gives the same samples as a fork."""

from __future__ import annotations

import contextlib
import queue
import time
from dataclasses import replace
from typing import Any

from resilient_loader.checksum import checksum_of
from resilient_loader.errors import describe, name_index
from resilient_loader.events import Event
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.reporting import Reporter
from resilient_loader.supervision.launchers import Launcher
from resilient_loader.supervision.outputs import LauncherRequest, ReceivedResult
from resilient_loader.supervision.supervisor import Supervisor
from resilient_loader.transport.batches import pack, unpack
from resilient_loader.transport.exceptions import unpack_error
from resilient_loader.transport.messages import Task, WorkerState

_MAX_SECONDS = 15.0


class _SilentReporter(Reporter):
    """The failures of a comparison are neither logged nor counted."""

    def record(self, event: Event) -> Event:
        return event


def compare_launchers(
    fresh: Launcher, fork: Launcher, config: FetchConfig, indices: list[Any], deadline: float | None
) -> tuple[bool, str | None]:
    """Whether there was something to compare with, and what speaks against `fresh`, if anything does."""
    seconds = min(config.options.stall_seconds or _MAX_SECONDS, _MAX_SECONDS)
    options = replace(config.options, watchdog_timeout=seconds, max_restarts=0, on_error="raise")
    config = replace(config, options=options)
    task = Task(0, 0, config.pipe_seed, pack((indices if config.batched else indices[0], ())))
    label = name_index(indices if len(indices) > 1 else indices[0])
    with contextlib.ExitStack() as stack:
        # Two forks run, because if they differ from each other, a difference from them proves nothing.
        supervisors = [
            Supervisor(config, launcher, _SilentReporter(), [WorkerState()]) for launcher in (fresh, fork, fork)
        ]
        for supervisor in supervisors:
            stack.callback(supervisor.stop)
            supervisor.start()
            supervisor.submit(0, task)
        from_fresh, *from_forks = (_outcome(supervisor, deadline) for supervisor in supervisors)
    forks_work = all(isinstance(outcome, int) for outcome in from_forks)
    if isinstance(from_fresh, BaseException):
        both_fail = not forks_work and type(from_fresh) is type(from_forks[0])
        return False, None if both_fail else f"it fails on {label} ({describe(from_fresh)})"
    if not forks_work or from_forks[0] != from_forks[1]:
        return False, None
    return True, None if from_fresh == from_forks[0] else f"it gives other data for {label}"


def _outcome(supervisor: Supervisor, deadline: float | None) -> int | BaseException:
    """The batch's checksum, or its error."""
    while True:
        try:
            output = supervisor.outbox.get(timeout=deadline and max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise TimeoutError from None
        if isinstance(output, ReceivedResult):
            batch, error = output.result.batch, output.result.error
            return checksum_of(unpack(batch, output.storages)) if batch else unpack_error(error or b"")
        if isinstance(output, LauncherRequest):
            return unpack_error(output.error) if output.error else RuntimeError("its process did not start")
        if isinstance(output, Exception):
            return output
