"""Telling the user's code in a model from that of the libraries, whose behaviour is known."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from accel_ext.precision.layers import bridges

_LIBRARIES = {
    *("accel_ext", "accelerate", "bitsandbytes", "diffusers", "kernels", "liger_kernel"),
    *("peft", "torch", "transformers", "trl"),
}
_ABOUT_THE_SHAPE = {"shape", "size", "numel", "ndim", "dtype", "requires_grad", "requires_grad_"}
_INDEXING = ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_SLICE", "BUILD_TUPLE", "BINARY_SUBSCR", "UNARY_NEGATIVE")
_INERT = (list, set, dict, int, str)


def is_a_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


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


def all_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions which it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from all_code(constant)


def names_in(function: Any) -> set[str]:
    """The attributes and globals that a function, or one that it wraps, mentions. A string may be one too."""
    if function is None:
        return set()
    codes = list(all_code(function.__code__)) if hasattr(function, "__code__") else []
    names = {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}
    return names | names_in(getattr(function, "__wrapped__", None))


def is_installed(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of an installed module. A file of settings beside the script is not one."""
    path = namespace.get("__file__") or ("" if namespace.get("__name__") == "__main__" else sys.prefix)
    is_ours = namespace.get("__name__", "").partition(".")[0] == "accel_ext"
    return is_ours or path.startswith((sys.prefix, sys.base_prefix)) or "-packages" in path


def with_users_forward(modules: Sequence[nn.Module]) -> list[type[nn.Module]]:
    """The classes whose `forward` the user wrote or wrapped. Libraries decorate theirs with many packages' code."""

    def is_theirs(function: Any) -> bool:
        if not hasattr(function, "__globals__"):
            return False
        is_known = is_a_library(home_of(function)) or is_installed(function.__globals__)
        return not is_known or is_theirs(getattr(function, "__wrapped__", None))

    kinds: list[type[nn.Module]] = list(dict.fromkeys(map(type, modules)))
    return [kind for kind in kinds if is_theirs(kind.forward)]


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
