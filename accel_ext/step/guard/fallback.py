"""Running a micro-batch so that a fault in a fast path costs speed, and neither the run nor its result."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from accel_ext.capture.audit.snapshot import Snapshot
from accel_ext.capture.audit.undo import Undo, norm_statistics, set_random_state, undone
from accel_ext.capture.inputs import shallow_copy
from accel_ext.capture.runner import Runner
from accel_ext.precision.layout import is_out_of_memory
from accel_ext.types import Batch

from .guard import Guard
from .history import Call, History
from .trial import Parts, TrialBatch

Output = tuple[Tensor, dict[str, Tensor]]


class Run(Protocol):
    """Adds one micro-batch to the window. `closes` says that an update follows at once."""

    def __call__(self, given: Batch, last: bool, closes: bool) -> Output: ...


class Fallback:
    """`source()` is where a check of the last micro-batch starts from, and `open()` gets the window ready for one.

    `save_memory()` takes the next saver, and returns whether there was one.
    """

    def __init__(
        self,
        parts: Parts,
        guard: Guard,
        graphs: Runner,
        run: Run,
        source: Callable[[], TrialBatch],
        open: Callable[[], None],
        save_memory: Callable[[], bool],
    ) -> None:
        self._parts, self._window, self._guard, self._graphs = parts, parts.window, guard, graphs
        self._run, self._source, self._open, self._save_memory = run, source, open, save_memory
        self.history = History(parts.window, parts.watcher.python_state)

    @property
    def window_is_spoilt(self) -> bool:
        """After an error: whether part of the micro-batch's gradients may be in the window."""
        return self._graphs.replaying or not self._parts.micro_batch.window_is_whole

    def run(self, batch: Batch, last: bool, closes: bool) -> Output:
        call = self.history.begin(batch)
        output = self._run_or_redo(batch, call, last, closes)
        if not closes:
            self._window.keep_open()
            self.history.keep(call)
        return output

    def _run_or_redo(self, batch: Batch, call: Call, last: bool, closes: bool) -> Output:
        count = self._window.calls
        try:
            output = self._run(batch, last, closes)
        except Exception as error:
            is_spoilt, earlier = self.window_is_spoilt, self.history.earlier(count)
            can_redo = (earlier is not None or not is_spoilt) and self.history.can_repeat(call)
            if not (self._removes_cause_of(error) and can_redo):
                raise
        else:
            if not (self._guard.met_something_new() and self._guard.check(self._source())):
                return output
            is_spoilt, earlier = True, self.history.earlier(count)
            if earlier is None or not self.history.can_repeat(call):
                raise RuntimeError("An optimisation gave a wrong result, and the window cannot be done again.")
        while True:
            try:
                return self._redo(earlier if is_spoilt else None, call, last)
            except Exception as error:
                is_spoilt = is_spoilt or self.window_is_spoilt
                can_redo = earlier is not None or not is_spoilt
                if not (can_redo and is_out_of_memory(error) and self._removes_cause_of(error)):
                    raise

    def _removes_cause_of(self, error: Exception) -> bool:
        """Drop the optimisation that raised, or make room if memory ran out. Returns whether that was done."""
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            return (self._window.reducer.processes == 1 and self._graphs.make_room()) or self._save_memory()
        if not self._guard.may_be_to_blame(error, self._guard.selection.used):
            return False
        try:
            self._open()
            return self._guard.drop_cause_in_training(error, self._source(), self._graphs.replaying)
        except Warning:
            raise
        except Exception:
            return False  # the first error is the one to show

    def _redo(self, earlier: Sequence[Call] | None, call: Call, last: bool) -> Output:
        """Run `call` again from its random state. With `earlier`, the window is emptied and they are run first."""
        window, state = self._window, self._parts.watcher.python_state
        sent = (buffer.untyped_storage() for buffer in window.reducer.finish_started())
        # Those buckets were finished, and hold every process's share.
        with Snapshot(sent, window.device) as summed, contextlib.ExitStack() as stack:
            stack.callback(summed.restore_storages)
            if earlier is not None:
                window.restart()
            for old in earlier or ():
                with undone(Undo(norm_statistics(state)), state, window.device):
                    set_random_state(old.random, window.device)
                    self._run(shallow_copy(old.batch), last=False, closes=False)
                window.keep_open()
            set_random_state(call.random, window.device)
            return self._run(shallow_copy(call.batch), last, closes=False)
