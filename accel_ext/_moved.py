"""Import paths of earlier releases, which lead to the modules that took their place."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "accel_ext.causal_lm.data": "accel_ext.data",
    "accel_ext.causal_lm.run": "accel_ext.finetune",
    "accel_ext.optim.engine": "accel_ext.optim.store",
    "accel_ext.step.update": "accel_ext.optim.updater",
}


class _Aliases(MetaPathFinder, Loader):
    """An old name gives the very same module as the new one, so classes compare equal and patches take effect."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        old = next((old for old in _MOVED if f"{name}.".startswith(f"{old}.")), None)
        return None if old is None else ModuleSpec(name, self, loader_state=_MOVED[old] + name.removeprefix(old))

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


sys.meta_path.insert(0, _Aliases())
