"""Ask OpenSSL what the `ssl` module cannot say, through the `SSL_CTX` pointer inside CPython's context object."""

import ctypes
import functools
import os
import struct
import sys
from typing import Any

_POINTER_OFFSET = object.__basicsize__  # The pointer is expected in the object's first field. A probe confirms it.
_PROBED_BYTES = 512  # An SSL_CTX is larger than this, and has its options within it.


class UnknownLayoutError(Exception):
    """This interpreter does not keep the `SSL_CTX` pointer where it is expected."""


def has_certificate(context: Any) -> bool | None:
    """Whether `load_cert_chain` was called on an `ssl.SSLContext`. None where OpenSSL's functions cannot be reached."""
    module = sys.modules["_ssl"]
    try:
        get_certificate = ctypes.CDLL(getattr(module, "__file__", None)).SSL_CTX_get0_certificate
    except (AttributeError, OSError, TypeError):
        return None
    if not (issubclass(type(context), module._SSLContext) and _holds_pointer_at(_POINTER_OFFSET)):
        raise UnknownLayoutError
    get_certificate.argtypes, get_certificate.restype = [ctypes.c_void_p], ctypes.c_void_p
    return get_certificate(ctypes.c_void_p.from_address(id(context) + _POINTER_OFFSET)) is not None


@functools.cache
def _holds_pointer_at(offset: int) -> bool:
    """Whether that field of a context leads to memory that follows the context's options, which OpenSSL stores."""
    module = sys.modules["_ssl"]
    probe = module._SSLContext(module.PROTOCOL_TLS_CLIENT)

    def place_of_options() -> int:
        (pointer,) = struct.unpack("P", _copy_memory(id(probe) + offset, struct.calcsize("P")))
        return _copy_memory(pointer, _PROBED_BYTES).index(struct.pack("=I", probe.options & 0xFFFFFFFF))

    try:
        before = place_of_options()
        probe.options ^= module.OP_NO_TICKET
        return place_of_options() == before
    except (OSError, ValueError, struct.error):
        return False


def _copy_memory(address: int, size: int) -> bytes:
    """Have the kernel read the memory, through a pipe: a bad address then raises OSError and cannot crash us."""
    reader, writer = os.pipe()
    try:
        return os.read(reader, os.write(writer, (ctypes.c_char * size).from_address(address)))
    finally:
        os.close(reader)
        os.close(writer)
