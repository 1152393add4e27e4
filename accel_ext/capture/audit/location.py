"""Finding the user's own `file:line` on a stack."""

import functools
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_PLUMBING = ("torch", "accelerate")
_MODEL_LIBRARIES = ("transformers", "diffusers", "peft")


@functools.cache
def _kind(filename: str) -> str:
    def is_in(names: Iterable[str]) -> bool:
        folders = (os.path.dirname(getattr(sys.modules.get(name), "__file__", None) or "?/") for name in names)
        return any(filename.startswith(folder + os.sep) for folder in folders)

    is_ours = filename.startswith(_PACKAGE) and not filename.startswith(_PACKAGE + "recipes")
    if is_ours or is_in(_PLUMBING) or os.path.dirname(filename) == os.path.dirname(os.__file__):
        return "plumbing"
    return "library" if is_in(_MODEL_LIBRARIES) else "user"


def describe(frames: Iterable[tuple[str, int | None]]) -> str | None:
    """The first of the user's frames, innermost first, with the model library's line if that is where it happened."""
    inner = None
    for filename, line in frames:
        kind = _kind(filename)
        if kind == "user":
            return f"{filename}:{line}" + (f" (inside {inner})" if inner else "")
        if kind == "library" and inner is None:
            inner = f"{filename}:{line}"
    return inner


def _stack() -> Iterator[tuple[str, int | None]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def here() -> str:
    return describe(_stack()) or "the backward pass"


def is_in_a_model_library() -> bool:
    """Whether the innermost line that is not plumbing is one that the user cannot edit."""
    return next((kind for filename, _ in _stack() if (kind := _kind(filename)) != "plumbing"), None) == "library"


def of_function(function: Any) -> str:
    """Where `function` is defined if it is the user's, or else the user's line that led here."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return (code and describe([(code.co_filename, code.co_firstlineno)])) or here()
