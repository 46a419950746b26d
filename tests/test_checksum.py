"""The checksum by which a replayed stream or sampler is compared with what it gave before."""

import collections
import collections.abc
import datetime
import decimal
import enum
import functools
import io
import os
import pathlib
import random
import subprocess
import sys
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image

from resilient_loader.checksum import WHOLE, checksum_of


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
    assert [WHOLE[2](value) for value in values] == [
        4259261736858592,
        6551262003194592,
        1718033114079943,
        8810292153192105,
        839016566276356,
        961812662229149,
    ]
    assert [WHOLE[1](value) for value in values] == [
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


@dataclass(slots=True)
class Slotted:
    content: Any


Pair = collections.namedtuple("Pair", "left right")
Label = enum.Enum("Label", "CAT DOG")


def tree(number):
    root = {"number": number}
    root["children"] = [{"parent": root} for _ in range(30)]
    return root


def encoded_image(number):
    Image.new("L", (4, 4), number).save(file := io.BytesIO(), "PNG")
    return Image.open(file)


def last_pixel(number):
    image = Image.new("RGB", (1000, 1000))
    image.putpixel((999, 999), (number, 0, 0))
    return image


CONTENTS = {
    "tree with parents": tree,
    "shared lists": lambda n: functools.reduce(lambda inner, _: [inner] * 10, range(40), [n]),
    "beside a long chain": lambda n: [functools.reduce(lambda inner, _: [inner], range(20_000), []), n],
    "beside a chain of objects": lambda n: Box(n, functools.reduce(lambda inner, _: Box(inner), range(5000), None)),
    "slots": lambda n: Slotted([n]),
    "namedtuple": lambda n: Pair("a", np.array([n])),
    "enum": Label,
    "path": lambda n: pathlib.Path(f"{n}.png"),
    "decimal": decimal.Decimal,
    "mapping proxy": lambda n: types.MappingProxyType({"x": n}),
    "mixed row": lambda n: [1, 2.5, None, 10**5000 + n],
    "row of floats": lambda n: [0.5, n],
    "row of words": lambda n: ["a", "b" * n],
    "broadcast array": lambda n: np.broadcast_to(n, (10**7, 10**7)),
    "parameter": lambda n: torch.nn.Parameter(torch.tensor([float(n)])),
    "encoded image": encoded_image,
    "large image": last_pixel,
    "series": lambda n: pd.Series({"name": "a", "value": n}),
    "data frame": lambda n: Box(pd.DataFrame({"name": ["a", str(n)], "value": [0.5, 1.5]})),
    "data frame of numbers": lambda n: pd.DataFrame({"name": ["a", "b"], "value": [0, n]}),
    "arrow table": lambda n: pa.table({"ids": [[0], [1], [2]]}).slice(n, 1),
    "arrow scalar": pa.scalar,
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
    "rows of dicts": lambda n: [{"ids": [1, 2], "text": "a"}, {"text": "b", "ids": [1, n]}],
    "names of columns": lambda n: [{f"column {n}": 0}] * 2,
    "rows of tuples": lambda n: [(0, torch.tensor(0)), (0, torch.tensor(n))],
    "middle of the middle row": lambda n: [{"ids": [0] * 99 + [n * (row == 7)] + [0] * 99} for row in range(16)],
    "tensor amid plain rows": lambda n: [{"x": torch.tensor(n) if row == 7 else 0} for row in range(16)],
    "set amid numbers": lambda n: [0] * 9 + [{"a", "b", "c", str(n)}] + [0] * 9,
    "surrogate": lambda n: ["\udc80" * n],
    "ragged rows": lambda n: [{"a": 0}, {"b": n}],
    "lengths of rows": lambda n: [{"ids": [0] * n}, {"ids": [0] * (3 - n)}],
    "rows that hold themselves": lambda n: [(row := {"n": n}).update(left=row, right=row) or row] * 2,
    "tensor with a gradient": lambda n: torch.ones(2, 2, requires_grad=True).T * n,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", CONTENTS.values(), ids=CONTENTS)
def test_checksum_follows_the_content(make):
    assert checksum_of(make(1)) == checksum_of(make(1)) != checksum_of(make(2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse")
def test_checksum_is_equal_in_another_interpreter():
    script = f"from {__name__} import *; print([checksum_of(make(1)) for make in CONTENTS.values()])"
    environment = {**os.environ, "PYTHONHASHSEED": "random"}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout
    assert printed.decode().strip() == str([checksum_of(make(1)) for make in CONTENTS.values()])


def test_tokenizer_output_counts_by_its_tokens():
    from transformers import BatchEncoding

    first, again, other = (BatchEncoding({"input_ids": [[5, last]]}) for last in (1, 1, 2))
    assert checksum_of(first) == checksum_of(again) != checksum_of(other)


@pytest.mark.parametrize("convert", [torch.tensor, np.array, list])
def test_any_reordering_of_integers_counts(convert):
    rows = np.arange(512 * 64).reshape(512, 64)
    swapped = rows.copy()
    swapped[7, [3, 4]] = swapped[7, [4, 3]]
    orders = [rows, rows[:, ::-1], rows[::-1], np.roll(rows, 1, axis=1), swapped]
    assert len({checksum_of(convert(order.tolist())) for order in orders}) == len(orders)


HOOKS = [
    "getstate",
    "reduce",
    "reduce_ex",
    "getattr",
    "getattribute",
    "iter",
    "len",
    "getitem",
    "index",
    "float",
    "repr",
    "str",
    "array",
    "bool",
]


@pytest.mark.parametrize("base", [object, dict, list, tuple, set, str, int, collections.deque, collections.UserDict])
def test_none_of_the_samples_code_runs(base):
    calls = []
    hooks = {f"__{name}__": lambda *_, name=name: calls.append(name) for name in HOOKS}
    sample = base.__new__(type("Spy", (base,), {**hooks, "lazy": property(calls.append)}))
    checksum_of([sample, [1, sample], [0.5, sample], ["a", sample], Box(sample), {"key": sample}])
    assert calls == []


def test_tensor_subclass_is_read_without_its_code():
    calls = []

    class Traced(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            calls.append(args)
            return super().__torch_function__(*args, **kwargs)

    assert checksum_of(torch.tensor(1).as_subclass(Traced)) != checksum_of(torch.tensor(2).as_subclass(Traced))
    assert calls == []


def test_tensor_can_still_be_resized():
    checksum_of(tensor := torch.ones(2))
    assert tensor.resize_(100).shape == (100,)


def test_image_file_is_told_by_its_content_and_stays_undecoded(tmp_path):
    checksums = []
    for name, shade in zip("abc", [1, 1, 2], strict=True):
        Image.new("L", (64, 64), 100 * shade).save(tmp_path / f"{name}.jpg")
        with Image.open(tmp_path / f"{name}.jpg") as image:
            checksums.append(checksum_of(image))
            image.draft("L", (8, 8))
            assert np.asarray(image).shape == (8, 8)
    assert checksums[0] == checksums[1] != checksums[2]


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
    assert Lazy.opened == 0
