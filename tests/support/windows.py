"""Importing this takes from the package, and from nothing else, the calls that Windows or macOS lacks.

It stays Linux underneath, so this finds a call that would fail there, and not one that would behave otherwise.
"""

import re
import sys

import resilient_loader
from resilient_loader.compat import linux, thread_waits

_MISSING = {
    "os": "pread|sysconf|O_ACCMODE|fork|killpg|register_at_fork|posix_fallocate",
    "signal": "SIG(KILL|PIPE|CHLD|CONT|STOP|RTMIN|_BLOCK|_UNBLOCK|_SETMASK)|pthread_.*",
    "socket": "AF_UNIX|SCM_RIGHTS|SOCK_NONBLOCK|SO_DOMAIN|TCP_INFO|MSG_.*",
    "select": "poll|POLL.*",
    "faulthandler": "register",
    "ctypes": "CDLL",
    "fcntl": ".*",
}


class _Reduced:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if re.fullmatch(_MISSING[self._module.__name__], name):
            raise AttributeError(name)
        return getattr(self._module, name)


def _no_libc():
    raise TypeError("LoadLibrary() argument 1 must be str, not None")


for name, module in list(sys.modules.items()):
    if name.startswith(f"{resilient_loader.__name__}."):
        names = vars(module)
        names.update({key: _Reduced(names[key]) for key in _MISSING if key in names})
        if "read_proc" in names:
            names["read_proc"] = lambda path: b""
del linux.fcntl
linux.AVAILABLE, linux.STACK_SIGNAL, linux._libc, linux._memfd = False, None, _no_libc, lambda: -1
thread_waits._ids = lambda pid: []
