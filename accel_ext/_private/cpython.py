"""The interpreter's internals."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

_MISSES_CLEAR = sys.version_info >= (3, 12)


def dict_versions(dicts: Sequence[dict[Any, Any]]) -> list[int]:
    """A number for each that a write changes. From Python 3.12 on they miss `clear()`, so a last one counts items."""
    return [*map(torch._C._dynamo.guards.dict_version, dicts), sum(map(len, dicts)) if _MISSES_CLEAR else 0]


def calling_module() -> str | None:
    """The name of the module that called the function which asks."""
    return sys._getframe(2).f_globals.get("__name__")


def is_called_from(package: str) -> bool:
    """Whether any of this thread's callers is code of a module whose name starts so."""
    frame: Any = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    return frame is not None
