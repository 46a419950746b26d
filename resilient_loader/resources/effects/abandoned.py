"""What workers have left unfinished when their iterator was shut down, as by a `break` during a long download.

No replacement follows such a worker. So the main process remembers its effects for every later iterator to check, and
likewise each file that an error has named.
"""

from __future__ import annotations

from collections.abc import Iterable

from resilient_loader.reporting import log
from resilient_loader.resources.effects.files import may_be_a_log, signature_of, without_markers
from resilient_loader.transport.effects import Effect, EffectKind

EARLIER_ITERATOR = -1  # in place of a task's number

_NAMED_FILE = "_unfinished_file"  # an attribute of the error

_effects: dict[str, Effect] = {}  # by name. A file's `detail` is its signature.


def remember(effects: Iterable[Effect]) -> None:
    for effect in without_markers(effects):
        is_file = effect.kind is EffectKind.UNFINISHED_FILE and not may_be_a_log(effect)
        if is_file and (signature := signature_of(effect.name)):
            _effects[effect.name] = effect._replace(task=EARLIER_ITERATOR, detail=signature)
            log(f"a worker was stopped while it was writing {effect.name}. Delete that file if it is a cache")
        elif effect.kind is EffectKind.SHARED_QUESTION:
            _effects[effect.name] = Effect(EffectKind.SHARED_ANSWER, EARLIER_ITERATOR, 0, effect.name)


def attach(error: BaseException, effect: Effect) -> Effect | None:
    """Have an error take the file that it names to the main process. Returns that file as it is now, if it exists."""
    signature = signature_of(effect.name)
    file = effect._replace(task=EARLIER_ITERATOR, detail=signature) if signature else None
    vars(error)[_NAMED_FILE] = file
    return file


def remember_named_by(error: BaseException | None) -> Effect | None:
    file: Effect | None = vars(error).get(_NAMED_FILE) if isinstance(error, RuntimeError) else None
    if file:
        _effects[file.name] = file
    return file


def still_there() -> tuple[Effect, ...]:
    for effect in list(_effects.values()):
        if effect.kind is EffectKind.UNFINISHED_FILE and signature_of(effect.name) != effect.detail:
            _effects.pop(effect.name, None)
    return tuple(_effects.values())
