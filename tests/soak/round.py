"""One round: torch's loader without faults, then ours with them."""

import collections
import contextlib
import dataclasses
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import random
import tempfile
import zlib
from typing import NamedTuple

import numpy as np
import psutil
import torch
import urllib3

from resilient_loader import DataLoader, StatefulDataLoader, options
from resilient_loader.compat import linux
from resilient_loader.errors import ReplayError, ResourceError
from resilient_loader.testing import FaultProxy
from tests.soak.datasets import KINDS, SHORTAGE, Traps, is_shortage
from tests.soak.hazards import HAZARDS
from tests.soak.scenario import AUTO_SECONDS
from tests.soak.striker import Striker
from tests.support.census import left_behind, take_census
from tests.support.faults import seed_all
from tests.support.peers import AnswerServer
from tests.support.resuming import through_json

_ANY_TIME = contextlib.nullcontext()
_REAL_LIMIT = options.AUTO_SECONDS


class Outcome(NamedTuple):
    faults: collections.Counter
    recoveries: collections.Counter
    batches: int
    memory: int  # the private bytes of the main process afterwards


class Epoch(NamedTuple):
    batches: list  # their checksums
    draws: list  # what the loop drew from the generators after each


def play(scenario, stores):
    """`stores` has the port and the CA file of each source. Raises for a wrong batch or a leak."""
    options.AUTO_SECONDS = _REAL_LIMIT if scenario.outage else AUTO_SECONDS
    quiet, expected = KINDS[scenario.kind](scenario, Traps()), []
    control = dataclasses.replace(scenario, preemptions=())
    train(lambda: torch.utils.data.DataLoader(quiet, **scenario.torch_args), control, expected)
    _start_helpers(scenario.our_args.get("multiprocessing_context"))
    gc.collect()
    before = take_census()
    actual, faults, recoveries = _play_with_faults(scenario, stores, before["processes"])
    _compare(actual, expected, in_order=scenario.torch_args["in_order"], is_whole=not recoveries["stated error"])
    gc.collect()
    assert not (leaks := left_behind(before, seconds=5)), f"left behind: {leaks}"
    linux.release_freed_memory()
    batches = sum(len(epoch.batches) for epoch in actual)
    return Outcome(faults, recoveries, batches, psutil.Process().memory_full_info().uss)


def train(make_loader, scenario, epochs, starting=_ANY_TIME):
    """Appends to `epochs` as it goes, so that what came before an error is kept."""
    seed_all(scenario.seed % 2**32)
    loader = make_loader()
    for number, limit in enumerate(scenario.epochs):
        epochs.append(epoch := Epoch([], []))
        held = collections.deque()
        with starting:
            batches = iter(loader)
        try:
            while len(epoch.draws) != limit and (batch := next(batches, None)) is not None:
                epoch.draws.append((torch.rand(()).item(), random.random(), np.random.rand()))
                held.append(batch)
                if len(held) > scenario.held:
                    epoch.batches.append(_checksums(held.popleft()))
                if (number, len(epoch.draws)) in scenario.preemptions:
                    with starting:
                        state = through_json(loader.state_dict())
                        del batches, loader
                        seed_all(number)
                        loader = make_loader()
                        loader.load_state_dict(state)
                        batches = iter(loader)
        finally:
            epoch.batches.extend(map(_checksums, held))
        del batches


def _compare(actual, expected, *, in_order, is_whole):
    """After a stated error, the last epoch may stop short."""
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=is_whole)):
        if is_whole or ours is not actual[-1]:
            assert len(ours.batches) == len(theirs.batches), f"wrong batch count in epoch {number}"
        waiting = list(theirs.batches)
        for step, (batch, draws) in enumerate(zip(*ours, strict=True)):
            wanted = waiting.pop(waiting.index(batch) if not in_order and batch in waiting else 0), theirs.draws[step]
            assert (batch, draws) == wanted, f"wrong batch {step} in epoch {number}: {batch, draws}, not {wanted}"


def _checksums(batch):
    tensors = [zlib.crc32(batch[name].numpy()) for name in ("draws", "pixels")]
    return batch["index"].tolist(), *tensors, zlib.crc32(b"".join(batch["body"]))


def _start_helpers(context):
    """multiprocessing keeps these for the life of the process, under torch's loader too."""
    if context in ("spawn", "forkserver"):
        multiprocessing.resource_tracker.ensure_running()
    if context == "forkserver":
        multiprocessing.set_forkserver_preload([__name__])
        multiprocessing.forkserver.ensure_running()


def _play_with_faults(scenario, stores, bystanders):
    actual, events = [], []
    with contextlib.ExitStack() as stack:
        traps = Traps(scenario.traps, stack.enter_context(tempfile.TemporaryDirectory()))
        proxy = url = ca_file = None
        if scenario.source != "memory":
            port, ca_file = stores[scenario.source]
            proxy = stack.enter_context(FaultProxy(port, seed=scenario.seed, **scenario.proxy_rates))
            url = f"{scenario.source}://127.0.0.1:{proxy.port}/data/"
        server = stack.enter_context(AnswerServer(scenario.late_answers))
        loader_class = StatefulDataLoader if scenario.preemptions else DataLoader
        datasets, spared = [], collections.Counter()
        stack.callback(lambda: [dataset.close() for dataset in datasets])

        def make_loader():
            hazard = scenario.hazard and HAZARDS[scenario.hazard](traps, server.address)
            datasets.append(dataset := KINDS[scenario.kind](scenario, traps, url, ca_file, hazard))
            if url:
                before = proxy.faults.copy()
                with contextlib.suppress(urllib3.exceptions.HTTPError):
                    dataset.pool.request("GET", f"{url}0", timeout=1)
                spared.update(proxy.faults - before)
            return loader_class(
                dataset,
                collate_fn=traps.collate,
                worker_init_fn=traps.start_worker,
                reinit_fn=traps.end_shortage,
                retry_on=is_shortage,
                on_event=lambda event: events.append((event.kind, event.message)),
                **scenario.torch_args,
                **scenario.our_args,
            )

        with Striker(scenario, proxy, bystanders) as striker:
            try:
                train(make_loader, scenario, actual, striker.shortage)
            except (ResourceError, ReplayError) as error:
                name = scenario.hazard and HAZARDS[scenario.hazard].name_in_error
                if not name or name not in str(error):
                    raise
                events.append(("stated error", ""))
            gc.collect()
        faults = striker.struck + traps.sprung()
        faults += {"late answer": server.late_answers}
        if proxy:
            faults.update({f"proxy {fault}": count for fault, count in (proxy.faults - spared).items()})
    assert not scenario.outage or any(name.startswith("outage") for name in faults), "the outage did not strike"
    events += [("resume", "")] * (len(datasets) - 1)
    for kind, message in events:
        if SHORTAGE in message:
            faults[f"no descriptors in {'a worker' if kind == 'retry' else 'the main process'}"] += 1
    return actual, faults, collections.Counter(kind for kind, _ in events)
