"""What is measured, and against which targets. A workload is a function from the set-up to a section of the report."""

from __future__ import annotations

import importlib
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import resilient_loader
from benchmarks import datasets, overheads, race, recovery, shards
from benchmarks.datasets import Archive, Objects, Website
from benchmarks.hangs import HANGS, seconds_lost
from benchmarks.loaders import (
    Contender,
    grain_by_batch,
    grain_by_sample,
    ours,
    spdl_by_batch,
    spdl_by_sample,
    stateful,
    stock,
)
from benchmarks.measure import Scales, Spread, apart, side_by_side
from benchmarks.race import Entry, Race
from benchmarks.report import Goal, Section, race_table, table


@dataclass(frozen=True)
class Setup:
    folder: str
    server: tuple[int, str]
    quick: bool

    def scaled(self, size: int) -> int:
        return size // 16 if self.quick else size

    def rounds(self, number: int) -> int:
        return 1 if self.quick else number

    def run(self, plan: Race) -> list[Entry]:
        return race.run(replace(plan, size=self.scaled(plan.size), rounds=self.rounds(plan.rounds)))


_IDLE_SECONDS = 3
_DROP_INS = [ours(2), stock(2), stock(0), stateful(2)]
_PARALLEL = [*_DROP_INS, spdl_by_batch(2), grain_by_batch(threads=2), grain_by_batch(workers=2)]
_IN_MEMORY = [*_PARALLEL, spdl_by_batch(1), grain_by_batch()]  # here a second thread may only contend for the GIL


def tabular(setup: Setup) -> Section:
    description = "Rows of 32 floats and a label, from memory"
    return _throughput(setup, Race(description, datasets.Rows, 96_000, 64, 2, _IN_MEMORY), target=3)


def tokens(setup: Setup) -> Section:
    description = "Dicts of four 512-token tensors and an index, from memory"
    return _throughput(setup, Race(description, datasets.Tokens, 19_200, 16, 2, _IN_MEMORY), target=5.5)


def images(setup: Setup) -> Section:
    description = "Float images of 3 x 224 x 224, from memory"
    return _throughput(setup, Race(description, datasets.Images, 4096, 64, 2, _IN_MEMORY), target=6, memory=1.3)


def jpeg(setup: Setup) -> Section:
    description = "JPEGs of 500 x 375, decoded and cropped by Pillow"
    contenders = [*_PARALLEL, ours(2, concurrency="auto")]
    return _throughput(setup, Race(description, datasets.Jpegs, 2560, 64, 2, contenders), target=1.6, memory=1.3)


def training(setup: Setup) -> Section:
    library = importlib.import_module("torchvision" if datasets.HAS_TORCHVISION else "PIL").__name__
    description = f"A folder of JPEGs, cropped, flipped and jittered by {library}, that a small CNN trains on"
    dataset = partial(datasets.ImageFolder, files=datasets.write_image_folder(setup.folder))
    contenders = [ours(2), stock(2), stock(0), spdl_by_batch(2), grain_by_batch(threads=2)]
    return _throughput(setup, Race(description, dataset, 1024, 32, 2, contenders, trains=True), target=1)


def remote(setup: Setup) -> Section:
    contenders = [
        ours(4, concurrency=32),
        replace(stock(4), opening="per worker", share=1 / 12),
        replace(stock(32), opening="per worker", share=1 / 3),
        replace(stateful(4), opening="per worker", share=1 / 12),
        spdl_by_sample(128),
        grain_by_sample(128),
    ]
    delay_ms = setup.scaled(100)
    far, near = _objects(setup, delay_ms), _objects(setup, 0)
    description = f"Objects of 4 KB over HTTPS, each answered after {delay_ms} ms"
    return _throughput(setup, Race(description, far, 3072, 32, 4, contenders, rounds=3, reference=near), 24)


def slow_tail(setup: Setup) -> Section:
    delay_ms, tail_ms = setup.scaled(50), setup.scaled(2000)
    contenders = [ours(2, concurrency=16, hedge=True), ours(2, concurrency=16), spdl_by_sample(32), grain_by_sample(32)]
    description = f"Objects of 4 KB over HTTPS, {delay_ms} ms away. One request in a hundred takes {tail_ms:,} ms"
    slow, even, near = (_objects(setup, *delays) for delays in ((delay_ms, tail_ms), (delay_ms,), (0,)))
    plan = Race(
        description, slow, 2048, 32, 2, contenders, rounds=3, other_rounds=1, checked_share=1 / 16, reference=near
    )
    entries = setup.run(plan)
    (usual,) = setup.run(replace(plan, dataset=even, contenders=contenders[:1]))
    usual.contender = replace(usual.contender, setting=f"{usual.contender.setting}, with no slow request")
    goal = Goal("throughput with hedge against no slow requests", entries[0].ratio(usual), "x", at_least=0.8)
    return Section(_caption(plan, entries), race_table([entries[0], usual, *entries[1:]]), [goal])


def tunes_itself(setup: Setup) -> Section:
    delay_ms, contenders = setup.scaled(100), [ours(2, concurrency="auto"), ours(2, concurrency=32)]
    far, near = _objects(setup, delay_ms), _objects(setup, 0)
    description = f"Objects of 4 KB over HTTPS, {delay_ms} ms away"
    plan = Race(description, far, 4096, 32, 2, contenders, rounds=3, checked_share=1 / 8, reference=near)
    auto, fixed = entries = setup.run(plan)
    goal = Goal('throughput of "auto" against concurrency=32', auto.ratio(fixed), "x", at_least=0.85)
    return Section(_caption(plan, entries), race_table(entries), [goal])


def _objects(setup: Setup, delay_ms: int, tail_ms: int = 0) -> Callable[..., Objects]:
    return partial(Objects, store=Website(*setup.server, delay_ms, tail_ms))


def no_workers(setup: Setup) -> Section:
    description = "The tabular rows, read in the main process"
    return _throughput(
        setup, Race(description, datasets.Rows, 96_000, 64, 0, [ours(0), stock(0), stateful(0)], 21), 0.95
    )


def cheap_samples(setup: Setup) -> Section:
    rows, goals = [], []
    for job in overheads.JOBS:
        ours, theirs, ratio = apart(partial(overheads.compare, job, setup.scaled(job.size), setup.rounds(7)))
        milliseconds = [f"{1000 * seconds.median:,.1f}" for seconds in (ours, theirs)]
        rows.append([job.name, job.description, *milliseconds, f"{ratio:.2f}"])
        goals.append(Goal(job.description, ratio, "x", at_least=job.target))
    head = ["Job", "Data", "resilient_loader, ms an epoch", "torch, ms an epoch", "Ratio"]
    return Section("Small jobs, without workers unless some are named.", table(head, rows), goals)


def idle(setup: Setup) -> Section:
    def weigh(contender: Contender, scales: Scales) -> int:
        dataset = datasets.Images(setup.scaled(2048), contender.convert)
        loaders = [contender.load(dataset, 64) for _ in range(2)]
        for loader in loaders:
            deque(loader, maxlen=0)
        time.sleep(_IDLE_SECONDS)
        return scales.added().total

    contenders = [make(2, persistent_workers=True) for make in (ours, stock)]
    mine, theirs = (apart(partial(weigh, contender, Scales())) for contender in contenders)
    caption = (
        f"Two loaders of the float images, each with 2 persistent workers, {_IDLE_SECONDS} s after their epochs: ours "
        f"add {mine / 1e6:,.0f} MB, and torch's {theirs / 1e6:,.0f} MB."
    )
    return Section(caption, "", [Goal("added memory", Spread.of([mine / theirs]), "x", at_most=1)])


def session(setup: Setup) -> Section:
    description = "Objects of 4 KB over HTTPS, with no delay, through a pool that the parent has used"
    dataset = _objects(setup, 0)
    return _throughput(setup, Race(description, dataset, 3072, 32, 2, _workarounds("a new connection", 1 / 8), 3))


def archive(setup: Setup) -> Section:
    description = "Members of 4 KB from a zip file of 5,000, which the parent has opened"
    dataset = partial(Objects, store=Archive(os.path.join(setup.folder, "archive.zip"), setup.scaled(5000)))
    return _throughput(setup, Race(description, dataset, 32_000, 32, 2, _workarounds("reopened", 1 / 250), 3))


def _workarounds(verb: str, share: float) -> list[Contender]:
    """Ours with the parent's handle, and the ways in which torch's users do without it."""
    return [
        ours(2),
        replace(stock(2), setting=f"2 workers, {verb} for each worker", opening="per worker"),
        replace(stock(2), setting=f"2 workers, {verb} for each sample", opening="per sample", share=share),
        stock(0),
    ]


def _throughput(setup: Setup, plan: Race, target: float | None = None, memory: float | None = None) -> Section:
    entries = setup.run(plan)
    goals = [Goal("throughput", entries[0].ratio(entries[1]), "x", at_least=target)] if target else []
    goals += [_memory_goal(entries, memory)] if memory else []
    return Section(_caption(plan, entries), race_table(entries), goals, entries if target else [])


def _memory_goal(entries: list[Entry], at_most: float) -> Goal:
    ratio = entries[0].memory.total / entries[1].memory.total
    return Goal("added memory", Spread.of([ratio]), "x", at_most=at_most)


def _caption(plan: Race, entries: list[Entry]) -> str:
    return f"{plan.description}: {entries[0].size:,} samples in batches of {plan.batch_size}."


def start(setup: Setup) -> Section:
    plan = Race("A short epoch of the tabular rows", datasets.Rows, 2048, 64, 2, [ours(2), stock(2)], rounds=21)
    mine, theirs = entries = setup.run(plan)
    goal = Goal("time to the first batch", mine.ratio(theirs, "first_batch"), "x", at_most=1.2)
    return Section(_caption(plan, entries), race_table(entries), [goal])


def strings(setup: Setup) -> Section:
    paths = [f"train/{number:08}.jpg" for number in range(setup.scaled(10_000_000))]
    description = f"Scattered reads from a list of {len(paths):,} Python strings"
    dataset = partial(datasets.Strings, paths=paths)
    plan = Race(description, dataset, 128_000, 256, 2, [ours(2), stock(2)], rounds=5, checked_share=1)
    mine, theirs = entries = setup.run(plan)
    goals = [
        Goal("time to the first batch", mine.ratio(theirs, "first_batch"), "x", at_most=1.2),
        _memory_goal(entries, 1),
    ]
    return Section(_caption(plan, entries), race_table(entries), goals)


def resets(setup: Setup) -> Section:
    rows, goals = [], []
    for contender, delay_ms, size in [
        (ours(4), 10, 1280),
        (ours(4, concurrency=32), 100, 3072),
    ]:
        read = partial(recovery.read_through_proxy, setup.server, delay_ms, contender, setup.scaled(size))
        rounds = []
        for seed in range(setup.rounds(3)):
            passages = {rate: apart(partial(read, rate, seed)) for rate in (0, 0.01)[:: -1 if seed % 2 else 1]}
            rounds.append((passages[0], passages[0.01]))
        ratio = Spread.of(faulty.rate / clean.rate for clean, faulty in rounds)
        rates = [f"{Spread.of(passage.rate for passage in side):,.0f}" for side in zip(*rounds, strict=True)]
        struck = sum(faulty.resets for _, faulty in rounds)
        rows.append([contender.setting, f"{delay_ms} ms", *rates, f"{ratio:.2f}", str(struck)])
        goals.append(Goal(f"throughput against faultless, {contender.setting}", ratio, "x", at_least=0.9))
    head = ["resilient_loader", "Delay", "Faultless, samples/s", "With resets, samples/s", "Ratio", "Resets in all"]
    caption = (
        "Objects of 4 KB over HTTPS in batches of 32, through a `FaultProxy` that resets 1% of the responses at their "
        "first byte."
    )
    return Section(caption, table(head, rows), goals)


def broken_shards(setup: Setup) -> Section:
    count, mine, torchs = setup.scaled(600), resilient_loader.DataLoader, torch.utils.data.DataLoader
    runs = {
        "resilient_loader, no faults": partial(shards.read, mine, count, fault_rate=0),
        "resilient_loader": partial(shards.read, mine, count, fault_rate=0.02),
        "torch, no faults": partial(shards.read, torchs, count, fault_rate=0),
        "torch, with a retry in the dataset": partial(shards.read, torchs, count, fault_rate=0.02, tries=5),
    }
    rounds = [[apart(partial(run, seed=seed)) for run in runs.values()] for seed in range(setup.rounds(3))]

    def ratio(field: str, one: int, other: int) -> Spread:
        return Spread.of(getattr(passes[one], field) / getattr(passes[other], field) for passes in rounds)

    rows = [
        [name, f"{Spread.of(it[at].rate for it in rounds):.1f}", f"{ratio('bytes_sent', at, 0).median:.3f}"]
        for at, name in enumerate(runs)
    ]
    goals = [
        Goal("throughput against faultless", ratio("rate", 1, 0), "x", at_least=0.9),
        Goal("bytes against faultless", ratio("bytes_sent", 1, 0), "x", at_most=1.1),
        Goal("late against early", Spread.of(it[1].late_against_early for it in rounds), "x", at_least=0.9),
        Goal("faultless throughput against torch's", ratio("rate", 0, 2), "x", at_least=0.97),
    ]
    caption = (
        f"A stream of {count} shards of 1 MiB, {shards.DELAY_MS} ms away, by requests. 2% of the downloads are cut."
    )
    return Section(caption, table(["Loader", "Shards/s", "Bytes against faultless"], rows), goals)


def kill(setup: Setup) -> Section:
    seconds = Spread.of(apart(recovery.seconds_to_replace_worker) for _ in range(setup.rounds(15)))
    caption = (
        f"One of two forked workers gets SIGKILL. Its replacement's first batch arrives after {seconds:.3f} seconds."
    )
    return Section(caption, "", [Goal("from SIGKILL to that worker's next batch", seconds, " s", at_most=0.5)])


def hangs(setup: Setup) -> Section:
    too_slow = [hang for hang in HANGS if hang.starts_interpreters][1:] if setup.quick else []
    runs = {hang: partial(seconds_lost, hang, setup.quick) for hang in HANGS if hang not in too_slow}
    together = [hang for hang in runs if hang.only_waits or setup.quick]
    lost = dict(zip(together, side_by_side(runs[hang] for hang in together), strict=True))
    lost |= {hang: apart(run) for hang, run in runs.items() if hang not in together}
    rows = [
        [hang.name, "An error" if hang.holds else "The right batches", f"{lost[hang]:.1f}", f"{hang.target:g}"]
        for hang in runs
    ]
    worst = Spread.of([max(lost[hang] / hang.target for hang in runs)])
    caption = "The seconds that each kind of hang adds to an epoch on the defaults, from one run each."
    caption += " The watchdog's minute is shortened for a quick run." * setup.quick
    goal = Goal("seconds lost against their target, for the worst kind", worst, "x", at_most=1)
    return Section(caption, table(["Hang", "Ends in", "Seconds lost", "Target"], rows), [goal])


WORKLOADS: dict[str, Callable[[Setup], Section]] = {
    workload.__name__: workload
    for workload in (
        *(training, tabular, tokens, images, jpeg, remote, slow_tail, tunes_itself, no_workers, cheap_samples),
        *(session, archive, resets, broken_shards, kill, hangs, start, strings, idle),
    )
}
