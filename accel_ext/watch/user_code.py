"""Telling the user's code in a model from that of the libraries, whose behaviour is known."""

import dis
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ..precision import bridges

_LIBRARIES = {"torch", "transformers", "peft", "accelerate", "bitsandbytes", "diffusers", "trl", "liger_kernel"}
_ABOUT_THE_SHAPE = {"shape", "size", "numel", "ndim", "dtype", "requires_grad_"}
_INDEXING = ("LOAD_CONST", "LOAD_SMALL_INT", "BINARY_SUBSCR", "UNARY_NEGATIVE")
_INERT = (list, set, dict, int, str)


def is_a_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package == "accel_ext" or package in _LIBRARIES


def home_of(function: Any) -> str:
    """The module whose code this is. `__module__` would not do, as `functools.wraps` copies it."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_users(code: Any, own: Callable[..., Any] | None = None) -> bool:
    """Whether this callable, or one that it wraps, is the user's. The search ends at `own`."""
    if code is None or code is own:
        return False
    if isinstance(code, MethodType):
        return is_users(code.__func__, own)
    inner = [getattr(code, "__wrapped__", None)]
    if isinstance(code, functools.partial):
        inner += [code.func, *(x for x in code.args if isinstance(x, FunctionType | MethodType | functools.partial))]
    elif not is_a_library(home_of(code) or type(code).__module__):
        return True
    return not bridges.calls_a_kernel(code) and any(is_users(each, own) for each in inner)


def has_users_class(module: nn.Module) -> bool:
    return not is_a_library(type(module).__module__)


def reads_only_shapes(hook: Any) -> bool:
    """Whether a hook's own code shows that it can neither see a value nor make a tensor, as one that counts tokens."""
    if type(hook) is not FunctionType or hook.__code__.co_cellvars:
        return False
    outside = inspect.getclosurevars(hook)
    if not all(isinstance(value, _INERT) for value in (*outside.nonlocals.values(), *outside.globals.values())):
        return False
    steps = [s for s in dis.get_instructions(hook) if s.opname not in _INDEXING and s.argrepr != "[]"]
    return all(
        type(step.argval) is str and (before.argval == "len" or after.argval in _ABOUT_THE_SHAPE)
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)
        if "LOAD_FAST" in step.opname
    )
