import random

import numpy as np
import pytest
import torch

from resilient_loader import random_state
from resilient_loader.compat import rng_memory

DRAWS = {
    "none": lambda: None,
    "one": lambda: torch.rand(1),
    "all of a twist": lambda: torch.rand(624),
    "past a twist": lambda: torch.rand(625),
    "half a pair of normals": lambda: (torch.randn(1), torch.randn(1, dtype=torch.float64)),
    "the other libraries": lambda: (random.gauss(0, 1), np.random.randn()),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_mark_gives_the_state_that_torch_gives(draw):
    assert rng_memory.copy_torch_memory is not rng_memory.official_torch_state
    torch.manual_seed(3)
    draw()
    mark, official, saved = random_state.mark(), torch.get_rng_state(), random_state.save()
    following = torch.randn(3), torch.randn(3, dtype=torch.float64)
    assert random_state.state_at(mark) == saved
    assert random_state.state_at(mark).torch == official.numpy().tobytes()
    random_state.restore(random_state.state_at(mark))
    assert all(torch.equal(torch.randn(3, dtype=wanted.dtype), wanted) for wanted in following)
