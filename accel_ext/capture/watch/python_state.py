"""All the state that a loss can reach: its models, and the variables that it and the user's code in them name."""

import contextlib
import dis
import functools
import inspect
import queue
import random
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from operator import attrgetter, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from accel_ext._private import torch_nn, torch_ops
from accel_ext.precision.compact import CompactParameter
from accel_ext.precision.layers.four_bit import scales_of
from accel_ext.precision.layers.quantised import is_packed

from . import user_code
from .change import Change
from .modules import SCALARS, Kind, ModuleWatch, Place, just_compared

_MAX_DEPTH = 3
_MAX_ITEMS = 64
_MISSING = object()
_MODEL_LIBRARIES = ("transformers", "diffusers", "peft")
_MAX_ARRAY = 16 << 20  # bytes; a larger one is taken for data that the loss only reads
_CONTAINERS = (dict, list, deque, set)
_CONSUMABLE = (Iterator, queue.Queue, random.Random, np.random.Generator, np.random.RandomState)
_PLAIN = (Tensor, nn.Parameter, CompactParameter)
_requires_grad = attrgetter("requires_grad")


class _Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None]


def _item(name: str, table: Any, key: Any) -> _Variable:
    def read() -> Any:
        try:
            return table[key]
        except LookupError:
            return _MISSING

    return _Variable(name, read, functools.partial(table.__setitem__, key))


def _cell(name: str, cell: Any) -> _Variable:
    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return _MISSING

    return _Variable(name, read, functools.partial(setattr, cell, "cell_contents"))


def _is_ours(key: Any) -> bool:
    """Whether this attribute is one of our notes.

    What we have found out about a module holds whether or not the run that found it is undone.
    """
    return isinstance(key, str) and key.startswith("_accel_ext")


def _remove_new(table: dict[Any, Any], known: Iterable[Any]) -> None:
    for key in table.keys() - known:
        if not _is_ours(key):
            del table[key]


def _refill(container: Any, saved: dict[Any, Any] | list[Any]) -> None:
    if isinstance(saved, dict):
        _remove_new(container, saved)
        for key, value in saved.items():
            if not _is_ours(key) and (key not in container or container[key] is not value):
                container[key] = value
    elif len(container) != len(saved) or not all(map(is_, container, saved)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _identity(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else torch_ops.version_of(value)
    if isinstance(value, _CONTAINERS):
        return id(value), len(value)
    return repr(value) if isinstance(value, SCALARS) else id(value)


def _is_library(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] in ("torch", "accel_ext", "accelerate")


class PythonState:
    """`tracked` gives the parameters whose addresses something else checks."""

    def __init__(
        self, loss_fn: Callable[..., Any], models: Sequence[nn.Module], tracked: Callable[[], Container[Tensor]]
    ) -> None:
        self._tracked = tracked
        self._loss_fn = loss_fn
        self._models = models
        self.survey()

    def including(self, functions: Sequence[Callable[..., Any]]) -> "PythonState":
        """A new survey, which also covers what these functions name."""
        return PythonState(functools.partial(self._loss_fn, *functions), self._models, self._tracked)

    def tensors(self) -> list[Tensor]:
        """Those that the variables hold."""
        return [value for variable in self._variables if isinstance(value := variable.read(), Tensor)]

    def survey(self) -> None:
        self._variables: list[_Variable] = []
        self._containers: list[Any] = []
        self._objects: list[dict[str, Any]] = []  # their attributes
        self.consumable: str | None = None  # a variable that `preserved` cannot put back
        self.roots: list[nn.Module] = []
        self._parts = {part for model in self._models for part in model.modules()}.difference(self._models)
        self._visited: set[int] = set()
        self._attribute_names: set[str] = set()
        self._explore(self._loss_fn, "loss_fn", 0)
        for model in self._models:
            self._explore(model, "model", 1)
        self._survey_modules()
        self._values = [variable.read() for variable in self._variables]
        self._survey_tensors()

    def _survey_modules(self) -> None:
        """The user's code inside the models may name more variables, and more modules."""
        of_the_loss, self._attribute_names, known = self._attribute_names, set(), -1
        while known < len(self.roots):
            known, watch = len(self.roots), ModuleWatch(self.roots)
            own = list(filter(user_code.has_users_class, watch.modules))
            self.added_code = [*(hook.function for hook in watch.users_hooks()), *watch.users_forwards().values()]
            forwards = [kind.forward for kind in user_code.with_users_forward(watch.modules)]
            self._attribute_names.update(*map(user_code.names_in, (*self.added_code, *forwards)))
            for code in (*self.added_code, *forwards):
                self._explore(code, "a hook", 1)
            for kind in dict.fromkeys(map(type, own)):
                self._explore_methods(kind, 1)
        self.models_differentiate = not self._attribute_names.isdisjoint({"grad", "backward"})
        self._attribute_names |= of_the_loss
        self.hooks = [hook.function for hook in watch.hooks()]
        for hook in filter(user_code.is_users, self.hooks):
            self._explore(hook, "a hook", 1)
        self._modules, self.modules = watch, watch.modules
        tables = (table for module in own for table in (vars(module), torch_nn.member_tables(module)[1]))
        self._kept = [(table, key) for table in tables for key in table if key[0] != "_"]

    def _survey_tensors(self) -> None:
        members, tracked = [x for module in self.modules for x in torch_nn.own_tensors(module)], self._tracked()
        self._untracked = [x for x in (*members, *self.tensors()) if x not in tracked and not x.is_sparse]
        self._placement = self._current_placement()
        # A graph reads these by address. Moving a model replaces them, even if its weights come back to the same place.
        states = (getattr(x, "quant_state", None) for x in members if is_packed(x))
        self._scales = [scales_of(state) for state in states if state is not None]

    def _current_placement(self) -> tuple[list[int], list[bool]]:
        return list(map(Tensor.data_ptr, self._untracked)), list(map(_requires_grad, self._untracked))

    def _watch(self, variable: _Variable, depth: int) -> None:
        self._variables.append(variable)
        self._explore(variable.read(), variable.name, depth + 1)

    def _explore(self, value: Any, name: str, depth: int) -> None:
        is_library = isinstance(value, ModuleType) and user_code.is_installed(vars(value))
        if is_library or isinstance(value, (*SCALARS, Tensor)) or id(value) in self._visited:
            return
        self._visited.add(id(value))
        if isinstance(value, nn.Module):
            self.roots += [value] if value not in self._parts else []
        elif isinstance(value, _CONTAINERS):
            self._containers.append(value)
        elif isinstance(value, _CONSUMABLE):
            self.consumable = name
        if depth > _MAX_DEPTH:
            return
        if isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._explore(part, name, depth)
        elif isinstance(value, MethodType):
            self._explore(value.__func__, name, depth)
            self._explore(value.__self__, "self", depth)
        elif isinstance(value, FunctionType):
            self._explore_function(value, depth)
        elif isinstance(value, dict | list | tuple):
            for key in (list(value) if isinstance(value, dict) else range(len(value)))[:_MAX_ITEMS]:
                if isinstance(value, tuple):
                    self._explore(value[key], name, depth + 1)
                else:
                    self._watch(_item(f"{name}[{key!r}]", value, key), depth)
        elif isinstance(value, type):
            for key in self._attribute_names.intersection(vars(value)) if not _is_library(value) else ():
                if isinstance(vars(value)[key], SCALARS):
                    read, write = functools.partial(getattr, value, key), functools.partial(setattr, value, key)
                    self._watch(_Variable(f"{name}.{key}", read, write), depth)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._explore_object(value, name, depth)

    def _explore_object(self, value: Any, name: str, depth: int) -> None:
        if callable(value) and not type(value).__module__.startswith(_MODEL_LIBRARIES):
            method = inspect.getattr_static(
                type(value), "forward" if isinstance(value, nn.Module) else "__call__", None
            )
            self._explore(method, name, depth)
        self._objects.append(vars(value))
        if not isinstance(value, nn.Module):
            self._explore_methods(type(value), depth)
        for key in sorted(self._attribute_names.intersection(vars(value))):
            if key not in ("training", "forward"):
                self._watch(_item(f"{name}.{key}", vars(value), key), depth)

    def _explore_methods(self, kind: type, depth: int) -> None:
        """Those that the code seen so far names, as in `self.helper()`, and then those that they name."""
        tables = [vars(base) for base in kind.__mro__ if not base.__module__.startswith(_MODEL_LIBRARIES)]
        known = 0
        while known < len(self._attribute_names):
            known = len(self._attribute_names)
            for table in tables:
                for key in sorted(self._attribute_names.intersection(table) - {"__init__"}):
                    method = table[key].fget if isinstance(table[key], property) else table[key]
                    if isinstance(method, FunctionType):
                        self._explore(method, key, depth)

    def _explore_function(self, function: FunctionType, depth: int) -> None:
        if _is_library(function):
            return
        codes = list(user_code.all_code(function.__code__))
        self._attribute_names.update(name for code in codes for name in code.co_names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(_cell(name, cell), depth)
        loads = {i.argval for code in codes for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
        for name in sorted(loads.intersection(function.__globals__)):
            self._watch(_item(name, function.__globals__, name), depth)
        for default in function.__defaults__ or ():
            self._explore(default, "a default argument", depth + 1)

    def _changed_variable(self) -> Change | None:
        for variable, before in zip(self._variables, self._values, strict=True):
            now = variable.read()
            if now is not before and not (isinstance(now, SCALARS) and type(now) is type(before) and now == before):
                return Change(variable.name, is_variable=True)
        return None

    def settle(self) -> str | None:
        """Accept what the loss function did to its own state while it ran. Returns a number that it changed."""
        pairs = zip(self._variables, self._values, strict=True)
        numbers = (
            v.name
            for v, then in pairs
            if type(now := v.read()) in (int, float) and now is not then and repr(now) != repr(then)
        )
        counter, in_a_module = next(numbers, None), self._modules.accept_attributes()
        self._values = [variable.read() for variable in self._variables]
        return counter or in_a_module

    def changed(self) -> Change | None:
        """What the user changed since the last micro-batch."""
        change = self._changed_variable()
        if change is None and (differences := self._modules.differences()):
            are_hooks = list(differences) == [Place(Kind.HOOKS)]
            is_a_librarys = are_hooks and not any(user_code.is_users(hook.function) for hook in self._modules.hooks())
            change = Change(str(next(iter(differences))), needs_a_check=not is_a_librarys)
        if change is None and self._current_placement() != self._placement:
            change = Change("where a tensor is stored")
        if change is not None:
            self.survey()
        return change

    @contextlib.contextmanager
    def vouching(self, runs_only_library_code: bool) -> Iterator[None]:
        """Just after `changed`: spare the code inside a second look at the same modules."""
        token = just_compared.set(self._modules if runs_only_library_code else None)
        try:
            yield
        finally:
            just_compared.reset(token)

    def fingerprint(self) -> list[Any]:
        """A list that stays equal for as long as nothing that the loss reads or counts in is changed."""
        values = [*(variable.read() for variable in self._variables), *(table.get(key) for table, key in self._kept)]
        return [_identity(value) for value in values]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Put back the variables and the modules' attributes, what their containers hold, and each tensor's memory."""
        values = [variable.read() for variable in self._variables]
        attributes = [vars(module) for module in self.modules]
        held = [*values, *(value for table in attributes for value in table.values())]
        containers = [*attributes, *self._containers, *(x for x in held if isinstance(x, _CONTAINERS))]
        contents = [(items, dict(items) if isinstance(items, dict) else list(items)) for items in containers]
        names = [(table, set(table)) for table in self._objects]
        members = (tensor for module in self.modules for tensor in torch_nn.own_tensors(module))
        plain = (x for x in (*held, *members) if type(x) in _PLAIN and x.layout == torch.strided)
        memory = [(tensor, tensor.data) for tensor in plain if torch_ops.has_values(tensor)]
        arrays = [(x, x.copy()) for x in held if type(x) is np.ndarray and x.flags.writeable and x.nbytes <= _MAX_ARRAY]
        try:
            yield
        finally:
            for items, saved in contents:
                _refill(items, saved)
            for table, known in names:
                _remove_new(table, known)
            for tensor, data in memory:
                if tensor.data_ptr() != data.data_ptr():
                    tensor.data = data
            for array, copy in arrays:
                array[...] = copy
            for variable, value in zip(self._variables, values, strict=True):
                if value is not _MISSING and variable.read() is not value:
                    variable.write(value)
