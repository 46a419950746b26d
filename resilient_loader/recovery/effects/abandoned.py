"""What workers have left unfinished when their iterator was shut down, as by a `break` during a long download.

No replacement follows such a worker. So the main process remembers its effects for every later iterator to check, and
likewise each file that an error has named.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from resilient_loader.recovery.effects.files import signature_of
from resilient_loader.reporting import log
from resilient_loader.transport.effects import Effect, EffectKind

EARLIER_ITERATOR = -1  # in place of a task's number

_NAMED_FILE = "_unfinished_file"  # an attribute of the error

_effects: dict[str, Effect] = {}  # by name. A file's `detail` is its signature.


def remember(effects: Iterable[Effect]) -> None:
    for effect in effects:
        is_new_file = effect.kind in (EffectKind.OPEN_FILE, EffectKind.BROKEN_FILE) and effect.detail == "0"
        if is_new_file and (file := _as_it_is(effect.name)) and os.path.getsize(file.name):
            _effects[effect.name] = file
            log(f"a worker was stopped while it was writing {effect.name}. Delete that file if it is a cache")
        elif effect.kind is EffectKind.SHARED_QUESTION:
            _effects[effect.name] = Effect(EffectKind.SHARED_ANSWER, EARLIER_ITERATOR, 0, effect.name)


def attach(error: BaseException, path: str) -> Effect | None:
    """Have an error take the file that it names to the main process. Returns that file as it is now, if it exists."""
    file = _as_it_is(path)
    vars(error)[_NAMED_FILE] = file
    return file


def remember_named_by(error: BaseException | None) -> Effect | None:
    file: Effect | None = vars(error).get(_NAMED_FILE) if isinstance(error, RuntimeError) else None
    if file:
        _effects[file.name] = file
    return file


def still_there() -> tuple[Effect, ...]:
    for effect in list(_effects.values()):
        if effect.kind is EffectKind.BROKEN_FILE and signature_of(effect.name) != effect.detail:
            _effects.pop(effect.name, None)
    return tuple(_effects.values())


def _as_it_is(path: str) -> Effect | None:
    signature = signature_of(path)
    return Effect(EffectKind.BROKEN_FILE, EARLIER_ITERATOR, 0, path, signature) if signature else None
