"""Read a copy of a loader once with the usual iterators, and hand what its fetchers say to the `Findings`."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from resilient_loader import random_state
from resilient_loader.diagnostics.check.epoch import IndexSource, copy_loader
from resilient_loader.diagnostics.check.fetchers import Scanner
from resilient_loader.diagnostics.check.findings import Findings
from resilient_loader.diagnostics.check.progress import ProgressBar
from resilient_loader.fetch.batch import list_indices
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.iterators.base import END, BaseIterator
from resilient_loader.iterators.context import IteratorContext, LoaderHistory
from resilient_loader.iterators.factory import check_concurrency
from resilient_loader.iterators.multi_process import MultiProcessIterator
from resilient_loader.iterators.single_process import SingleProcessIterator
from resilient_loader.options import Options
from resilient_loader.recovery.inventory import Places
from resilient_loader.recovery.snapshot import Snapshot
from resilient_loader.resources.object_graph import ObjectGraph


class _Scanning(BaseIterator):
    """Has the fetchers scan, and knows which worker and which indices each answer is about."""

    feeds_training = False
    _close: Any

    def __init__(self, loader: DataLoader[Any], iterator_context: IteratorContext, scanner: Scanner) -> None:
        self._scanner = scanner
        self.asked: deque[Sequence[Any]] = deque()
        self.latest_worker: int | None = None
        super().__init__(loader, iterator_context)

    def make_config(self, loader: DataLoader[Any], base_seed: int) -> FetchConfig:
        config = super().make_config(loader, base_seed)
        options = replace(config.options, verify=self.is_stream and config.options.verify)  # No batch is used.
        return replace(config, options=options, scanner=self._scanner, snapshot_every=loader.batch_size or 1)

    def next_indices(self) -> tuple[Any, tuple[Any, ...]]:
        item, _ = super().next_indices()
        if item is not END:
            self.asked.append(() if self.is_stream else list(list_indices(item, self.batched)))
        return item, ()

    def check_losses(self, worker: int | None, *_: Any) -> None:
        self.latest_worker = worker

    def count(self, *_: Any, **__: Any) -> None:
        """No loop is waiting, and no sample is delivered."""

    def close(self) -> None:
        self._close()


class _InWorkers(_Scanning, MultiProcessIterator):
    pass


class _InProcess(_Scanning, SingleProcessIterator):
    pass


def scan(loader: DataLoader[Any], options: Options, max_samples: int | None, *, in_process: bool) -> Findings:
    is_stream = isinstance(loader.dataset, IterableDataset)
    tells_worker_id = loader.worker_init_fn is not None or isinstance(loader.dataset, IterDataPipe)
    batched = loader.batch_sampler is not None
    scanner = Scanner(loader.num_workers, batched, loader.batch_size, loader.drop_last, tells_worker_id)
    with contextlib.ExitStack() as stack:
        stack.enter_context(random_state.preserved())
        indices = None if is_stream else IndexSource(loader, max_samples)
        findings = Findings(loader, indices, max_samples)
        context = IteratorContext(options, LoaderHistory(findings.reporter))
        if in_process:  # Reading must leave the dataset as it was.
            graph = ObjectGraph({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
            stack.callback(Snapshot(Places.of(graph, deep=True)).restore)
        try:
            copy = copy_loader(loader, indices, in_process=in_process)
            context = check_concurrency(copy, context)
            iterator = (_InProcess if in_process else _InWorkers)(copy, context, scanner)
        except Exception as error:
            findings.add_error(error, None, ())
        else:
            stack.callback(iterator.close)
            total = indices.total if indices else max_samples
            # With disable=None, it shows only on a terminal.
            with ProgressBar(desc="check", total=total, unit=" samples", leave=False, disable=None, miniters=1) as bar:
                try:
                    _read(iterator, findings, bar)
                except KeyboardInterrupt:
                    findings.was_interrupted = True
    return findings


def _read(iterator: _Scanning, findings: Findings, bar: ProgressBar) -> None:
    while findings.wants_more:
        try:
            answer = next(iterator)
        except StopIteration:
            return
        except Exception as error:
            answer = error
        if not iterator.asked:  # No batch is to blame: the iterator itself has broken.
            raise answer
        if isinstance(answer, Exception):
            findings.add_error(answer, iterator.latest_worker, iterator.asked.popleft())
        else:
            findings.add(answer, iterator.latest_worker, iterator.asked.popleft())
        if findings.failures:
            bar.set_postfix_str(f"{len(findings.failures):,} failed", refresh=False)
        bar.update(findings.samples - bar.n)
