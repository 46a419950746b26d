"""Run loaders under faults drawn from a seed, and compare every batch with torch's."""

import argparse
import collections
import contextlib
import itertools
import multiprocessing.connection
import random
import sys
import time

from examples.s3_endpoint import S3Endpoint
from tests.soak.datasets import OBJECTS
from tests.soak.lane import Failure, Lane
from tests.soak.scenario import draw, draw_outage
from tests.support.store import payload

ROUNDS_PER_SEED = 100_000


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m tests.soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=25_000, help="begin no new round once this many have struck")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="random unless given")
    parser.add_argument("--outage", type=float, default=60, help="seconds of the one long outage; 0 for none")
    parser.add_argument("--lanes", type=int, default=6, help="rounds that run side by side")
    parser.add_argument("--deadline", type=float, default=180, help="seconds after which a round counts as hung")
    parser.add_argument("--round", type=int, help="play only the round with this seed, again and again")
    parser.add_argument("--keep-going", action="store_true", help="go on in the other lanes after a failure")
    return parser.parse_args()


class Tally:
    def __init__(self):
        self.faults, self.recoveries = collections.Counter(), collections.Counter()
        self.rounds = self.batches = self.failures = 0
        self._began = self._shown = time.monotonic()

    def add(self, outcome):
        self.faults += outcome.faults
        self.recoveries += outcome.recoveries
        self.rounds += 1
        self.batches += outcome.batches
        if time.monotonic() - self._shown > 30:
            self._shown = time.monotonic()
            print(f"{self._shown - self._began:5.0f} s: {self.faults.total()} faults", file=sys.stderr)

    def show(self, growth):
        rows = [
            *sorted(self.faults.items()),
            ("faults in all", self.faults.total()),
            *((f"{kind} events", count) for kind, count in sorted(self.recoveries.items())),
            ("rounds without a wrong batch, hang or leak", self.rounds),
            ("batches equal to torch's", self.batches),
            ("failed rounds", self.failures),
            ("largest growth of a main process, MB", round(growth / 2**20)),
            ("seconds", round(time.monotonic() - self._began)),
        ]
        for name, count in rows:
            print(f"{name:<45}{count:>8}")


def scenarios(arguments, tally):
    if arguments.round is not None:
        seeds = itertools.repeat(arguments.round)
    else:
        seeds = itertools.count(arguments.seed * ROUNDS_PER_SEED)
        if arguments.outage:
            yield draw_outage(arguments.seed, arguments.outage)
    while tally.faults.total() < arguments.faults:
        yield draw(next(seeds))


def report(failure, lane):
    scenario = lane.scenario
    again = f"--seed {scenario.seed} --outage {scenario.outage:g} --faults 0"
    if not scenario.outage:
        again = f"--round {scenario.seed} --faults 500"
    print(f"{lane.output()[-8000:]}\n{scenario}\nFAILED with seed {scenario.seed}: {failure}")
    print(f"To repeat it: python -m tests.soak {again}\n", flush=True)


def soak(lanes, stores, arguments, tally):
    waiting, lanes = scenarios(arguments, tally), list(lanes)
    while True:
        for lane in lanes:
            if lane.scenario is None and (scenario := next(waiting, None)):
                lane.begin(scenario, stores, arguments.deadline)
        busy = [lane for lane in lanes if lane.scenario]
        if not busy:
            return
        multiprocessing.connection.wait([lane.pipe for lane in busy], 1)
        for lane in busy:
            try:
                if outcome := lane.outcome():
                    tally.add(outcome)
            except Failure as failure:
                tally.failures += 1
                report(failure, lane)
                if not arguments.keep_going:
                    return
                lanes.remove(lane)


def main():
    arguments, tally, lanes = parse_arguments(), Tally(), []
    print(f"seed {arguments.seed if arguments.round is None else arguments.round}", flush=True)
    objects = {str(index): payload(index) for index in range(OBJECTS)}
    with contextlib.ExitStack() as stack:
        for _ in range(arguments.lanes):  # forked before the stores have threads and sockets
            lanes.append(stack.enter_context(contextlib.closing(Lane(lanes))))
        endpoints = {name: stack.enter_context(S3Endpoint(objects, tls=name == "https")) for name in ("http", "https")}
        soak(lanes, {name: (store.port, store.ca_file) for name, store in endpoints.items()}, arguments, tally)
    tally.show(max(lane.growth for lane in lanes))
    return 1 if tally.failures else 0


if __name__ == "__main__":
    sys.exit(main())
