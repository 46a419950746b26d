"""Archives and compressed files. Each wraps a plain file, which has its adapter in `files`."""

from typing import IO, Any

from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters.base import Adapter, Reduction, by_state, set_state
from resilient_loader.resources.adapters.files import check_readable, has_position, reduce_closed


def _reduce_zip(archive: Any) -> Reduction:
    if archive._writing:
        raise ResourceError("one of its members is being written")
    return by_state(archive, mode="r", _didModify=False)  # or closing the copy would write a directory


def _reduce_tar(archive: Any) -> Reduction:
    if archive.mode != "r" and not archive.closed:
        raise ResourceError("it is open for writing, and the workers would overwrite each other")
    return by_state(archive)


def _compressed(module: str, name: str, inner: str) -> Adapter:
    def reduce(file: Any) -> Reduction:
        if file.closed:
            return reduce_closed()
        check_readable(file)
        base = next(cls for cls in type(file).__mro__ if (cls.__module__, cls.__name__) == (module, name))
        options = file._buffer.raw._decomp_args if module == "lzma" else {}
        state = {key: value for key, value in vars(file).items() if key != "_buffer"}
        args = (type(file), base, inner, getattr(file, inner), options, file.tell())
        return _open_compressed, args, state, None, None, set_state

    return Adapter(module, name, parts=lambda file: [getattr(file, inner)], reduce=reduce, thread_unsafe=has_position)


def _open_compressed(
    cls: type, base: Any, inner: str, source: IO[bytes], options: dict[str, Any], position: int
) -> object:
    file = base.__new__(cls)
    source.seek(0)
    base.__init__(file, mode="rb", **{"fileobj" if inner == "fileobj" else "filename": source}, **options)
    file.seek(position)
    return file


def _reduce_npz(arrays: Any) -> Reduction:
    build, args, state, *_ = by_state(arrays, f=type(arrays.f))
    return build, args, state, None, None, _set_npz


def _set_npz(arrays: Any, state: dict[str, Any]) -> None:
    vars(arrays).update(state, f=None if state["zip"] is None else state["f"](arrays))


ADAPTERS = (
    Adapter("zipfile", "ZipFile", parts=lambda archive: [archive.fp, archive._lock], reduce=_reduce_zip),
    Adapter(
        "tarfile",
        "TarFile",
        parts=lambda archive: [archive.fileobj],
        reduce=_reduce_tar,
        thread_unsafe=lambda archive: not archive.closed,
    ),
    _compressed("gzip", "GzipFile", "fileobj"),
    _compressed("bz2", "BZ2File", "_fp"),
    _compressed("lzma", "LZMAFile", "_fp"),
    Adapter("numpy.lib.npyio", "NpzFile", parts=lambda arrays: [arrays.zip, arrays.fid], reduce=_reduce_npz),
)
