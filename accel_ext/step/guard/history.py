"""The micro-batches of the open window, kept so that the window can be done again on another path."""

from typing import NamedTuple

from torch import Tensor

from accel_ext._private import torch_ops
from accel_ext.capture.audit.undo import random_state
from accel_ext.capture.inputs import map_tensors
from accel_ext.capture.watch.python_state import PythonState
from accel_ext.step.window import Window
from accel_ext.types import Batch

_MOST_BYTES = 64 << 20  # of earlier batches, which a plain loop would have freed


class Call(NamedTuple):
    """One micro-batch as it was given, and the state that it began with."""

    batch: Batch
    random: list[Tensor]
    tensors: list[Tensor]
    versions: list[int]
    state: list[object]


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else torch_ops.version_of(tensor) for tensor in tensors]


class History:
    """It forgets the earlier calls if running them again would not give the gradients that the window has."""

    def __init__(self, window: Window, state: PythonState) -> None:
        self._window, self._state = window, state
        self._earlier: list[Call] = []
        self._bytes = 0
        self._gradient_versions: list[int] = []

    def begin(self, batch: Batch) -> Call:
        """Note a micro-batch that is about to run. The copy is shallow: a loss may take keys out of its batch."""
        if not self._window.calls or self._gradient_versions != self._window.gradient_versions():
            self.forget()
        tensors: list[Tensor] = []
        copy = map_tensors(lambda tensor: tensors.append(tensor) or tensor, batch)  # type: ignore[func-returns-value]
        return Call(copy, random_state(self._window.device), tensors, _versions(tensors), self._state.fingerprint())

    def can_repeat(self, call: Call) -> bool:
        """Whether its batch, and all that the loss reads, are as they were."""
        return _versions(call.tensors) == call.versions and self._state.fingerprint() == call.state

    def keep(self, call: Call) -> None:
        """Keep a micro-batch that has left the window open."""
        self._earlier.append(call)
        self._bytes += sum(tensor.numel() * tensor.element_size() for tensor in call.tensors)
        self._gradient_versions = self._window.gradient_versions()
        if self._bytes > _MOST_BYTES:
            self.forget()

    def forget(self) -> None:
        self._earlier, self._bytes = [], 0

    def earlier(self, count: int) -> list[Call] | None:
        """The window's first `count` calls, if they are all here and unchanged."""
        is_whole = len(self._earlier) == count and all(map(self.can_repeat, self._earlier))
        return list(self._earlier) if is_whole and not self._window.began_with_gradients else None
