"""HDF5 files, LMDB environments and fsspec file systems."""

import contextlib
import functools
import io
import operator
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters.base import Adapter, Reduction, always, keep, refuse, swap
from resilient_loader.resources.adapters.files import current_path

_MAX_SUB_DATABASES = 128  # an environment does not tell its own limit
_REFUSE_LMDB_PART = refuse("it does not tell which environment it belongs to; hold the environment, which can be sent")

_sub_databases: dict[int, object] = {}  # they take no weak references, and are a few bytes each
_reopening = ContextVar("reopening", default=False)


def _reduce_hdf5_file(file: Any) -> Reduction:
    if not file:
        return _closed_hdf5_file, ()
    if file.mode != "r":
        raise ResourceError("it is open for writing, and HDF5 then admits no other process; open it with mode 'r'")
    path = current_path(file.id.get_vfd_handle(), file.filename) if file.driver in ("sec2", "windows") else None
    if path is None:
        raise ResourceError("it is not a plain file with a path")
    access = file.id.get_access_plist()
    options = dict(zip(("rdcc_nslots", "rdcc_nbytes", "rdcc_w0"), access.get_cache()[1:], strict=True))
    if hasattr(access, "get_file_locking") and not access.get_file_locking()[0]:
        options["locking"] = False
    return _open_hdf5_file, (type(file), path, {**options, "swmr": file.swmr_mode})


def _open_hdf5_file(cls: Any, path: str, options: dict[str, Any]) -> object:
    import h5py

    file = object.__new__(cls)
    h5py.File.__init__(file, path, "r", **options)
    return file


def _closed_hdf5_file() -> object:
    import h5py

    with h5py.File(io.BytesIO(), "w") as file:
        return file


def _reduce_hdf5_member(member: Any) -> Reduction:
    if not member:
        return _closed_hdf5_file, ()
    if member.name is None:
        raise ResourceError("it has no name in its file")
    return operator.getitem, (member.file, member.name)


def _reduce_hdf5_attributes(attributes: Any) -> Reduction:
    import h5py

    return getattr, (h5py.HLObject(attributes._id), "attrs")


def _describe_lmdb(environment: Any) -> tuple[str, dict[str, Any]]:
    options = {"map_size": environment.info()["map_size"], "max_readers": environment.max_readers()}
    return os.path.abspath(environment.path()), {**environment.flags(), **options}


@contextlib.contextmanager
def reopening() -> Iterator[None]:
    """Let this thread open an LMDB environment whose predecessor is still open.

    py-lmdb refuses files that it has open already. It counts an inherited environment too, although that one's locks
    stayed with the parent; and closing it would release the parent's reader slots.
    """
    identities: Any = sys.modules.get("lmdb._envid")
    file_key = getattr(identities, "_file_key", None)
    if file_key is not None and not isinstance(file_key, functools.partial):
        identities._file_key = functools.partial(_key_unless_reopening, file_key)
    token = _reopening.set(True)
    try:
        yield
    finally:
        _reopening.reset(token)


def _key_unless_reopening(file_key: Callable[[str], object], path: str) -> object:
    return None if _reopening.get() else file_key(path)


def _open_lmdb(path: str, options: dict[str, Any]) -> object:
    import lmdb

    with reopening():
        return lmdb.open(path, max_dbs=_MAX_SUB_DATABASES, create=False, **options)


def _reset_lmdb(environment: Any) -> object:
    """Open the environment anew, because an inherited one never frees any of its 126 reader slots.

    The old one stays open, for the transactions that the dataset holds.
    """
    if not environment.flags()["lock"] or any(_owns(environment, database) for database in _sub_databases.values()):
        return None
    keep(environment)
    return _open_lmdb(*_describe_lmdb(environment))


def _owns(environment: Any, database: object) -> bool:
    """A sub-database works only with the environment object that opened it, and does not tell its name."""
    import lmdb

    try:
        environment.begin(db=database).abort()
    except lmdb.Error:
        return False
    return True


def _note_sub_database(database: object) -> None:
    _sub_databases[id(database)] = database


def _reset_file_system(fs: Any) -> None:
    """Give it a new event loop and session, since the old one's thread is in the parent.

    It is changed in place, because open files and wrappers refer to it too.
    """
    if fs._pid == os.getpid():
        return
    new = type(fs)(*fs.storage_args, **{**fs.storage_options, "skip_instance_cache": True})
    keep(dict(vars(fs)), new)
    vars(fs).update(vars(new))


def _reset_remote_file(file: Any) -> None:
    """An open file keeps its own references to its file system's event loop and session."""
    if "loop" in vars(file):
        _reset_file_system(file.fs)
        swap(file, loop=file.fs.loop)
    if "session" in vars(file):
        swap(file, session=sys.modules["fsspec.asyn"].sync(file.fs.loop, file.fs.set_session))


ADAPTERS = (
    Adapter(
        "fsspec.spec",
        "AbstractBufferedFile",
        parts=lambda file: [file.fs],
        after_fork=_reset_remote_file,
        thread_unsafe=always,
    ),
    Adapter("h5py", "File", reduce=_reduce_hdf5_file),
    Adapter("h5py", "HLObject", reduce=_reduce_hdf5_member),
    Adapter("h5py", "AttributeManager", reduce=_reduce_hdf5_attributes),
    Adapter("lmdb", "Environment", after_fork=_reset_lmdb, reduce=lambda env: (_open_lmdb, _describe_lmdb(env))),
    Adapter("lmdb", "_Database", before_fork=_note_sub_database, reduce=_REFUSE_LMDB_PART),
    Adapter("lmdb", "Transaction", reduce=_REFUSE_LMDB_PART),
    Adapter("lmdb", "Cursor", reduce=_REFUSE_LMDB_PART, thread_unsafe=always),
    Adapter("fsspec.asyn", "AsyncFileSystem", parts=lambda fs: [vars(fs).get("fs")], after_fork=_reset_file_system),
)
