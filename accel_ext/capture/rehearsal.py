"""Running a forward pass for inspection, and undoing all that it changed."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _compat
from .audit import Audit, has_subclass
from .python_state import PythonState


class _Undo(_compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, audit: Audit, buffers: Iterable[Tensor]) -> None:
        super().__init__()
        self._audit = audit
        self._saved = [(buffer, buffer.clone()) for buffer in buffers]
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _compat.is_operator(func) and not has_subclass(types):
            with _compat.no_function_modes():
                written = [x for x in _compat.written_arguments(func, args, kwargs) if x.layout == torch.strided]
                self._saved += [(x.data, x.clone()) for x in written if not self._audit.made_here(x)]
            if (generator := kwargs.get("generator")) is not None:
                self._generators.append((generator, generator.get_state()))
        return func(*args, **kwargs)

    @torch.no_grad()
    def roll_back(self) -> None:
        for tensor, value in reversed(self._saved):
            tensor.data.copy_(value)
        for generator, state in reversed(self._generators):
            generator.set_state(state)


def norm_statistics(state: PythonState) -> list[Tensor]:
    """Batch norm writes to these without declaring it."""
    return [buffer for module in state.modules if isinstance(module, _compat.NORM_BASES) for buffer in module.buffers()]


@contextlib.contextmanager
def rehearsal(audit: Audit, state: PythonState, where: str) -> Iterator[None]:
    device = audit.device
    undo = _Undo(audit, norm_statistics(state))
    python_random, numpy_random = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            state.preserved(),
            undo,
            audit.watching(where),
        ):
            yield
    finally:
        undo.roll_back()
        random.setstate(python_random)
        np.random.set_state(numpy_random)
