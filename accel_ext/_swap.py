"""Replacing attributes of single objects for the length of a `with` block."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

Swap = tuple[object, str, object]
_ABSENT = object()
_Undo = list[tuple[dict[str, Any], str, object]]
_active: dict[int, _Undo] = {}  # the outermost block comes first


@contextlib.contextmanager
def swapped(replacements: Iterable[Swap]) -> Iterator[None]:
    """Set each `(object, name, value)` on the instance alone, and put back exactly what was there."""
    undo: _Undo = []
    _active[id(undo)] = undo
    try:
        for owner, name, value in replacements:
            attributes = vars(owner)
            undo.append((attributes, name, attributes.get(name, _ABSENT)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, previous in reversed(_active.pop(id(undo))):
            _put(attributes, name, previous)


def _put(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def unswapped(tables: Iterable[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """Copy these dicts as they will be once every swap has ended."""
    copies = {id(table): dict(table) for table in tables}
    for undo in reversed(list(_active.values())):
        for attributes, name, previous in reversed(undo):
            if id(attributes) in copies:
                _put(copies[id(attributes)], name, previous)
    return list(copies.values())
