"""What the kernel tells of the memory that the job may use, and that a worker holds. Page cache counts as free."""

from __future__ import annotations

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from resilient_loader.compat import linux

PROC = Path("/proc")

_SHARED_MAPPING = re.compile(rb"^\S+ .w.s \S+ \S+ \d+ *(.*)\n(?:\w+:.*\n)*?Rss: +(\d+)", re.MULTILINE)


class Budget(NamedTuple):
    limit: int
    available: int


class _Version(NamedTuple):
    """The names of a cgroup's files, and of the lines in `memory.stat`."""

    limit: str
    usage: str
    events: str
    cache: tuple[str, ...]


_V1 = _Version("limit_in_bytes", "usage_in_bytes", "oom_control", ("total_active_file", "total_inactive_file"))
_V2 = _Version("max", "current", "events", ("active_file", "inactive_file", "slab_reclaimable"))


def budgets() -> Iterator[Budget]:
    """The machine's, and those of this process's cgroup and of each one above it."""
    try:
        machine = psutil.virtual_memory()
    except OSError:  # No descriptor is left.
        return
    yield Budget(machine.total, machine.available)
    for folder, version in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # It has no limit.
            if (limit := int(_read(folder / f"memory.{version.limit}"))) < machine.total:
                stat, usage = _numbers(folder / "memory.stat"), int(_read(folder / f"memory.{version.usage}"))
                yield Budget(limit, limit - usage + sum(stat.get(name, 0) for name in version.cache))


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory: in this cgroup, or else on the machine."""
    for path in [*(folder / f"memory.{version.events}" for folder, version in _cgroups()[:1]), PROC / "vmstat"]:
        with contextlib.suppress(OSError, KeyError):
            return _numbers(path)["oom_kill"]
    return 0


def become_first_victim() -> None:
    """The kernel then kills this process, which can be replaced, before the trainer."""
    with contextlib.suppress(OSError), io.FileIO(PROC / "self/oom_score_adj", "w") as file:
        file.write(b"1000")


def private_bytes(pid: int) -> int:
    """What a process has allocated or copied on write, or 0 if the kernel does not tell."""
    found = re.search(rb"Private_Dirty: +(\d+)", linux.read_proc(f"{pid}/smaps_rollup"))
    return int(found[1]) << 10 if found else 0


def uses_shared_memory(pid: int) -> bool:
    """Whether a worker has touched a mapping through which it could write to others, apart from the loader's own."""
    mappings = _SHARED_MAPPING.findall(linux.read_proc(f"{pid}/smaps"))
    return any(
        int(resident) and linux.MEMFD_NAME not in path and b"anon_inode:" not in path for path, resident in mappings
    )


@functools.cache
def _cgroups() -> list[tuple[Path, _Version]]:
    """From the innermost out. A container has only a part of the tree mounted."""
    try:
        memberships = [line.split(":", 2) for line in _read(PROC / "self/cgroup").splitlines()]
        mounts = [line.split() for line in _read(PROC / "self/mountinfo").splitlines()]
    except OSError:
        return []
    paths = {controller: PurePosixPath(path) for _, names, path in memberships for controller in names.split(",")}
    version, path = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get("", PurePosixPath("/")))
    for _, _, _, root, mount_point, *_, kind, _, options in mounts:
        if (kind == "cgroup" and "memory" in options.split(",")) if version is _V1 else kind == "cgroup2":
            own = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            return [(Path(mount_point, each), version) for each in (own, *own.parents)]
    return []


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+) (\d+)$", _read(path), re.MULTILINE)}


def _read(path: Path) -> str:
    with io.FileIO(path) as file:  # `open` may be patched to see what the dataset opens.
        return file.read().decode(errors="surrogateescape")
