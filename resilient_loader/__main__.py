"""`python -m resilient_loader [options] train.py args...` runs an unchanged script under `install()`."""

from __future__ import annotations

import argparse
import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from resilient_loader.integrations.installation import install
from resilient_loader.integrations.relaunch import protect_relaunches
from resilient_loader.options import OPTIONS, OptionSpec


def _parse_timeout(text: str) -> float | str | None:
    try:
        return {"auto": "auto", "none": None}[text.lower()] if text.isalpha() else float(text)
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f'expected seconds, "auto" or "none", but got {text!r}') from None


def _add_flag(parser: argparse.ArgumentParser, name: str, spec: OptionSpec) -> None:
    """Add the option's flag, if it has one: a switch for an option that is on by default, or one with a value."""
    flag = name.replace("_", "-")
    if spec.default is True:
        parser.add_argument(f"--no-{flag}", dest=name, action="store_false", help=f"Turn this off: {spec.help}")
    elif spec.metavar is not None:
        parse: Any = _parse_timeout if name == "watchdog_timeout" else int if spec.metavar == "N" else float
        parser.add_argument(f"--{flag}", type=parse, metavar=spec.metavar, help=f"{spec.help} Default: {spec.default}.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m resilient_loader",
        description="Run an unchanged script with every torch DataLoader in it protected.",
        epilog="Under torchrun: torchrun --nproc-per-node 2 -m resilient_loader train.py",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, spec in OPTIONS.items():
        if not spec.per_dataset:
            _add_flag(parser, name, spec)
    parser.add_argument("script", help="The Python file to run.")
    parser.add_argument("args", nargs=argparse.REMAINDER, default=[], help="Its arguments.")
    return parser


def _run_script(path: str) -> None:
    """Run a script as `python path` does. runpy would restore `__main__` while threads and exit handlers need it."""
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
    script_index = len(sys.argv) - len(args) - 1
    script_index -= sys.argv[script_index] != script
    protect_relaunches(os.path.abspath(script), sys.argv[1:script_index])
    del sys.argv[:script_index]
    _run_script(os.path.abspath(script))


if __name__ == "__main__":
    main()
