"""Find the variables that say "this is loaded" although an error has ended the loading.

    if self.shard != shard:
        self.shard = shard
        self.rows = download(shard)  # raises

On torch's loader that error ends the job. A retry would skip the block, and serve the rows of the shard before.
"""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NamedTuple

from resilient_loader.compat import bytecode
from resilient_loader.fetch.state.variables import DictSize, Variable, is_unset
from resilient_loader.resources.edges import is_user_module

_RAISE = dis.opmap["RAISE_VARARGS"]
_MAX_CHAIN = 8  # errors


class Guard(NamedTuple):
    variable: Variable
    value: Any  # with which the block runs again
    may_count_faults: bool  # The dataset has raised by itself, so this may be a note that it has done so once.


def interrupted(changes: list[tuple[Variable, Any]], *, one_sample: bool) -> Iterator[Guard]:
    """Those among `changes` whose block the error that is being handled has ended."""
    names = dict(_guard_names(sys.exc_info()[1]))
    for variable, old in changes:
        if (name := _name_of(variable)) not in names:
            continue
        if isinstance(variable, DictSize):
            yield Guard(variable, old, names[name])
        elif _stands_for_nothing(variable.initial):
            yield Guard(variable, variable.initial, names[name])
        elif one_sample and type(old) is not tuple:  # Over several samples, it may stand for data that is gone.
            yield Guard(variable, old, names[name])


def _guard_names(error: BaseException | None) -> Iterator[tuple[str, bool]]:
    for _ in range(_MAX_CHAIN):
        if error is None:
            return
        links = list(_links(error.__traceback__))
        for link in links:
            for name, has_more in bytecode.guards_at(link.tb_frame.f_code, link.tb_lasti).items():
                yield name, not has_more and _is_users_raise(links[-1])
        error = error.__context__


def _links(link: TracebackType | None) -> Iterator[TracebackType]:
    while link is not None:
        yield link
        link = link.tb_next


def _is_users_raise(link: TracebackType) -> bool:
    frame = link.tb_frame
    return is_user_module(frame.f_globals.get("__name__")) and frame.f_code.co_code[link.tb_lasti] == _RAISE


def _name_of(variable: Variable) -> str:
    return variable.name or re.findall(r"\w+", variable.path)[-1]


def _stands_for_nothing(value: Any) -> bool:
    return is_unset(value) or (type(value) is int and value < 0)
