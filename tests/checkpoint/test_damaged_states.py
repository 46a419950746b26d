"""A state that has been edited is refused with a ValueError, and a state that cannot be taken is never returned."""

import copy
import json

import pytest

from resilient_loader import StatefulDataLoader
from resilient_loader.checkpoint.format import FORMAT
from tests.fixtures.states import JOBS, path_of
from tests.support.faults import Augmented
from tests.support.resuming import CountingSampler, rest_of

MISSING = object()


def places(data, path=()):
    """The path and value of each part that is the loader's own. Of a long list, only the first items."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data[:3]):
        yield (*path, key), value
        if isinstance(value, dict | list) and key not in ("saved", "saved_before", "sampler"):
            yield from places(value, (*path, key))


def edited(state, path, value):
    holder = state = copy.copy(state)
    for key in path[:-1]:
        holder[key] = holder = copy.copy(holder[key])
    if value is MISSING:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return state


def is_refused(loader, state):
    try:
        loader.load_state_dict(state)
    except ValueError:
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_every_edit_is_refused(job):
    state, loader = json.loads(path_of(job, FORMAT).read_text()), JOBS[job](StatefulDataLoader)
    for path, old in places(state):
        near = [not old] if type(old) is bool else [old + 1, old - 1] if type(old) is int else []
        for new in [MISSING, None, "text", [], *near]:
            assert new == old or is_refused(loader, edited(state, path, new)), (path, new)


@pytest.mark.parametrize("job", JOBS)
def test_value_of_another_type_is_refused_in_format_1(job):
    state, loader = json.loads(path_of(job, 1).read_text()), JOBS[job](StatefulDataLoader)
    for path, _ in places(state):
        if not any(key in path for key in ("python", "random", "numpy", "numpy.random", "state", "tuple")):
            assert is_refused(loader, edited(state, path, "text")), path


@pytest.mark.parametrize("path", [("batches",), ("pull", "taken"), ("next_worker",)], ids=str)
def test_count_that_disagrees_with_the_others_is_refused_in_format_1(path):
    state = edited(json.loads(path_of("map", 1).read_text()), ("rank0", 0, "position", *path), 2)
    with pytest.raises(ValueError, match="damaged"):
        rest_of(JOBS["map"](StatefulDataLoader), state)


@pytest.mark.parametrize("steps", [2, 7, None])
@pytest.mark.parametrize("error", [OSError, AttributeError])
def test_sampler_whose_state_dict_raises_fails_the_checkpoint(steps, error):
    class Failing(CountingSampler):
        def state_dict(self):
            if is_broken:
                raise error("no state today")
            return super().state_dict()

    is_broken, loader = False, StatefulDataLoader(Augmented(length=21), 3, sampler=Failing(21))
    batches = iter(loader)
    list(batches) if steps is None else [next(batches) for _ in range(steps)]
    is_broken = True
    with pytest.raises(error, match="no state today"):
        loader.state_dict()


@pytest.mark.parametrize(("workers", "steps"), [(0, 2), (0, None), (1, 0), (1, None)])
def test_sampler_whose_state_dict_always_raises_fails_only_the_checkpoint(workers, steps):
    class Mistyped(CountingSampler):
        def state_dict(self):
            return {"given": self.gvien}

    loader = StatefulDataLoader(Augmented(length=21), 3, sampler=Mistyped(21), num_workers=workers)
    batches = iter(loader)
    list(batches) if steps is None else [next(batches) for _ in range(steps)]
    with pytest.raises(AttributeError, match="gvien"):
        loader.state_dict()
