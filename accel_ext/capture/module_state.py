"""What a graph bakes in about the modules that it runs. Checked before every replay, so it works in bulk."""

from collections.abc import Container, Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from .. import _compat
from .._watch import DictWatch
from ..precision.four_bit import scales_of
from ..precision.quantised import is_packed

SCALARS = (bool, int, float, str, type(None))
_TORCH_SETTINGS = ("p", "dropout", "momentum", "track_running_stats")
_LIBRARIES = ("torch.", "transformers.", "peft.", "bitsandbytes.", "diffusers.")
_forward_of = attrgetter("forward")
_requires_grad = attrgetter("requires_grad")


def _settings(module: nn.Module) -> Iterator[tuple[dict[Any, Any], Any]]:
    """The dict and key of the training flag and of each number that a script may tune, such as a temperature."""
    attributes, is_torchs = vars(module), type(module).__module__.startswith("torch.")
    yield attributes, "forward"  # usually absent, until a script sets it
    for name, value in attributes.items():
        is_own = not is_torchs and not name.startswith("_")
        if name in ("training", *_compat.PEFT_SETTINGS) or (
            isinstance(value, SCALARS) and (is_own or name in _TORCH_SETTINGS)
        ):
            yield attributes, name
        elif is_own and type(value) is dict:  # peft's scale per adapter
            yield from ((value, key) for key, item in value.items() if isinstance(item, SCALARS))


def _state_tables(module: nn.Module) -> list[dict[str, Any]]:
    return [vars(module), _compat.member_tables(module)[1]]


class ModuleState:
    """`tracked` are the parameters whose addresses something else checks. `tensors` are any others to check."""

    def __init__(self, roots: Sequence[nn.Module], tensors: Sequence[Tensor], tracked: Container[Tensor]) -> None:
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self.tables = [table for module in self.modules for table in _compat.member_tables(module) if table]
        self.settings = [setting for module in self.modules for setting in _settings(module)]
        self._owners, self._keys = [owner for owner, _ in self.settings], [key for _, key in self.settings]
        self._table_watch = DictWatch(self.tables)
        self._setting_watch = DictWatch({id(owner): owner for owner in self._owners}.values())
        self._members = list(self._current_members())
        candidates = [x for x in (*self._members, *tensors) if isinstance(x, Tensor) and x not in tracked]
        self._tensors = [x for x in candidates if not x.is_sparse]
        # A graph reads these by address. Moving a model replaces them, even if its weights come back to the same place.
        states = (getattr(x, "quant_state", None) for x in self._members if is_packed(x))
        self._scales = [scales_of(state) for state in states if state is not None]
        self._placement = self._current_placement()
        self._classes = list(set(map(type, self.modules)))
        self._forwards = list(map(_forward_of, self._classes))
        self._adapted = [module for module in self.modules if "merged_adapters" in vars(module)]
        self._merged = self._current_merges()
        self._hook_tables = self._find_hooks()
        self._hooks = self._current_hooks()
        own = (module for module in self.modules if not type(module).__module__.startswith(_LIBRARIES))
        self._kept = [(table, key) for m in own for table in _state_tables(m) for key in table if key[0] != "_"]
        self.settle()

    def kept_values(self) -> list[Any]:
        """The attributes and buffers of the user's own modules, in which a forward pass may keep state."""
        return [table.get(key) for table, key in self._kept]

    def _current_members(self) -> Iterator[Any]:
        return chain(chain.from_iterable(map(dict.values, self.tables)), (None,))

    def _current_placement(self) -> tuple[list[int], list[bool]]:
        return list(map(Tensor.data_ptr, self._tensors)), list(map(_requires_grad, self._tensors))

    def _current_merges(self) -> list[str]:
        """peft adds a merged adapter to the weight in place, and its layer then leaves the adapter out."""
        return [str(module.merged_adapters) for module in self._adapted]

    def _find_hooks(self) -> list[dict[int, Any]]:
        self._registered = _compat.hooks_ever_registered()
        tables = (table for module in self.modules for table in _compat.hook_tables(module))
        return [*_compat.hook_tables_of_every_module(), *tables]

    def _current_hooks(self) -> list[int]:
        return list(chain.from_iterable(self._hook_tables))

    def _current_settings(self) -> list[Any]:
        return list(map(dict.get, self._owners, self._keys))

    def settle(self) -> None:
        self._values = self._current_settings()

    def changed_setting(self) -> str | None:
        values = self._current_settings()
        if all(map(is_, values, self._values)):
            return None
        pairs = zip(self._keys, values, self._values, strict=True)
        return next((key for key, now, then in pairs if isinstance(now, Tensor) or now != then), None)

    def changed(self) -> str | None:
        if self._table_watch.written() and not all(map(is_, self._current_members(), self._members)):
            return "a module's parameters, buffers or children"
        if self._current_placement() != self._placement:
            return "where a tensor is stored"
        if list(map(_forward_of, self._classes)) != self._forwards:
            return "the forward method of a module's class"
        if self._adapted and self._current_merges() != self._merged:
            return "which adapters are merged"
        setting = self.changed_setting() if self._setting_watch.written() else None
        return None if setting is None else f"a module's {setting!r} attribute"

    def changed_hooks(self) -> str | None:
        if self._registered != _compat.hooks_ever_registered():
            self._hook_tables = self._find_hooks()
        return "the hooks" if self._current_hooks() != self._hooks else None
