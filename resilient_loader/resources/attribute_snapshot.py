"""Notice and undo assignments to objects' attributes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from resilient_loader.resources.edges import attributes_of

ABSENT: Any = object()


class AttributeChange(NamedTuple):
    attributes: dict[str, Any]  # the object's own `__dict__`
    name: str
    old: Any
    new: Any


class AttributeSnapshot:
    """A shallow copy of some objects' attributes, to undo what is assigned to them next."""

    def __init__(self, objects: list[Any]) -> None:
        self._copies = [(live, dict(live)) for live in map(attributes_of, objects)]

    def changes(self) -> Iterator[AttributeChange]:
        for live, copy in self._copies:
            for name in live.keys() | copy.keys():
                if live.get(name, ABSENT) is not copy.get(name, ABSENT):
                    yield AttributeChange(live, name, copy.get(name, ABSENT), live.get(name, ABSENT))

    def restore(self) -> None:
        for live, name, old, _ in list(self.changes()):
            assign(live, name, old)


def assign_again(changes: Iterable[AttributeChange]) -> None:
    for live, name, _, new in changes:
        assign(live, name, new)


def assign(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
