"""Everything about one round, drawn from its seed."""

import random
from dataclasses import dataclass, field, replace

from tests.soak.hazards import HAZARDS

AUTO_SECONDS = 2.0  # stands for the default watchdog's minute
SIGNALS = ("SIGKILL", "SIGKILL", "SIGKILL", "SIGSTOP")


@dataclass(frozen=True)
class Scenario:
    seed: int
    kind: str  # "map", "stream" or "stateful stream"
    length: int
    pixels: int  # floats in a sample's tensor: many travel in shared buffers
    blob: int  # bytes in a sample that travel inside the message, which may then take several writes
    source: str  # "memory", "http" or "https"
    read_timeout: float | None  # without one, only the watchdog ends a stalled download
    epochs: tuple[int | None, ...]  # the batches that the loop takes in each, if it breaks
    held: int  # batches that the loop keeps before it looks at them
    torch_args: dict
    our_args: dict
    proxy_rates: dict = field(default_factory=dict)
    traps: dict = field(default_factory=dict, repr=False)  # (moment, key): fault, which a worker deals itself
    blows: tuple = field(default=(), repr=False)  # (pause, fault, a number from 0 to 1), dealt from outside
    outage: float = 0.0
    hazard: str | None = None
    late_answers: dict = field(default_factory=dict, repr=False)  # index: the bytes of its answer that come in time
    own_state: bool = False  # The dataset holds generators and a counter of its own, and a stream counts its epochs.
    preemptions: frozenset = frozenset()  # (epoch, step): a new loader and dataset go on from a checkpoint


def draw(seed):
    dice = random.Random(seed)
    kind = dice.choice(["map", "map", "map", "stream", "stateful stream"])
    workers, batch_size = dice.randint(1, 4), dice.choice([1, 2, 4, 7])
    batches = dice.randint(15, 40)
    length = batches * batch_size + dice.randrange(batch_size)
    source = dice.choice(["memory", "memory", "http", "https"])
    context = dice.choices(["fork", "forkserver", "spawn"], [88, 10, 2])[0]
    torch_args = {
        "batch_size": batch_size,
        "num_workers": min(workers, 2) if context == "spawn" else workers,
        "shuffle": kind == "map" and dice.random() < 0.7,
        "drop_last": dice.random() < 0.3,
        "prefetch_factor": dice.choice([1, 2, 2, 4]),
        "persistent_workers": dice.random() < 0.4 or context == "spawn",
        "in_order": kind != "map" or dice.random() < 0.85,
    }
    # The budgets are wide, since faults come far thicker than in any real job, and every batch must still arrive.
    our_args = {
        "multiprocessing_context": context,
        "watchdog_timeout": dice.choice([0.5, 0.7]),
        "max_restarts": 30,
        "max_attempts": 200,
        "backoff": 0.002,
        "max_backoff": 0.05,
        "on_error": dice.choice(["raise", "raise", "skip", "replace"]) if kind == "map" else "raise",
        "concurrency": dice.choice([1, 1, 1, 3]) if kind == "map" else 1,
    }
    # After a break, the generators of persistent workers depend on how much was prefetched.
    may_break = torch_args["in_order"] and not (torch_args["persistent_workers"] and our_args["concurrency"] > 1)
    scenario = Scenario(
        seed=seed,
        kind=kind,
        length=length,
        pixels=dice.choice([4, 4, 12_000]),
        blob=dice.choice([0, 0, 0, 150_000]),
        source=source,
        read_timeout=dice.choice([0.3, None]),
        epochs=tuple(
            dice.randint(1, batches) if may_break and dice.random() < 0.25 else None for _ in range(dice.randint(1, 3))
        ),
        held=dice.choice([0, 0, 3, 1000]),
        torch_args=torch_args,
        our_args=our_args,
    )
    thickness = 0.06 if context == "spawn" else dice.choice([0.5, 1, 1.5])  # a new interpreter costs seconds
    scenario = _vary(dice, scenario) if context == "fork" else scenario
    if source != "memory":
        replayed = length // max(scenario.torch_args["num_workers"], 1) if kind != "map" else 1
        scenario = replace(scenario, proxy_rates=_draw_rates(dice, source, replayed))
    if scenario.our_args["concurrency"] > 1:
        scenario.our_args.update(concurrency=dice.choice([3, "auto"]), hedge=dice.random() < 0.6)
    if not scenario.torch_args["num_workers"]:
        # Without a timeout or the default watchdog, nothing ends a stalled download in the main process.
        timeout = scenario.read_timeout if scenario.our_args["watchdog_timeout"] == "auto" else 0.3
        return replace(scenario, read_timeout=timeout, traps=_draw_traps(dice, scenario, 0))
    return replace(scenario, traps=_draw_traps(dice, scenario, thickness), blows=_draw_blows(dice, scenario, thickness))


def _vary(dice, scenario):
    """Some rounds have no workers, the default watchdog, a dataset's own state, a hazard, or checkpoints."""
    torch_args, our_args = dict(scenario.torch_args), dict(scenario.our_args)
    hazard = dice.choice(list(HAZARDS)) if scenario.source == "memory" and dice.random() < 0.75 else None
    if hazard:
        our_args.update(concurrency=1, on_error="raise")
    if hazard == "inherited helper":  # Two workers would read each other's answers with no fault at all.
        torch_args["num_workers"] = 1
    if dice.random() < 0.15:
        torch_args.update(num_workers=0, prefetch_factor=None, persistent_workers=False)
        our_args.update(multiprocessing_context=None)
    if dice.random() < 0.25:
        our_args.update(watchdog_timeout="auto")
    epochs, preemptions = scenario.epochs, frozenset()
    if hazard and HAZARDS[hazard].outlives_workers:
        epochs = (None,) * len(epochs)
    elif torch_args["in_order"] and not any(epochs) and dice.random() < 0.4:
        steps = scenario.length // torch_args["batch_size"] - torch_args["num_workers"]
        preemptions = frozenset((dice.randrange(len(epochs)), dice.randint(1, steps)) for _ in range(3))
    late = dice.sample(range(scenario.length), 4) if hazard and "socket" in hazard else []
    return replace(
        scenario,
        torch_args=torch_args,
        our_args=our_args,
        epochs=epochs,
        hazard=hazard,
        late_answers={index: dice.choice([0, 3]) for index in late},
        own_state=dice.random() < 0.4,
        preemptions=preemptions,
    )


def draw_outage(seed, seconds):
    """A store that is away for a long time, and a loader with the default budgets."""
    torch_args = {"batch_size": 4, "num_workers": 2, "shuffle": True, "in_order": True}
    return Scenario(seed, "map", 200, 4, 0, "https", None, (None,), 0, torch_args, {}, outage=seconds)


def _draw_rates(dice, source, replayed):
    """A short stream goes on only after `replayed` downloads in a row have succeeded."""
    rates = {"reset": 0.04, "cut": 0.04, "delay": 0.01, "stall": 0.004}
    if source == "https":  # no client can notice a garbled plain body
        rates["garble"] = 0.03
    return {fault: round(rate * dice.uniform(0.3, 1.5) * min(1, 8 / replayed), 4) for fault, rate in rates.items()}


def _draw_traps(dice, scenario, thickness):
    batches = scenario.length // scenario.torch_args["batch_size"]
    workers = range(scenario.torch_args["num_workers"])
    places = [
        ("in start-up", workers, 0.5),
        ("in a sample", range(scenario.length), 5 / scenario.length),
        ("in collate", range(scenario.length), 4 / batches),  # a batch goes by its first index
        ("in mid-send", range(batches * len(scenario.epochs)), 4 / batches),
        ("in shutdown", workers, 0.4),
    ]
    traps = {
        (moment, key): dice.choice(SIGNALS)
        for moment, keys, share in places
        for key in keys
        if dice.random() < share * thickness
    }
    for _ in range(0 if scenario.hazard else dice.choice([0, 0, 2])):
        traps["in a sample", dice.randrange(scenario.length)] = "no descriptors"
    for _ in range(dice.choice([1, 6]) if scenario.hazard else 0):
        moment = "in mid-write" if "cache" in scenario.hazard else "in mid-question"
        traps[moment, dice.randrange(scenario.length)] = dice.choice(["TimeoutError", *SIGNALS[2:]])
    for _ in range(dice.choice([0, 8])):
        traps["after its draws", dice.randrange(scenario.length)] = "TimeoutError"
    for _ in range(3 * (scenario.our_args["watchdog_timeout"] == "auto")):
        traps["in a sample", dice.randrange(scenario.length)] = dice.choice(["deadlock", "slow sample"])
    return traps


def _draw_blows(dice, scenario, thickness):
    weights = {
        "SIGKILL worker": 10,
        "SIGSTOP worker": 2,
        "SIGSTOP worker, later SIGCONT": 3,
        "SIGKILL template": 2,
        "SIGSTOP template": 2,
        "no descriptors": not scenario.hazard,  # its server shares the main process
        "outage": 0.5 * (scenario.source != "memory"),
    }
    faults = dice.choices(list(weights), list(weights.values()), k=round(20 * thickness))
    mean_pause = 1.0 if scenario.our_args["multiprocessing_context"] == "spawn" else dice.choice([0.03, 0.1])
    return tuple((dice.expovariate(1 / mean_pause), fault, dice.random()) for fault in faults)
