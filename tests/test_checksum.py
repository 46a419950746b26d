"""The checksum by which a replayed stream or sampler is compared with what it gave before."""

import collections
import collections.abc
import datetime
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image

from resilient_loader.checksum import checksum_of


@dataclass
class Box:
    content: Any
    source: Any = None


def test_checksums_in_stored_states_never_change():
    values = [
        [1, 2.5, None, True, "é", b"\x00", (3, 4)],
        {"b": torch.arange(6).view(2, 3), "a": torch.tensor(0.5, dtype=torch.bfloat16)},
        [np.arange(3, dtype=np.int32), np.float64(1.5), np.bool_(True)],
        torch.arange(20_001),
        torch.eye(3).to_sparse(),
        Box([Box(str(number)) for number in range(40)], collections.deque([1, 2])),
    ]
    assert [checksum_of(value) for value in values] == [
        2816789870,
        1925332425,
        184436889,
        4037370023,
        3844900235,
        3468897980,
    ]


def cyclic(number):
    box = Box(number)
    box.source = [box, box]
    return box


CONTENTS = {
    "large tensor": lambda n: torch.zeros(1_000_000).index_fill(0, torch.tensor(654_321), n),
    "lone strided element": lambda n: torch.arange(12).view(3, 4)[:1, n],
    "sparse, too large to be dense": lambda n: torch.sparse_coo_tensor([[n], [0]], [1.0], (10**7, 10**7)),
    "compressed rows": lambda n: (n * torch.eye(3)).to_sparse_csr(),
    "expanded, too large to be dense": lambda n: torch.tensor([[n]]).expand(10**7, 10**7),
    "jagged": lambda n: torch.nested.nested_tensor([torch.ones(n), torch.ones(3)], layout=torch.jagged),
    "object array": lambda n: np.array([None, str(n)], dtype=object),
    "deep objects": lambda n: [Box(Box(Box(Box(Box(torch.tensor(n))))))],
    "batch of objects": lambda n: Box([Box(Box({"x": torch.tensor(n + row)})) for row in range(256)]),
    "padded tokens in an object": lambda n: Box([0, n] + [0] * 2000),
    "beside a corpus": lambda n: Box([[str(word) for word in range(300)]] * 100_000, n),
    "cycle": cyclic,
    "image in an object": lambda n: Box(Image.new("L", (4, 4), n)),
    "user dict": lambda n: collections.UserDict(x=n),
    "deque": lambda n: collections.deque([n]),
    "date": lambda n: datetime.date(2000, 1, n),
    "set": lambda n: {"a", n},
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", CONTENTS.values(), ids=CONTENTS)
def test_checksum_follows_the_content(make):
    assert checksum_of(make(1)) == checksum_of(make(1)) != checksum_of(make(2))


def test_memory_layout_and_key_order_do_not_count():
    matrix = torch.arange(12.0).view(3, 4)
    assert checksum_of(matrix.T) == checksum_of(matrix.T.contiguous()) != checksum_of(matrix.view(4, 3))
    assert checksum_of({"a": 1, "b": 2}) == checksum_of({"b": 2, "a": 1}) != checksum_of({"a": 2, "b": 1})


class Lazy(collections.abc.Mapping):
    opened = 0

    def __getitem__(self, key):
        raise AssertionError("nobody asked for it")

    def __iter__(self):
        return iter("abc")

    def __len__(self):
        return 3

    def __getstate__(self):
        Lazy.opened += 1
        random.random()
        return vars(self)


def test_lazy_sample_is_not_loaded_and_moves_no_generator():
    first, second, before = Lazy(), Lazy(), random.getstate()
    first.path, second.path = "1.png", "2.png"
    assert checksum_of(first) != checksum_of(second)
    assert random.getstate() == before


def test_corpus_that_a_sample_refers_to_is_not_read_through():
    Lazy.opened = 0
    checksum_of(Box(1, [[Lazy()] * 1000] * 1000))
    assert Lazy.opened <= 256
