"""Putting back all that some code changed: tensors, random states, and the Python state that a loss can reach."""

import contextlib
import random
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_ext._private import torch_nn, torch_ops
from accel_ext.capture.watch.python_state import PythonState

from .hazards import has_subclass, tensors_in


class Undo(torch_ops.TorchDispatchMode):
    """Keeps the values of `buffers`, and while it is entered of each older tensor that an operator writes to.

    `exempt` are the ids of storages that something else restores.
    """

    supports_higher_order_operators = True

    def __init__(self, buffers: Iterable[Tensor], exempt: Container[int] = ()) -> None:
        super().__init__()
        self._saved = [(buffer, buffer.clone()) for buffer in buffers]
        self._exempt = exempt
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._made_here = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch_ops.is_operator(func):
            return func(*args, **kwargs)
        if has_subclass(types):
            return NotImplemented
        with torch_ops.no_function_modes():
            for x in torch_ops.written_arguments(func, args, kwargs):
                is_old = x.layout == torch.strided and x.untyped_storage() not in self._made_here
                if is_old and torch_ops.storage_id(x) not in self._exempt:
                    self._saved.append((x.data, x.clone()))
            if (generator := kwargs.get("generator")) is not None:
                self._generators.append((generator, generator.get_state()))
            given = {torch_ops.storage_id(x) for x in tensors_in(args, kwargs) if x.layout == torch.strided}
            result = func(*args, **kwargs)
            for x in tensors_in(result):
                if x.layout == torch.strided and torch_ops.storage_id(x) not in given:
                    self._made_here.add(x.untyped_storage())
        return result

    @torch.no_grad()
    def roll_back(self) -> None:
        """Restore the saved values. It can be called again, after code that wrote to the same tensors unseen."""
        for tensor, value in reversed(self._saved):
            if tensor.untyped_storage().nbytes():  # FSDP2 frees a gathered weight, and leaves its shape.
                tensor.data.copy_(value)
        for generator, state in reversed(self._generators):
            generator.set_state(state)


def norm_statistics(state: PythonState) -> list[Tensor]:
    """Return the buffers of batch norms, which write to them without declaring it."""
    return [
        buffer for module in state.modules if isinstance(module, torch_nn.NORM_BASES) for buffer in module.buffers()
    ]


def random_state(device: torch.device) -> list[Tensor]:
    """The states of torch's default generators, for the host and for the device."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def set_random_state(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def undone(undo: Undo, state: PythonState, device: torch.device) -> Iterator[None]:
    """The caller enters `undo` itself, around the code whose operators it should see."""
    states = random.getstate(), np.random.get_state(), random_state(device)
    try:
        with state.preserved():
            yield
    finally:
        undo.roll_back()
        random.setstate(states[0])
        np.random.set_state(states[1])
        set_random_state(states[2], device)
