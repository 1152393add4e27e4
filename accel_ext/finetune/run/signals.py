"""Turn SIGTERM and Ctrl-C into a stop that comes soon enough to save. A launcher may wait only a few seconds."""

import _thread
import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Self

import torch
import torch.distributed as dist

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(BaseException):
    """Raised into the work that is under way, once a signal has come and that work can be given up."""


class StopRequest:
    """While this is entered, a signal is noted, and a second Ctrl-C interrupts.

    A single process also raises `Stopped` as soon as `may_give_up()`. Several cannot, since the others would be left
    waiting in a collective, so they ask `agreed` at the same points.
    """

    def __init__(
        self, processes: int, may_give_up: Callable[[], bool], weights: Callable[[], Iterable[torch.Tensor]]
    ) -> None:
        self._may_give_up, self._weights = may_give_up, weights
        self._signal, self._had_ctrl_c, self._has_raised = 0, False, False
        # The processes agree over the host's network, so that asking never waits for a GPU.
        self._group = dist.new_group(backend="gloo") if processes > 1 else None

    def __enter__(self) -> Self:
        self._open = contextlib.ExitStack()
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                handler = signal.signal(number, torch.compiler.disable(self._note))
                self._open.callback(signal.signal, number, handler)
            if self._group is None:
                self._open.enter_context(self._insisting())
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._had_ctrl_c and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal, self._had_ctrl_c = self._signal or number, self._had_ctrl_c or number == signal.SIGINT
        if self._group is None and not self._has_raised and self._may_give_up():
            self._has_raised = True  # A second one would cut short the cleaning up after the first.
            raise Stopped

    @contextlib.contextmanager
    def _insisting(self) -> Iterator[None]:
        """Keep trying to stop after a signal.

        Python runs a handler only between its own instructions, and a backward pass may have none for a minute.

        So after a signal, a thread puts an empty hook on each weight, and has the handler try again until it may stop.
        """
        (woken, waker), over = socket.socketpair(), threading.Event()

        def insist() -> None:
            while (number := woken.recv(1)[0]) not in _SIGNALS:
                if not number:
                    return
            hooks = [weight.register_hook(lambda _: None) for weight in self._weights() if weight.requires_grad]
            while not over.wait(0.05):
                _thread.interrupt_main(signal.SIGTERM)
            for hook in hooks:
                hook.remove()

        waker.setblocking(False)
        earlier = signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        (thread := threading.Thread(target=insist, daemon=True)).start()
        with woken, waker:
            try:
                yield
            finally:
                signal.set_wakeup_fd(earlier)
                over.set()
                with contextlib.suppress(BlockingIOError):  # It is full only once the thread has stopped reading.
                    waker.send(bytes(1))
                thread.join()

    def agreed(self, wish: bool = False) -> tuple[int, bool]:
        """The signal that any process has had, or 0, and whether any has this `wish`. Every process calls this."""
        if self._group is None:
            return self._signal, wish
        dist.all_reduce(numbers := torch.tensor([self._signal, wish]), dist.ReduceOp.MAX, group=self._group)
        self._signal = self._signal or int(numbers[0])
        return int(numbers[0]), bool(numbers[1])
