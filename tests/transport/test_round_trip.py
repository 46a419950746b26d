"""Any batch and any exception come out of the transport as they went in."""

import os
import pickle
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from resilient_loader.transport import batches
from resilient_loader.transport.buffers import MIN_SHARED_BYTES, BufferMap, BufferPool
from resilient_loader.transport.exceptions import pack_error, unpack_error

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.cfloat]))
    shape = [*draw(st.lists(st.integers(0, 3), max_size=2)), draw(st.sampled_from([1, 5, MIN_SHARED_BYTES // 2]))]
    tensor = torch.randint(9, shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 9)))).to(dtype)
    tensor = tensor[..., draw(st.integers(0, 1)) :: draw(st.integers(1, 3))]
    return tensor.permute(draw(st.permutations(range(len(shape)))))


@st.composite
def arrays(draw):
    small = draw(np_st.arrays(np_st.integer_dtypes() | np_st.byte_string_dtypes(), np_st.array_shapes(min_side=0)))
    array = np.repeat(small, draw(st.sampled_from([1, 1024])), axis=0)
    return array.T if draw(st.booleans()) else array


scalars = st.none() | st.integers() | st.text(max_size=5) | st.binary(max_size=5)
nested_batches = st.recursive(
    tensors() | arrays() | scalars,
    lambda parts: st.lists(parts, max_size=3) | st.tuples(parts, parts) | st.dictionaries(st.text(max_size=2), parts),
    max_leaves=5,
)


def same(left, right):
    if type(left) is not type(right):
        return False
    if isinstance(left, torch.Tensor):
        return left.dtype == right.dtype and torch.equal(left, right)
    if isinstance(left, np.ndarray):
        return left.dtype.kind == right.dtype.kind and np.array_equal(left, right)
    if isinstance(left, dict):
        return same(list(left.items()), list(right.items()))
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same, left, right))
    return left == right


@pytest.mark.slow
@seeded
@given(st.lists(st.tuples(nested_batches, st.booleans()), min_size=1, max_size=5))
def test_batches_survive_the_trip_and_kept_ones_survive_the_later_trips(plan):
    buffer_map = BufferMap()
    buffer_pool = BufferPool(lambda buffer, fd: buffer_map.add(buffer, os.dup(fd)))
    kept = []
    for batch, keep in plan:
        packed = batches.export_buffers(batches.pickle_batch(batch, buffer_pool), buffer_pool)
        arrived = batches.unpack(packed, [buffer_map.storage_for(*entry) for entry in packed.buffers])
        buffer_map.drop(buffer_pool.trim(sum(size for _, size in packed.buffers)))
        assert same(arrived, batch)
        if keep:
            kept.append((arrived, batch))
        del arrived
        if release := buffer_map.take_released():
            buffer_pool.release(release)
    assert all(same(*pair) for pair in kept)


@pytest.mark.parametrize("length", [0, 8, MIN_SHARED_BYTES])
def test_tensors_that_share_a_storage_still_do_after_the_trip(length):
    buffer_map = BufferMap()
    buffer_pool = BufferPool(lambda buffer, fd: buffer_map.add(buffer, os.dup(fd)))
    whole, equal = torch.zeros(length), torch.zeros(length)
    batch = whole, whole[1:], whole.view(torch.int32), torch.nn.Parameter(whole), equal
    packed = batches.export_buffers(batches.pickle_batch(batch, buffer_pool), buffer_pool)
    whole, *views, equal = batches.unpack(packed, [buffer_map.storage_for(*entry) for entry in packed.buffers])
    whole.fill_(1)
    assert [int(view.count_nonzero()) for view in (*views, equal)] == [max(length - 1, 0), length, length, 0]


@pytest.mark.parametrize("item", [[1, 2], [None], ["a", 1], [torch.tensor(3), 4], [np.int64(5)], (6, 7), 8])
@pytest.mark.parametrize("spares", [(), (9,), (torch.tensor([10]),)])
def test_indices_survive_the_trip(item, spares):
    arrived = batches.unpack(batches.pack_indices(item, spares))
    assert same(arrived, (item, spares))


class Boxes(torch.Tensor):
    """Like torchvision's, it reads its attributes in every operation."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.requires_grad_:
            assert args[0].format
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_small_view_of_a_subclass_keeps_the_attributes_that_it_needs(requires_grad):
    boxes = torch.arange(4000.0)[4:8].as_subclass(Boxes)
    boxes.format = "XYXY"
    arrived = batches.unpack(batches.pack(boxes.requires_grad_(requires_grad)))
    assert (type(arrived), arrived.format, arrived.requires_grad) == (Boxes, "XYXY", requires_grad)
    assert arrived.tolist() == [4, 5, 6, 7] and arrived.untyped_storage().nbytes() == 16


@pytest.mark.parametrize("dtype", [torch.uint4, torch.bool])
def test_a_small_view_of_any_dtype_survives_the_trip(dtype):
    arrived = batches.unpack(batches.pack((torch.arange(4000) % 2).byte().view(dtype)[1:10:3]))
    assert (arrived.dtype, arrived.view(torch.uint8).tolist()) == (dtype, [1, 0, 1])


class NeedsKeywords(Exception):
    def __init__(self, *args, code=None):
        assert code is not None
        super().__init__(*args)
        self.code = code


class Rewords(ValueError):
    def __init__(self, *args):
        super().__init__(f"bad: {args}")


def local_class(*args):
    class Local(KeyError):
        pass

    return Local(*args)


@st.composite
def errors(draw):
    make = draw(st.sampled_from([KeyError, OSError, Rewords, local_class, lambda *args: NeedsKeywords(*args, code=7)]))
    error = make(*draw(st.lists(scalars, max_size=3)))
    vars(error).update(draw(st.dictionaries(st.sampled_from(["url", "status", "body"]), scalars)))
    return error


@seeded
@given(errors(), st.none() | errors(), st.booleans())
def test_an_error_keeps_its_type_message_fields_and_cause(error, cause, holds_a_lock):
    fields = dict(vars(error))
    error.__cause__ = cause
    if holds_a_lock:
        error.lock = threading.Lock()
    arrived = unpack_error(pickle.loads(pickle.dumps(pack_error(error))))
    assert (type(arrived), str(arrived), arrived.args) == (type(error), str(error), error.args)
    assert {name: getattr(arrived, name) for name in fields} == fields
    assert (type(arrived.__cause__.reason), str(arrived.__cause__.reason)) == (type(cause), str(cause))
