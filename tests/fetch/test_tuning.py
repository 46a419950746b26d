"""`ConcurrencyTuner` against simulated servers."""

import heapq
import math
import random
import statistics
from dataclasses import dataclass

import pytest

from resilient_loader.fetch.map_style.tuning import ConcurrencyTuner

MOST = 64


@dataclass
class World:
    latency: float = 0.1
    capacity: float = math.inf  # samples a second, of a server or a core
    throttles_above: float = math.inf  # requests in flight
    demand: float = math.inf  # samples a second, of the training loop


class Simulation:
    def __init__(self, seed, level=8):
        self.tuner, self._rng, self._now = ConcurrencyTuner(level, MOST, 0), random.Random(seed), 0.0
        self._in_flight = []

    def run(self, world, seconds):
        """The samples a second, the median level and the share of throttled requests, over the second half."""
        self._run(world, seconds / 2)
        levels, throttled = self._run(world, seconds / 2)
        return len(levels) / (seconds / 2), statistics.median(levels), throttled / len(levels)

    def _run(self, world, seconds):
        end, levels, throttled, asked_at = self._now + seconds, [], 0, self._now
        while self._now < end:
            while len(self._in_flight) < self.tuner.level:
                if world.demand < math.inf:
                    if self._in_flight and asked_at > self._in_flight[0][0]:
                        break
                    self._now, asked_at = max(self._now, asked_at), asked_at + 1 / world.demand
                self._send(world)
            self._now, began, is_throttled = heapq.heappop(self._in_flight)
            if is_throttled:
                self.tuner.add_throttling(began, self._now)
                throttled += 1
            else:
                self.tuner.add_sample(began, self._now)
                levels.append(self.tuner.level)
        return levels, throttled

    def _send(self, world):
        load = len(self._in_flight) + 1
        seconds = max(world.latency, load / world.capacity) * self._rng.lognormvariate(0, 0.2)
        seconds += 2 * (self._rng.random() < 0.002)
        heapq.heappush(self._in_flight, (self._now + seconds, self._now, load > world.throttles_above))


@pytest.fixture(params=range(5))
def simulation(request):
    return Simulation(request.param)


def test_it_reaches_the_most_within_seconds_if_that_helps(simulation):
    assert simulation.run(World(), 4)[0] > 0.8 * MOST / 0.1


@pytest.mark.parametrize("needed", [3, 12, 25])
def test_it_stays_near_the_level_that_fills_a_server(simulation, needed):
    rate, level, _ = simulation.run(World(capacity=needed / 0.1), 120)
    assert rate > 0.8 * needed / 0.1 and level <= 2 * needed


def test_it_keeps_no_more_than_a_slow_loop_needs(simulation):
    simulation.run(World(), 10)
    rate, level, _ = simulation.run(World(demand=30), 120)
    assert rate > 29 and level <= 12


def test_it_backs_off_from_a_server_that_throttles_and_comes_back(simulation):
    rate, level, throttled = simulation.run(World(throttles_above=20), 60)
    assert rate > 0.6 * 20 / 0.1 and level <= 20 and throttled < 0.05
    assert simulation.run(World(), 30)[1] == MOST


def test_it_follows_a_server_that_changes(simulation):
    assert simulation.run(World(), 30)[1] == MOST
    assert simulation.run(World(capacity=60), 120)[1] <= 12
    assert simulation.run(World(), 120)[1] == MOST


def test_a_burst_of_refusals_counts_once():
    tuner = ConcurrencyTuner(30, MOST, 0)
    for _ in range(30):
        tuner.add_throttling(began=1, now=2)
    assert tuner.level == 20


@pytest.mark.parametrize(("computing", "level"), [(1, 1), (0.6, 1), (0.25, 4), (0, 8)])
def test_threads_begin_only_for_samples_that_mostly_wait(computing, level):
    tuner = ConcurrencyTuner(1, MOST, 0)
    tuner.add_serial_time(1, computing, 1)
    assert tuner.level == level
