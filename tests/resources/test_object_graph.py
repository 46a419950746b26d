import functools
import importlib.util
import io
import queue
import random
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import zipfile
from types import SimpleNamespace

import pytest
from torch.utils.data import ConcatDataset, Dataset, Subset

from resilient_loader.resources.object_graph import ObjectGraph

NAMED_LOCK = threading.Lock()
UNNAMED_LOCK = threading.Lock()


class Holder(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 1


class UsesGlobal(Holder):
    def __getitem__(self, index):
        return is_busy()


def is_busy():
    return NAMED_LOCK.locked()


class Slotted:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


def paths(dataset):
    return [node.path for node in ObjectGraph({"dataset": dataset}).handles]


PLACES = {
    "dataset.reader.conn": lambda lock: Holder(reader=SimpleNamespace(conn=lock)),
    "dataset.shards['a'][1]": lambda lock: Holder(shards={"a": (0, lock)}),
    "dataset.held": Slotted,
    "dataset.read.<lock>": lambda lock: Holder(read=lambda: lock),
    "dataset.read.args[0]": lambda lock: Holder(read=functools.partial(print, lock)),
    "dataset.dataset.datasets[0].lock": lambda lock: Subset(ConcatDataset([Holder(lock=lock)]), [0]),
}


@pytest.mark.parametrize("path", PLACES)
def test_handle_is_found_under_the_name_that_the_user_would_give(path):
    assert paths(PLACES[path](threading.Lock())) == [path]


def test_only_globals_that_the_code_names_are_found():
    assert paths(UsesGlobal()) == [f"{__name__}.NAMED_LOCK"]


def test_large_data_hides_no_handle():
    annotations = [[{"box": [0, 1]} for _ in range(128)] for _ in range(128)]
    deep = SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(lock=threading.Lock())))
    assert set(paths(UsesGlobal(annotations=annotations, deep=deep))) == {
        "dataset.deep.a.b.lock",
        f"{__name__}.NAMED_LOCK",
    }


@pytest.mark.slow
def test_long_list_of_shards_is_read_whole():
    assert len(paths(Holder(shards=[SimpleNamespace(lock=threading.Lock()) for _ in range(5000)]))) == 5000


RARE = {
    "handle": (threading.Lock, lambda graph: graph.handles),
    "generator": (random.Random, lambda graph: graph.generators),
    "hook": (lambda: SimpleNamespace(reinit_resources=int), lambda graph: graph.hooked),
    "asked for later": (io.BytesIO, lambda graph: graph.instances(io.BytesIO)),
}


def many_shards(count):
    return [Holder(rows=[("a", row) for row in range(40)], reader=SimpleNamespace(held=[None])) for _ in range(count)]


@pytest.mark.parametrize("kind", RARE)
def test_one_shard_that_differs_from_thousands_is_noticed(kind):
    make, find = RARE[kind]
    shards = many_shards(3000)
    shards[2345].reader.held[0] = make()
    graph = ObjectGraph({"dataset": ConcatDataset(shards)})
    assert [node.path for node in find(graph)] == ["dataset.datasets[2345].reader.held[0]"]


def test_a_long_list_of_datasets_inside_another_is_read_whole():
    groups = [ConcatDataset(many_shards(150)) for _ in range(40)]
    groups[30].datasets[140].lock = threading.Lock()
    assert paths(ConcatDataset(groups)) == ["dataset.datasets[30].datasets[140].lock"]


@pytest.mark.slow
def test_like_shards_are_walked_only_on_request():
    shards = many_shards(3000)
    graph = ObjectGraph({"dataset": ConcatDataset(shards)})
    assert len(graph.nodes) < 100
    assert graph.path_of(shards[2999]) == "dataset.datasets[2999]"
    assert len(graph.instances(Holder)) == 3000


def test_a_long_chain_of_datasets_is_walked_to_its_end():
    chain = Holder(lock=threading.Lock())
    for _ in range(20_000):
        chain = Holder(next=chain)
    assert paths(chain) == ["dataset" + ".next" * 20_000 + ".lock"]


def test_long_chain_has_a_path():
    chain = threading.Lock()
    for _ in range(2000):
        chain = [chain]
    assert paths(chain) == ["dataset" + "[0]" * 2000]


def test_cost_does_not_grow_with_the_data():
    dataset = Holder(names=["a"] * 10_000_000, rows=[("a", [1])] * 10_000_000)
    start = time.process_time()
    ObjectGraph({"dataset": dataset})
    assert time.process_time() - start < 0.25


def test_no_code_of_the_users_runs():
    calls = []

    class Touchy(list):
        lazy = property(calls.append)

        def __getattr__(self, name):
            calls.append(name)

        def __iter__(self):
            calls.append("iter")

    assert paths(Touchy([threading.Lock()])) == ["dataset[0]"]
    assert not calls


def test_proxies_and_lazy_modules_stay_asleep(tmp_path):
    class Proxy:
        __dict__ = __class__ = property(lambda _: (tmp_path / "woken").touch())

    (tmp_path / "lazy.py").write_text(f"open({str(tmp_path / 'woken')!r}, 'w').close()")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    ObjectGraph({"dataset": Holder(module=module, one=Proxy(), many=[Proxy() for _ in range(99)])})
    assert not (tmp_path / "woken").exists()


def test_replacement_reaches_every_holder():
    lock = threading.Lock()
    dataset = Holder(lock=lock, items=[lock], slotted=Slotted(lock), read=lambda: lock)
    ObjectGraph({"dataset": dataset}).handles[0].replace("new")
    assert [dataset.lock, dataset.items[0], dataset.slotted.held, dataset.read()] == ["new"] * 4


def test_hooks_and_generators_are_listed():
    inner = Holder(reinit_resources=print, rng=random.Random())
    object_graph = ObjectGraph({"dataset": Subset(inner, [0])})
    assert [node.obj for node in object_graph.hooked] == [inner]
    assert [node.path for node in object_graph.generators] == ["dataset.dataset.rng"]


def thread_unsafe(dataset):
    handles = [node for node in ObjectGraph({"dataset": dataset}).handles if not node.in_handle]
    return [node.path for node in handles if node.adapter.thread_unsafe and node.adapter.thread_unsafe(node.obj)]


def test_only_handles_that_threads_cannot_share_are_flagged(tmp_path):
    zipfile.ZipFile(tmp_path / "a", "w").close()
    local, pool = threading.local(), queue.Queue()
    local.db = sqlite3.connect(":memory:")
    pool.put(sqlite3.connect(":memory:"))
    with (tmp_path / "a").open("rb") as file, (tmp_path / "log").open("w") as log:
        safe = [zipfile.ZipFile(tmp_path / "a"), log, local, pool, sqlite3.connect(":memory:", check_same_thread=False)]
        assert thread_unsafe(Holder(safe=safe, file=file, db=sqlite3.connect(":memory:"))) == [
            "dataset.file",
            "dataset.db",
        ]


def test_connection_in_a_thread_local_is_still_a_bare_connection():
    local = threading.local()
    with socket.create_server(("127.0.0.1", 0)) as server:
        local.sock = socket.create_connection(server.getsockname())
        node = ObjectGraph({"dataset": local}).instances(socket.socket)[0]
        assert not node.in_handle and node.adapter.connection(node.obj) == local.sock.fileno()


@pytest.mark.slow
def test_adapters_import_no_client_library():
    script = """if True:
        import sys
        from resilient_loader.resources import pickled_objects
        from resilient_loader.resources import object_graph

        object_graph.ObjectGraph({"dataset": pickled_objects.PickledObjects({"dataset": [print]}, main_by_value=True)})
        loaded = {"boto3", "botocore", "fsspec", "h5py", "httpx", "lmdb", "redis", "sqlalchemy"} & sys.modules.keys()
        assert not loaded, loaded
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
