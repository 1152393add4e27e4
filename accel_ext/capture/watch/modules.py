"""The state of some modules: their members, plain attributes, configs, hooks and code.

It is compared before every micro-batch, so it works in bulk, and looks only into the dicts that were written to.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from enum import Enum
from operator import attrgetter, is_
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from accel_ext._private import torch_nn
from accel_ext._swap import unswapped

from . import user_code
from .tables import DictWatch

SCALARS = (bool, int, float, str, type(None))
ABSENT = object()
_LONGEST = 1024  # a longer list or dict is data, and no setting
_CONFIG_CLASSES = ("Config", "Namespace", "Args", "Arguments")
_SET_BY_SAVING = ("architectures", "dtype", "transformers_version", "_name_or_path")  # in a config
_forward_of = attrgetter("forward")


class Kind(Enum):
    """What can change about a module. The values describe it to the user."""

    MEMBER = "a module's parameters, buffers or children"
    ATTRIBUTE = "a module's {key!r} attribute"
    CONFIG = "{key!r} in a config"
    HOOKS = "the hooks"
    CODE = "a module's class, or its forward method"


class Place(NamedTuple):
    """Where a value is kept. `table` tells one of a module's dicts from the others."""

    kind: Kind
    module: nn.Module | None = None
    table: int = 0
    key: Any = None

    def __str__(self) -> str:
        return self.kind.value.format(key=self.key)


def is_a_setting(value: Any) -> bool:
    """Whether its value is all that there is to it."""
    if type(value) in (list, tuple):
        return len(value) <= _LONGEST and all(isinstance(item, SCALARS) for item in value)
    return isinstance(value, SCALARS)


def _is_same(now: Any, then: Any) -> bool:
    by_value = isinstance(now, MethodType) or (is_a_setting(now) and is_a_setting(then))
    return now is then or (by_value and type(now) is type(then) and now == then)


def _is_a_config(value: Any) -> bool:
    is_named_so = any(kind.__name__.endswith(_CONFIG_CLASSES) for kind in type(value).__mro__)
    return (is_named_so or dataclasses.is_dataclass(value)) and type(getattr(value, "__dict__", None)) is dict


def _is_ignored(kind: Kind, key: Any) -> bool:
    return (kind is Kind.CONFIG and key in _SET_BY_SAVING) or str(key).startswith("_accel_ext")


# The watch of a step that has just found no difference, for as long as only library code has run since.
just_compared: ContextVar["ModuleWatch | None"] = ContextVar("just_compared", default=None)


class ModuleWatch:
    """It sees the modules as the user has them, even while a step has swapped some of their attributes."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self._places: dict[int, Place] = {}
        self._tables: list[dict[Any, Any]] = []
        for module in self.modules:
            self._add_module(module)
        self._saved = unswapped(self._tables)
        self._writes = DictWatch(self._tables)
        self._found: dict[int, dict[Place, Any]] = {}  # by table, as it was last read
        self._list_places = list(self._find_lists())
        self._list_tables = [self._tables[place.table] for place in self._list_places]
        self._list_keys = [place.key for place in self._list_places]
        self._save_lists()
        self._types = list(map(type, self.modules))
        self._classes = list(set(self._types))
        self._forwards = list(map(_forward_of, self._classes))
        self._hook_tables = torch_nn.HookTables(self.modules)
        self._hooks = self._hook_tables.read()

    def _add_module(self, module: nn.Module) -> None:
        may_use_new_members = isinstance(module, nn.Sequential | nn.ModuleList) or user_code.has_users_class(module)
        for table in torch_nn.member_tables(module):
            if table or may_use_new_members:
                self._add(table, Kind.MEMBER, module)
        self._add(vars(module), Kind.ATTRIBUTE, module)

    def _add(self, table: dict[Any, Any], kind: Kind, module: nn.Module) -> None:
        if id(table) in self._places:
            return
        self._places[id(table)] = Place(kind, module, len(self._tables))
        self._tables.append(table)
        for key, value in table.items() if kind is not Kind.MEMBER else ():
            if isinstance(value, (*SCALARS, set)) or key in torch_nn.MODULE_INTERNALS or _is_ignored(kind, key):
                continue
            if isinstance(value, dict):
                if 0 < len(value) <= _LONGEST:
                    self._add(value, kind, module)
            elif not callable(value) and _is_a_config(value):
                self._add(vars(value), Kind.CONFIG, module)

    def _find_lists(self) -> Iterator[Place]:
        """An empty list in the user's own module is taken for a log."""
        for place, table in zip(self._places.values(), self._saved, strict=True):
            for key, value in table.items():
                if type(value) is list and is_a_setting(value) and not _is_ignored(place.kind, key):
                    assert place.module is not None
                    if value or not user_code.has_users_class(place.module):
                        yield place._replace(key=key)

    def _current_lists(self) -> list[Any]:
        return list(map(dict.get, self._list_tables, self._list_keys))

    def _save_lists(self) -> None:
        self._lists = [list(value) if type(value) is list else value for value in self._current_lists()]

    def _changed_lists(self) -> dict[Place, Any]:
        try:
            if (current := self._current_lists()) == self._lists:
                return {}
        except (RuntimeError, ValueError):  # one holds a tensor or an array now
            pass
        values = zip(self._list_places, current, self._lists, strict=True)
        return {place: now for place, now, then in values if not _is_same(now, then)}

    def _compare(self, index: int, now: dict[Any, Any]) -> dict[Place, Any]:
        then, place = self._saved[index], self._places[id(self._tables[index])]
        if len(now) == len(then) and all(map(is_, now.values(), then.values())) and now.keys() == then.keys():
            return {}
        values = ((key, now.get(key, ABSENT), then.get(key, ABSENT)) for key in {**then, **now})
        changed = ((key, new) for key, new, old in values if not (_is_same(new, old) or _is_ignored(place.kind, key)))
        return {place._replace(key=key): new for key, new in changed}

    def differences(self) -> dict[Place, Any]:
        """The present value of all that is not as it was at the start."""
        if written := self._writes.written():
            for index, now in zip(written, unswapped(self._tables[index] for index in written), strict=True):
                self._found[index] = self._compare(index, now)
            self._found = {index: found for index, found in self._found.items() if found}
        result = {place: value for found in self._found.values() for place, value in found.items()}
        result |= self._changed_lists()
        if list(map(type, self.modules)) != self._types or list(map(_forward_of, self._classes)) != self._forwards:
            result[Place(Kind.CODE)] = None
        if (hooks := self._hook_tables.read()) != self._hooks:
            result[Place(Kind.HOOKS)] = hooks
        return result

    def accept_attributes(self) -> str | None:
        """Take the attributes and configs as they are now for the start. Returns the name of a number that changed."""
        own = {place: new for place, new in self.differences().items() if place.kind in (Kind.ATTRIBUTE, Kind.CONFIG)}
        for place, value in own.items():
            saved = self._saved[place.table]
            saved.pop(place.key, None) if value is ABSENT else saved.update({place.key: value})
            self._found.pop(place.table, None)
        if own:
            self._save_lists()
        return next((str(place.key) for place, value in own.items() if type(value) in (int, float)), None)

    def hooks(self) -> list[torch_nn.Hook]:
        return self._hook_tables.read()

    def users_hooks(self) -> list[torch_nn.Hook]:
        """Those that are on the modules now. The parameters' own are left out."""
        return [hook for hook in self.hooks() if type(hook.owner) is not int and user_code.is_users(hook.function)]

    def users_forwards(self) -> dict[nn.Module, Any]:
        """The modules whose `forward` the user had replaced at the start, with what took its place."""
        replaced = ((m, self._saved[self._places[id(vars(m))].table].get("forward")) for m in self.modules)
        return {module: forward for module, forward in replaced if user_code.is_users(forward, type(module).forward)}
