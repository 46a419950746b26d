"""Have Linux end this process before it changes anything outside itself. This holds for C code too."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import platform
import signal
import struct
from typing import NamedTuple

from resilient_loader.compat.linux import read_proc


class _Calls(NamedTuple):
    opens: dict[int, int]  # with the argument that has the flags
    forbidden: list[int]  # connect, and those that start a program, or make, move, truncate or remove a file


_CALLS = {
    "x86_64": _Calls({2: 1, 257: 2}, [42, 59, 322, 85, 437, 82, 264, 316, 86, 265, 88, 266, 76, 77, 84, 87, 263]),
    "aarch64": _Calls({56: 2}, [203, 221, 281, 437, 38, 276, 37, 36, 45, 46, 35]),
}

# seccomp's filters are classic BPF. Their input has the call's number at offset 0, and its arguments from offset 16.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRAP, _ERRNO = 0x7FFF0000, 0x30000, 0x50000
_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 38, 22, 2

_Instruction = tuple[int, int, int, int]  # the operation, how many to skip if true and if false, and the operand


def enter(own_page: int) -> bool:
    """False if the kernel cannot do it. `own_page` is an address in the one shared mapping that stays writable.

    Threads that are running already may still connect and open files.
    """
    if (calls := _CALLS.get(platform.machine())) is None:
        return False
    import resource  # Windows has none.

    libc = ctypes.CDLL(None)
    for number in (signal.SIGSYS, signal.SIGXFSZ, signal.SIGSEGV):  # By default each would dump core.
        libc.signal(int(number), libc._exit)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # for the files that are open already
    for addresses, permissions, *_ in map(bytes.split, read_proc("self/maps").splitlines()):
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if permissions == b"rw-s" and not start <= own_page < end:
            libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ)
    instructions = _filter(calls)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return bool(libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), program) == 0)


def _filter(calls: _Calls) -> list[_Instruction]:
    def returning(action: int, test: int, operand: int) -> list[_Instruction]:
        return [(test, 0, 1, operand), (_RETURN, 0, 0, action)]

    instructions = [(_LOAD, 0, 0, 0)]
    for number in calls.forbidden:
        instructions += returning(_TRAP, _IF_EQUAL, number)
    for number, argument in calls.opens.items():
        by_flags = [
            (_LOAD, 0, 0, 16 + 8 * argument),
            *returning(_ERRNO | errno.EEXIST, _IF_ANY_BIT, os.O_EXCL),
            *returning(_TRAP, _IF_ANY_BIT, os.O_WRONLY | os.O_TRUNC),
            *returning(_ERRNO | errno.EROFS, _IF_ANY_BIT, os.O_CREAT),  # SQLite then opens the file to read.
            (_RETURN, 0, 0, _ALLOW),
        ]
        instructions += [(_IF_EQUAL, 0, len(by_flags), number), *by_flags]
    return [*instructions, (_RETURN, 0, 0, _ALLOW)]
