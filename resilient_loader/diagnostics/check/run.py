"""The call that users make."""

from __future__ import annotations

import multiprocessing
import time
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resilient_loader.compat import linux
from resilient_loader.diagnostics.check.findings import Findings
from resilient_loader.diagnostics.check.holdings import Holdings
from resilient_loader.diagnostics.check.report import CheckReport
from resilient_loader.diagnostics.check.resuming import resume_warnings
from resilient_loader.diagnostics.check.scan import scan
from resilient_loader.errors import WorkerError
from resilient_loader.fetch.config import collect_user_objects
from resilient_loader.integrations.accelerate import is_our_class
from resilient_loader.integrations.installation import installed_options
from resilient_loader.options import AUTO_SECONDS, OPTIONS, Options, check_number
from resilient_loader.reporting import log

_NOT_SURVIVED = "crashes and hangs: this dataset cannot be used in a worker, so it was read in the main process"
_FIXED = ("on_error", "max_failure_rate", "on_event")


def check(loader: DataLoader[Any], max_samples: int | None = None, **options: Any) -> CheckReport:
    """Read a loader's data once, with its workers and without training, and report what is wrong with it.

    The loader, its dataset and the random generators are left as they were.

    Args:
        loader: torch's `DataLoader`, ours, or a subclass of either.
        max_samples: Stop after this many. An endless stream or sampler needs it.
        options: Keywords of `ResilientDataLoader` that hold for this check, such as `watchdog_timeout=10`.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(f"check needs a DataLoader, but got a {type(loader).__name__}: pass DataLoader(dataset)")
    if max_samples is not None:
        check_number("max_samples", max_samples, least=1, whole=True)
    began, settings = time.monotonic(), _options_for(loader, options)
    user_objects = collect_user_objects(loader.dataset, loader.collate_fn, loader.worker_init_fn, settings)
    holdings = Holdings(user_objects, settings, forks_unprotected=_forks_unprotected(loader))
    can_fork = linux.AVAILABLE and holdings.can_be_forked and not multiprocessing.current_process().daemon
    in_process = not (loader.num_workers or can_fork)
    findings = scan(loader, settings, max_samples, in_process=in_process)
    if not (loader.num_workers or in_process) and _blames_the_worker(findings, loader, settings):
        in_process, findings = True, scan(loader, settings, max_samples, in_process=True)
    report = findings.report(time.monotonic() - began, holdings)
    if in_process:
        report = replace(report, unseen=(*report.unseen, _NOT_SURVIVED))
    elif (
        isinstance(loader.dataset, IterableDataset)
        and findings.good_samples
        and not (report.failures or findings.was_interrupted)
    ):
        report = replace(report, warnings=(*report.warnings, *resume_warnings(loader, settings)))
    if findings.was_interrupted:  # An hour's findings are not thrown away.
        log(str(report))
        raise KeyboardInterrupt
    return report


def _options_for(loader: DataLoader[Any], given: dict[str, Any]) -> Options:
    for name in given:
        if name not in OPTIONS or name in _FIXED:
            raise TypeError(f"check() got an unexpected keyword argument {name!r}")
    own = Options.of(loader) if is_our_class(type(loader)) else installed_options(loader)
    is_stream = isinstance(loader.dataset, IterableDataset)
    # A second death tells a bad sample from bad luck. A third would only cost time.
    changes: dict[str, Any] = {"max_restarts": min(own.max_restarts, 1), "on_event": None}
    if own.watchdog_timeout == "auto" and (loader.timeout or not is_stream):
        changes["watchdog_timeout"] = loader.timeout or AUTO_SECONDS  # "auto" would wait for ever on an endless loop.
    if is_stream:
        changes["concurrency"] = 1
    return replace(own, **(changes | given), on_error="raise" if is_stream else "skip")


def _forks_unprotected(loader: DataLoader[Any]) -> bool:
    if loader.num_workers < 2 or is_our_class(type(loader)) or hasattr(loader._get_iterator, "_resilient_wrapper"):
        return False
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    return (method or multiprocessing.get_all_start_methods()[0]) == "fork"


def _blames_the_worker(findings: Findings, loader: DataLoader[Any], options: Options) -> bool:
    """Whether a loader without workers has failed only because it was read in one, as with a dataset that uses CUDA."""
    errors = [failure.error for failure in findings.failures.values()]
    may_be_fatal = any(isinstance(error, WorkerError) for error in errors)
    if findings.good_samples or findings.was_interrupted or may_be_fatal or not errors:
        return False
    return scan(loader, replace(options, max_attempts=1), 1, in_process=True).good_samples > 0
