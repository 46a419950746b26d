"""`python -m resilient_loader [options] train.py args...` runs an unchanged script under `install()`."""

from __future__ import annotations

import argparse
import builtins
import functools
import os
import subprocess
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from resilient_loader.integrations.installation import install


def _watchdog_timeout(text: str) -> float | str | None:
    try:
        return {"auto": "auto", "none": None}[text.lower()] if text.isalpha() else float(text)
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f'expected seconds, "auto" or "none", but got {text!r}') from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m resilient_loader",
        description="Run an unchanged script with every torch DataLoader in it protected.",
        epilog="Under torchrun: torchrun --nproc-per-node 2 -m resilient_loader train.py",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    option = parser.add_argument
    option("--max-attempts", type=int, metavar="N", help="tries for one sample (default: 15)")
    option("--backoff", type=float, metavar="SECONDS", help="the first wait, doubled each time (default: 0.05)")
    option("--max-backoff", type=float, metavar="SECONDS", help="the longest wait (default: 30)")
    option("--watchdog-timeout", type=_watchdog_timeout, metavar="SECONDS", help='or "none" (default: "auto")')
    option("--max-restarts", type=int, metavar="N", help="worker replacements for one piece of work (default: 3)")
    option("--max-worker-memory", type=float, metavar="BYTES", help="replace a worker that grows past this, as in 4e9")
    option("--no-isolate", dest="isolate", action="store_false", help="let workers share files and connections")
    option("script", help="the Python file to run")
    option("args", nargs=argparse.REMAINDER, default=[], help="its arguments")
    return parser


def _protect_relaunches(path: str, options: list[str]) -> None:
    """Lightning starts its other ranks as `python train.py`, which would run unprotected."""
    stock = subprocess.Popen.__init__

    @functools.wraps(stock)
    def start(self: Any, args: Any, *rest: Any, **keywords: Any) -> None:
        if isinstance(args, list | tuple) and list(args[:2]) == [sys.executable, path]:
            args = [sys.executable, "-m", "resilient_loader", *options, *args[1:]]
        stock(self, args, *rest, **keywords)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]


def _run(path: str) -> None:
    """As `python path` does. runpy would take `__main__` back before threads and exit handlers are done with it."""
    loader = SourceFileLoader("__main__", path)
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def main() -> None:
    parser = _parser()
    options: dict[str, Any] = vars(parser.parse_args())
    script, args = options.pop("script"), options.pop("args")
    if not os.path.isfile(script):
        parser.error(f"cannot open {script!r}: no such file")
    try:
        install(**options)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    # argparse drops a "--" that follows the script, so its arguments are taken from the command line itself.
    place = len(sys.argv) - len(args) - 1
    place -= sys.argv[place] != script
    _protect_relaunches(os.path.abspath(script), sys.argv[1:place])
    del sys.argv[:place]
    _run(os.path.abspath(script))


if __name__ == "__main__":
    main()
