"""Turn SIGTERM and Ctrl-C into a request to stop at the next update."""

import signal
import threading
from types import FrameType
from typing import Any, Self

import torch
import torch.distributed as dist


class StopRequest:
    """While this is entered, the first signal is only noted. A second Ctrl-C interrupts at once."""

    def __init__(self, processes: int) -> None:
        self._signal = 0
        self._handlers: dict[int, Any] = {}
        # The processes agree over the host's network, so that asking never waits for a GPU.
        self._group = dist.new_group(backend="gloo") if processes > 1 else None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def received(self) -> int:
        """The signal that any process has had, or 0. Every process calls this at the same update."""
        if self._group is None:
            return self._signal
        dist.all_reduce(number := torch.tensor(self._signal), dist.ReduceOp.MAX, group=self._group)
        return int(number)
