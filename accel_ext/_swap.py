"""Replacing attributes of single objects for the length of a `with` block."""

import contextlib
from collections.abc import Iterable, Iterator

Swap = tuple[object, str, object]
_ABSENT = object()


@contextlib.contextmanager
def swapped(replacements: Iterable[Swap]) -> Iterator[None]:
    """Set each `(object, name, value)` on the instance alone, and put back exactly what was there."""
    undo = []
    try:
        for owner, name, value in replacements:
            attributes = vars(owner)
            undo.append((attributes, name, attributes.get(name, _ABSENT)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, previous in reversed(undo):
            if previous is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = previous
