"""A batch arrives as torch's loader would deliver it, and never changes afterwards."""

import collections
import dataclasses
import os
import pickle
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from resilient_loader import DataLoader
from resilient_loader.transport import buffers
from tests.support.faults import CHECKOUT, Indexed

LARGE = buffers.MIN_SHARED_BYTES
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Graph:
    nodes: torch.Tensor
    name: str


class Tagged(torch.Tensor):
    pass


def filled(index, size=LARGE):
    return torch.full((size,), index, dtype=torch.int32)


def ramp(size, dtype=torch.float32):
    return (torch.arange(size) % 100).to(dtype)


def described(value):
    """All that a user can see of a value."""
    if isinstance(value, torch.Tensor):
        traits = type(value), value.dtype, value.layout, value.requires_grad
        value = value.detach()
        if value.is_nested:
            return traits, [described(part) for part in value.unbind()]
        strides = value.stride() if value.layout is torch.strided else None
        dense = value.dequantize() if value.is_quantized else value.to_dense().resolve_conj().resolve_neg()
        return traits, value.shape, strides, dense.contiguous().view(-1).view(torch.uint8).tolist()
    if isinstance(value, np.ndarray):
        writable = value.flags.writeable or pickle.DEFAULT_PROTOCOL >= 5  # with which torch's may be read-only
        return type(value), value.dtype, writable, value.flags.f_contiguous, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, described(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(part) for part in value]
    return (Graph, described(vars(value))) if isinstance(value, Graph) else value


def assert_same_as_torch(dataset, **args):
    ours, theirs = (list(cls(dataset, num_workers=1, **args)) for cls in (DataLoader, data.DataLoader))
    assert len(ours) == len(theirs) > 0
    for number, (mine, truth) in enumerate(zip(ours, theirs, strict=True)):
        assert described(mine) == described(truth), f"batch {number}"


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]


@pytest.mark.parametrize("size", [0, 6, LARGE])
def test_default_collate_keeps_every_dtype(size):
    assert_same_as_torch(Indexed(2 * len(DTYPES), lambda index: ramp(size, DTYPES[index // 2])), batch_size=2)


@pytest.mark.parametrize("side", [4, 128])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_custom_collate_fn_may_return_any_layout_or_container(side):
    def square():
        return ramp(side * side).view(side, side)

    makers = [
        lambda: square().t(),
        lambda: square()[1:],
        lambda: square().expand(3, side, side),
        lambda: square().repeat(2, 3, 1, 1).contiguous(memory_format=torch.channels_last),
        lambda: square().requires_grad_(),
        lambda: square().as_subclass(Tagged),
        lambda: torch.nn.Parameter(square()),
        lambda: square().to_sparse(),
        lambda: square().to_sparse_csr(),
        lambda: torch.nested.nested_tensor([square(), square()[:2]]),
        lambda: torch.nested.nested_tensor([square(), square()[:2]], layout=torch.jagged),
        lambda: torch.tensor(3.5),
        lambda: torch.nn.utils.rnn.pack_sequence([square(), square()[:2]]),
        lambda: square().numpy(),
        lambda: np.asfortranarray(square().numpy()),
        lambda: square().numpy()[::2, ::-1],
        lambda: square().numpy().astype(">i8"),
        lambda: np.frombuffer(bytes(4 * side * side), np.float32),
        lambda: np.array([str(number) for number in range(side * side)]),
        lambda: np.array([{"a": 1}] * side * side),
        lambda: np.ones(side * side, [("x", "f4"), ("y", "i8")]),
        lambda: np.arange(side * side).astype("datetime64[s]"),
        lambda: np.ma.masked_less(square().numpy(), 5),
        lambda: collections.OrderedDict(b=Pair(square(), [square(), "text"]), a=Graph(square(), "graph")),
    ]
    assert_same_as_torch(range(len(makers)), collate_fn=lambda indices: makers[indices[0]]())


def test_a_lazily_conjugated_tensor_keeps_its_values():
    (batch,) = DataLoader([torch.tensor([1 + 2j])], num_workers=1, collate_fn=lambda samples: samples[0].conj())
    assert batch.tolist() == [1 - 2j]  # torch's loader drops the conjugation


@pytest.mark.parametrize("special", [lambda row: row.as_subclass(Tagged), lambda row: row.requires_grad_()])
def test_a_row_does_not_take_its_whole_tensor_along(special):
    table = ramp(100 * LARGE).view(-1, 10)
    (row,) = DataLoader([3], num_workers=1, collate_fn=lambda indices: special(table[indices[0]]))
    assert described(row) == described(special(table[3]))
    assert row.untyped_storage().nbytes() == 40


def test_a_collated_batch_is_no_view():
    assert_same_as_torch(Indexed(2, filled), collate_fn=lambda samples: data.default_collate(samples).detach_())


def test_a_later_fork_cannot_change_a_kept_array():
    kept = list(DataLoader([np.zeros(LARGE)], num_workers=1, collate_fn=np.stack))
    (edited,) = DataLoader(Indexed(1, lambda index: np.add(kept[0], 1, out=kept[0])), num_workers=1)
    assert (edited.max(), kept[0].max()) == (1, 0)


def test_default_collate_handles_numpy_and_nested_samples():
    def sample(index):
        return {"image": np.full((LARGE,), index, np.uint8), "pair": Pair(index, [0.5, filled(index)]), "name": "x"}

    assert_same_as_torch(Indexed(6, sample), batch_size=3)


@pytest.mark.parametrize("size", [8, LARGE])
def test_views_of_one_tensor_arrive_as_views(size):
    def halves(indices):
        whole = filled(0, 2 * size)
        return whole, whole[size:]

    whole, half = next(iter(DataLoader(range(1), num_workers=1, collate_fn=halves)))
    half += 1
    assert whole.sum() == size


@pytest.mark.parametrize("size", [8, LARGE])
def test_a_batch_can_be_resized_and_saved(size, tmp_path):
    batch = next(iter(DataLoader(Indexed(2, lambda index: filled(index, size)), batch_size=2, num_workers=1)))
    torch.save(batch, tmp_path / "batch")
    assert torch.equal(torch.load(tmp_path / "batch"), torch.stack([filled(0, size), filled(1, size)]))


KEEPERS = {
    "the batch": lambda batch: batch,
    "a view": lambda batch: batch[0, 5:9],
    "a numpy view": lambda batch: batch.numpy()[0, 5:9],
    "a dlpack view": lambda batch: np.from_dlpack(batch),
    "a storage": lambda batch: torch.empty(0, dtype=batch.dtype).set_(batch.untyped_storage()),
    "a shared copy": lambda batch: batch.share_memory_(),
    "a view of what was then shared": lambda batch: (batch.numpy(), batch.share_memory_())[0],
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_what_the_user_keeps_never_changes(keep):
    kept = {}
    for index, batch in enumerate(DataLoader(Indexed(60, filled), num_workers=2)):
        if index % 3 == 0:
            kept[index] = keep(batch)
    del batch
    assert {index: np.unique(np.asarray(part)).tolist() for index, part in kept.items()} == {i: [i] for i in kept}


def test_kept_batches_hold_no_descriptors_and_outlast_the_limit_on_mappings(monkeypatch):
    monkeypatch.setattr(buffers, "_MAX_LIVE_VIEWS", 100)
    before = psutil.Process().num_fds()
    kept = list(DataLoader(Indexed(400, filled), num_workers=2))
    assert psutil.Process().num_fds() <= before
    assert [batch.unique().item() for batch in kept] == list(range(400))


def test_a_collate_fn_that_reuses_its_tensor_does_not_change_delivered_batches():
    scratch = []

    def collate(samples):
        if not scratch:
            scratch.append(data.default_collate(samples))
        return scratch[0].copy_(samples[0])

    kept = list(DataLoader(Indexed(12, filled), num_workers=1, collate_fn=collate))
    assert [batch.unique().item() for batch in kept] == list(range(12))


def test_editing_a_batch_does_not_change_what_a_worker_has_cached():
    cache = {}

    def collate(samples):
        return cache.setdefault("batch", data.default_collate(samples))

    for batch in DataLoader(Indexed(12, lambda index: filled(1)), num_workers=1, collate_fn=collate):
        assert batch.unique().tolist() == [1]
        batch.zero_()


@pytest.mark.parametrize("how", ["inherited", "sent"])
def test_a_batch_that_another_process_holds_never_changes(how):
    context = torch.multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def hold(batch):
        batch = theirs.recv() if batch is None else batch
        theirs.send("holding")
        theirs.recv()
        theirs.send(np.unique(batch.numpy()).tolist())

    batches = iter(DataLoader(Indexed(40, lambda index: filled(index + 1)), num_workers=1))
    holder = context.Process(target=hold, args=(next(batches) if how == "inherited" else None,), daemon=True)
    holder.start()
    if how == "sent":
        ours.send(next(batches))
    assert ours.recv() == "holding"
    assert [batch.unique().item() for batch in batches] == list(range(2, 41))
    ours.send("look")
    assert ours.recv() == [1]
    holder.join()


def shared_bytes(pid):
    return sum(region.size for region in psutil.Process(pid).memory_maps() if "memfd:resilient_loader" in region.path)


def test_buffers_are_recycled_so_that_memory_stays_flat():
    batches = iter(DataLoader(Indexed(3000, filled), batch_size=2, num_workers=2, prefetch_factor=2))
    pids = [os.getpid(), *(worker.pid for worker in batches._workers)]
    sizes = []
    for number, _ in enumerate(batches):
        if number in (149, 1490):
            sizes.append(np.array([psutil.Process(pid).memory_info().rss for pid in pids]))
    assert (sizes[1] - sizes[0]).max() < 4 << 20  # 335 MB went through in between


@pytest.mark.slow
def test_memory_follows_the_prefetch_depth_when_sizes_vary_widely():
    sizes = (LARGE * 2 ** np.random.default_rng(0).uniform(0, 6, 400)).astype(int)
    before = shared_bytes(os.getpid())
    peak = 0
    for index, batch in enumerate(DataLoader(Indexed(400, lambda index: filled(index, sizes[index])), num_workers=1)):
        assert batch.shape == (1, sizes[index]) and batch[0, -1] == index
        if index % 20 == 0:
            peak = max(peak, shared_bytes(os.getpid()) - before)
    assert 0 < peak < 10 * 4 * sizes.max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "lack",
    ["pass", "vars(os).pop('memfd_create', None)", "linux._memfd = lambda: -1"],
    ids=["as-it-is", "conda-python", "no-memfd"],
)
def test_large_batches_need_no_room_in_dev_shm(lack):
    isolated = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*isolated, mount], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to mount a small /dev/shm of its own")
    script = f"""
        import os, torch
        from resilient_loader.compat import linux
        from resilient_loader import DataLoader
        {lack}
        samples = [torch.tensor(float(index)).expand(10_000_000) for index in range(8)]
        print([batch.mean().item() for batch in DataLoader(samples, batch_size=2, num_workers=2)])
    """
    command = [*isolated, f'{mount} && exec "$0" -c "$1"', sys.executable, textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=CHECKOUT, timeout=100)
    assert result.stdout.strip() == "[0.5, 2.5, 4.5, 6.5]", result.stderr
