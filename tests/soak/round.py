"""One round: torch's loader without faults, then ours with them."""

import collections
import contextlib
import gc
import itertools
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

from resilient_loader import DataLoader
from resilient_loader.compat import linux
from resilient_loader.testing import FaultProxy
from tests.soak.datasets import KINDS, SHORTAGE, Traps, is_shortage
from tests.soak.striker import Striker
from tests.support.census import left_behind, take_census
from tests.support.faults import seed_all


class Outcome(NamedTuple):
    faults: collections.Counter
    recoveries: collections.Counter
    batches: int
    memory: int  # the private bytes of the main process afterwards


def play(scenario, stores):
    """`stores` has the port and the CA file of each source. Raises for a wrong batch or a leak."""
    quiet = KINDS[scenario.kind](scenario, Traps())
    expected = train(torch.utils.data.DataLoader(quiet, **scenario.torch_args), scenario, contextlib.nullcontext())
    _start_helpers(scenario.our_args.get("multiprocessing_context"))
    gc.collect()
    before = take_census()
    actual, faults, recoveries = _play_with_faults(scenario, stores, before["processes"])
    for epoch, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        for number, (got, wanted) in enumerate(itertools.zip_longest(ours, theirs)):
            assert got == wanted, f"wrong batch {number} in epoch {epoch}: {got}, where torch gives {wanted}"
    gc.collect()
    assert not (leaks := left_behind(before, seconds=5)), f"left behind: {leaks}"
    linux.release_freed_memory()
    return Outcome(faults, recoveries, sum(map(len, actual)), psutil.Process().memory_full_info().uss)


def train(loader, scenario, starting):
    """For each epoch, what the loop saw of each batch, and what it drew from the generators afterwards."""
    seed_all(scenario.seed % 2**32)
    epochs = []
    for limit in scenario.epochs:
        with starting:
            batches = iter(loader)
        held, seen, draws = collections.deque(), [], []
        for batch in itertools.islice(batches, limit):
            draws.append((torch.rand(()).item(), random.random(), np.random.rand()))
            held.append(batch)
            if len(held) > scenario.held:
                seen.append(_checksums(held.popleft()))
        del batches
        seen += map(_checksums, held)
        epochs.append(list(zip(seen if loader.in_order else sorted(seen), draws, strict=True)))
    return epochs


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
    events = []
    with contextlib.ExitStack() as stack:
        traps = Traps(scenario.traps, stack.enter_context(tempfile.TemporaryDirectory()))
        proxy = url = ca_file = None
        if scenario.source != "memory":
            port, ca_file = stores[scenario.source]
            proxy = stack.enter_context(FaultProxy(port, seed=scenario.seed, **scenario.proxy_rates))
            url = f"{scenario.source}://127.0.0.1:{proxy.port}/data/"
        dataset = KINDS[scenario.kind](scenario, traps, url, ca_file)
        if url:
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                dataset.pool.request("GET", f"{url}0", timeout=1)
            stack.callback(dataset.pool.clear)
        spared = proxy.faults if proxy else None
        loader = DataLoader(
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
            actual = train(loader, scenario, striker.shortage)
            del loader
        faults = striker.struck + traps.sprung()
        if proxy:
            faults.update({f"proxy {fault}": count for fault, count in (proxy.faults - spared).items()})
    assert not scenario.outage or any(name.startswith("outage") for name in faults), "the outage did not strike"
    for kind, message in events:
        if SHORTAGE in message:
            faults[f"no descriptors in {'a worker' if kind == 'retry' else 'the main process'}"] += 1
    return actual, faults, collections.Counter(kind for kind, _ in events)
