"""`python -m resilient_loader [options] train.py args...` runs an unchanged script, or module, under `install()`."""

from __future__ import annotations

import argparse
import contextlib
import pkgutil
import sys
from typing import Any

from resilient_loader.diagnostics.check.script import ScriptCheck
from resilient_loader.integrations.installation import install
from resilient_loader.integrations.program import Module, NotFound, Script
from resilient_loader.integrations.relaunch import protect_relaunches
from resilient_loader.options import OPTIONS, OptionSpec, check_number


def _parse_value(text: str) -> object:
    """A number, None or a word. `install` says whether the option takes it."""
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return None if text.lower() == "none" else text.lower()


def _exception_class(name: str) -> object:
    """`install` says whether it is one."""
    try:
        return pkgutil.resolve_name(name if "." in name or ":" in name else f"builtins.{name}")
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"--retry-on: {name!r} cannot be imported: {error}") from None


def _add_flag(parser: argparse.ArgumentParser, name: str, spec: OptionSpec) -> None:
    """Add the option's flag, if it has one: a switch, or one with a value."""
    flag, help = name.replace("_", "-"), spec.help.replace("%", "%%")
    if spec.default is True:
        parser.add_argument(f"--no-{flag}", dest=name, action="store_false", help=f"Turn this off: {help}")
    elif spec.default is False:
        parser.add_argument(f"--{flag}", action="store_true", help=help)
    elif spec.metavar is not None:
        parser.add_argument(
            f"--{flag}", type=_parse_value, metavar=spec.metavar, help=f"{help} Default: {spec.default}."
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m resilient_loader",
        description="Run an unchanged script with every torch DataLoader in it protected.",
        epilog="Under torchrun: torchrun --nproc-per-node 2 -m resilient_loader train.py",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, spec in OPTIONS.items():
        _add_flag(parser, name, spec)
    parser.add_argument(
        "--retry-on",
        action="append",
        metavar="CLASS",
        help="An exception to retry too, as in OSError or rasterio.errors.RasterioIOError. It may be repeated.",
    )
    parser.add_argument("--stateful", action="store_true", help="Give every loader state_dict() and load_state_dict().")
    parser.add_argument(
        "--check",
        action="store_true",
        help="Check the first loader that the script iterates, and end the script there.",
    )
    parser.add_argument("--max-samples", type=int, metavar="N", help="With --check, stop after about this many.")
    parser.add_argument("-m", dest="is_module", action="store_true", default=False, help="The script is a module.")
    parser.add_argument("script", help="The Python file to run, or with -m the module.")
    parser.add_argument("args", nargs=argparse.REMAINDER, default=[], help="Its arguments.")
    return parser


def main() -> None:
    parser = _parser()
    options: dict[str, Any] = vars(parser.parse_args())
    name, args, is_module = options.pop("script"), options.pop("args"), options.pop("is_module")
    # argparse drops a "--" that follows the script, so its arguments are taken from the command line itself.
    at = len(sys.argv) - len(args) - 1
    at -= sys.argv[at] != name
    flags, args = [flag for flag in sys.argv[1:at] if flag != "-m"], sys.argv[at + 1 :]
    checks, max_samples = options.pop("check", False), options.pop("max_samples", None)
    if max_samples is not None and not checks:
        parser.error("--max-samples needs --check")
    try:
        program = Module(name) if is_module else Script(name)
    except NotFound as error:
        parser.error(str(error))
    try:
        options["retry_on"] = tuple(map(_exception_class, options.get("retry_on", ())))
        if max_samples is not None:
            check_number("--max-samples", max_samples, least=1, whole=True)
        install(**options)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    protect_relaunches(program.command, flags)
    if checks:
        ScriptCheck(max_samples).run(lambda: program.run(args))
    program.run(args)


if __name__ == "__main__":
    main()
