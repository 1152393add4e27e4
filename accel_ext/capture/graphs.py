"""When to warm up, record and replay: one graph per input signature, whichever the backend."""

import contextlib
import gc
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_ext._swap import swapped
from accel_ext._transfer import upload
from accel_ext.errors import CaptureError
from accel_ext.types import StepStats

from . import inputs
from .audit import location
from .audit.hazards import PASS_IT_IN, Audit, CompiledAudit, Hazard
from .audit.snapshot import Snapshot, Writes
from .backends.base import Backend, Function, RecordingFailed
from .backends.cuda import CudaGraphs
from .backends.tape import Tape
from .replay_check import Reading
from .runner import Runner
from .watch.change import Change

MAX_SIGNATURES = 16
_MAX_RAGGED_SIGNATURES = 256  # they come in bucket sizes, so there are few in any case
_WARM_UP_STEPS = 2  # that agree with each other
_MAX_DISAGREEMENTS = 2  # one is allowed, for a cache that fills on the first call
_CHECKS = 2  # of a graph: on the batch that it was recorded with, and on another, which shows a value that is baked in
_SMALL_GRADIENTS = 64 << 20  # bytes that a check in the middle of a window may copy to the host
_MAX_CHANGES_IN_A_ROW = 4
_MAX_CHANGES_WITHOUT_REPLAY = 12
_MAX_SHORTAGES = 8  # times that the graphs are freed for want of memory
_MOST_GROWTH = 1.25  # of the graphs' memory, through work that borrows it
_SEE_THE_DOCS = "see docs/troubleshooting.md"


class StepState(NamedTuple):
    """What a micro-batch writes to, whether or not an operator says so."""

    gradients: list[Tensor]
    statistics: list[Tensor]
    sketch: Callable[[], Tensor]  # of the gradients
    can_be_undone: bool
    gradients_are_old: bool  # the micro-batch overwrites them
    in_mid_window: bool  # and the window's first micro-batch ran with the same settings


@dataclass
class _Entry:
    static_batch: Any
    static_tensors: list[Tensor]
    settings: Hashable
    kind: Hashable  # of a ragged batch; otherwise None
    replay: Function | None = None
    checks: int = 0  # replays that have been seen to equal an uncaptured run
    audit: Audit | None = None
    agreeing_steps: int = 0
    disagreements: int = 0


class Graphs(Runner):
    """`rehearse(batch, audit)` audits a forward pass and undoes it. A compiled step needs that, because the audit
    runs uncompiled, and a warm-up step must round as every other step does.

    The function that is run returns a tuple that begins with the loss, and adds its gradients to `state().gradients`.
    """

    def __init__(
        self,
        device: torch.device,
        required: bool,
        counts: StepStats,
        where: str,
        rehearse: Callable[[Any, Audit], None] | None,
        state: Callable[[], StepState],
    ) -> None:
        super().__init__(counts)
        self._device = device
        self._required = required
        self._where = where
        self._rehearse = rehearse
        self._state = state
        self._writes = Writes()
        self._lends_memory = True
        self._shortages = 0
        self._is_for_good = False  # the micro-batch that is running will not be undone and run again
        self._entries: dict[Hashable, _Entry] = {}
        self._waiting: dict[int, _Entry] = {}  # for a window to open, to be recorded or checked on their last batch
        self._checks_next_replay = False
        self._update: tuple[Hashable, Function | None] | None = None
        self._changes_in_a_row = 0
        self._replays_at_changes: deque[int] = deque(maxlen=_MAX_CHANGES_WITHOUT_REPLAY)
        self.failure: Hazard | None = None
        self.calls_past_cap = 0
        self.cautions: list[str] = []
        self.restarts: dict[str, int] = {}
        self.backend = self._new_backend()

    def _new_backend(self) -> Backend:
        return CudaGraphs(self._device) if self._device.type == "cuda" else Tape()

    @property
    def captured_signatures(self) -> int:
        return sum(entry.replay is not None for entry in self._entries.values())

    def note_change(self, change: Change | None) -> None:
        """Drop the graphs after a change, since each has the old state baked in."""
        self._changes_in_a_row = self._changes_in_a_row + 1 if change else 0
        if change is None or self.failure is not None:
            return
        if self._entries:
            self._note_restart(str(change))
        self._drop_graphs()
        self._replays_at_changes.append(self._counts.replays)
        never_replays = self._replays_at_changes.count(self._counts.replays) == _MAX_CHANGES_WITHOUT_REPLAY
        if not change.is_variable:
            if never_replays:
                self._warn_once(f"the step is never replayed, because {change} keeps changing. Update tensors in place")
        elif self._changes_in_a_row >= _MAX_CHANGES_IN_A_ROW or never_replays:
            self._fail(Hazard(self._where, f"the loss reads {change}, Python state that keeps changing", PASS_IT_IN))

    def note_counter(self, name: str) -> None:
        what = f"the loss changes `{name}`, which stops once the step is replayed"
        if self._required:
            self._warn_once(f"{what}. If it matters, {PASS_IT_IN}")
        else:
            self._fail(Hazard(self._where, what, PASS_IT_IN))

    @property
    def records(self) -> bool:
        return self.failure is None and (self._required or not self.would_skip_users_code)

    def _warn_once(self, message: str) -> None:
        if message not in self.cautions:
            self.cautions.append(message)
            warnings.warn(f"{self._where}: {message}.", stacklevel=2)

    def _drop_graphs(self) -> None:
        self._entries.clear()
        self._waiting.clear()
        self.free_graphs()

    def free_graphs(self) -> None:
        """Free the graphs. Signatures that have warmed up are recorded again when they next come."""
        for entry in self._entries.values():
            entry.replay, entry.checks = None, 0
        self._update = None
        self.backend = self._new_backend()  # a memory pool cannot be used again once its last graph is gone

    def _fail(self, hazard: Hazard) -> None:
        self._drop_graphs()
        if self._required:
            raise CaptureError(f"The step cannot be captured. {hazard} Or pass capture=False.")
        self.failure = hazard
        warnings.warn(f"The step runs without graph capture. {hazard}", stacklevel=2)

    def give_up(self, reason: str) -> None:
        if self.failure is None:
            self._drop_graphs()
            self.failure = Hazard(self._where, reason, _SEE_THE_DOCS)

    def check_again(self) -> None:
        self._checks_next_replay = True

    def _note_restart(self, change: str) -> None:
        self.restarts[change] = self.restarts.get(change, 0) + 1

    def _direct(self, function: Function) -> Any:
        """Run `function` with no graph, in the graphs' idle memory, or activations would take their room twice."""
        return self.backend.run(function, borrow=self._lends_memory)

    def _uncaptured(self, function: Function) -> Any:
        result = self._direct(function)
        self._counts.uncaptured += 1
        return result

    def _reclaim_memory(self) -> None:
        """Free the graphs if an uncaptured call left a tensor in their memory. Call this before a graph is used."""
        if not self.backend.is_safe_to_replay():
            self._lends_memory = False
            self._note_restart("the graphs' memory, where an uncaptured call left a tensor")
            self.free_graphs()

    def _with_room(self, function: Function, undo: Callable[[], None] = lambda: None) -> Any:
        """Call `function`. If it runs out of memory while graphs hold some, free them and call it again."""
        could_free = self.backend.holds_memory
        try:
            return function()
        except torch.OutOfMemoryError:
            if not could_free:
                raise
        self._free_for_want_of_memory(undo)
        return function()

    def make_room(self) -> bool:
        if could_free := self.backend.holds_memory:
            self._free_for_want_of_memory(lambda: None)
        return could_free

    def _free_for_want_of_memory(self, undo: Callable[[], None]) -> None:
        self._note_restart("the memory needed, which had run out")
        self.free_graphs()
        gc.collect()
        undo()
        self._shortages += 1
        if self._shortages >= _MAX_SHORTAGES:
            self._fail(Hazard(self._where, "its graphs leave too little memory for other work", "use a smaller batch"))

    def run_aside(self, function: Function, may_repeat: bool = True) -> Any:
        if not may_repeat:  # the graphs' pool never shrinks, so work of many shapes could fill the card from there
            if not self.backend.has_room_beside():
                self.free_graphs()
            return self.backend.run(function)
        before = self.backend.reserved_bytes()
        result = self._with_room(lambda: self._direct(function))
        if self.backend.reserved_bytes() > _MOST_GROWTH * before > 0 and not self.backend.has_room_beside():
            self._note_restart("the graphs' memory, which other work had made grow")
            self.free_graphs()
        return result

    def run(self, function: Callable[[Any], Any], batch: Any, settings: Hashable) -> Any:
        """`function(batch)`, replayed if it can be. `settings` is whatever else it bakes in."""
        if self._waiting and not self._state().in_mid_window:
            self._catch_up(function, settings)
        entry = self._entry_for(batch, settings) if self.records else None
        if entry is None:
            return self._for_good(self._uncaptured, lambda: function(batch))
        self._reclaim_memory()
        if self._checks_next_replay:
            entry.checks, self._checks_next_replay = min(entry.checks, _CHECKS - 1), False
        if entry.replay is not None and entry.checks >= _CHECKS:
            result = self._for_good(self._replay, entry.replay)
            self._counts.replays += 1
            return result
        return self._run_unchecked(entry, function)

    def _catch_up(self, function: Callable[[Any], Any], settings: Hashable) -> None:
        """While the gradients are zero, advance the graphs that had to wait, and throw their results away."""
        counts = self._counts.replays, self._counts.uncaptured
        while self._waiting:
            if (entry := self._waiting.popitem()[1]).settings == settings:
                self._reclaim_memory()
                with self._snapshot(self._state()) as before:
                    self._run_unchecked(entry, function)
                    before.restore()
        self._counts.replays, self._counts.uncaptured = counts

    def _snapshot(self, state: StepState) -> Snapshot:
        for gradient in state.gradients if state.gradients_are_old else ():
            gradient.zero_()  # zeros need no copy
        known = (tensor.untyped_storage() for tensor in (*state.gradients, *state.statistics))
        return Snapshot([*known, *self._writes.storages.values()], self._device)

    def _run_unchecked(self, entry: _Entry, function: Callable[[Any], Any]) -> Any:
        def call() -> Any:
            return function(inputs.shallow_copy(entry.static_batch))

        if entry.agreeing_steps < _WARM_UP_STEPS and not self.backend.holds_memory:
            return self._warm_up(entry, call)
        state = self._state()
        if not state.can_be_undone and entry.agreeing_steps >= _WARM_UP_STEPS:
            result = self._record(entry, call) if entry.replay is None else self._replay(entry.replay)
            entry.checks = 0 if entry.replay is None else _CHECKS
            self._counts.replays += entry.replay is not None
            self._counts.uncaptured += entry.replay is None
            return result
        if state.in_mid_window and sum(gradient.nbytes for gradient in state.gradients) > _SMALL_GRADIENTS:
            if entry.agreeing_steps < _WARM_UP_STEPS:
                return self._warm_up(entry, call)
            self._waiting[id(entry)] = entry
            return self._for_good(self._uncaptured, call)
        with self._snapshot(state) as before:
            return self._with_room(lambda: self._advance(entry, call, before), before.restore)

    def _for_good(self, run: Callable[[Function], Any], function: Function) -> Any:
        self._is_for_good = True
        try:
            return run(function)
        finally:
            self._is_for_good = False

    def pause(self, callback: Callable[[], None]) -> None:
        def if_for_good() -> None:
            if self._is_for_good:
                callback()

        self.backend.pause(if_for_good)
        if_for_good()

    def _replay(self, replay: Function) -> Any:
        self.replaying = True
        result = replay()
        self.replaying = False
        return result

    def _advance(self, entry: _Entry, call: Function, before: Snapshot) -> Any:
        """Run a micro-batch whose signature has no checked graph yet."""
        if self.failure is not None:
            return self._uncaptured(call)
        if entry.agreeing_steps < _WARM_UP_STEPS:
            return self._warm_up(entry, call)
        start = self._state().sketch()
        if entry.replay is None and self.backend.runs_while_recording:
            result = self._record(entry, call)
            if entry.replay is None:
                self._counts.uncaptured += 1
                return result
        else:
            result = self._direct(call)

        def read(result: Any) -> Reading:
            state = self._state()
            return Reading(float(result[0]), before.norm_of_change(state.gradients), state.sketch() - start)

        expected = read(result)
        del result
        draws_nothing = not before.has_drawn()
        before.restore()
        self._reclaim_memory()
        with swapped([(self.backend, "draws_nothing", draws_nothing)]):
            return self._checked_replay(entry, call, before, expected, read)

    def _checked_replay(
        self, entry: _Entry, call: Function, before: Snapshot, expected: Reading, read: Callable[[Any], Reading]
    ) -> Any:
        result = self._record(entry, call) if entry.replay is None else self._replay(entry.replay)
        if entry.replay is None:
            self._counts.uncaptured += 1
            return result
        found = read(result)
        if found.agrees_with(expected, self._device):
            entry.checks += expected.is_conclusive
            self._counts.replays += 1
            return result
        del result
        before.restore()
        self._counts.captures -= 1
        what = f"the graph's replay gave {found}, where the same batch without capture gave {expected}"
        self.wrong_replay = f"{what}; the gradients differ by {found.distance_from(expected):.1e}"
        self._fail(Hazard(self._where, self.wrong_replay, _SEE_THE_DOCS))
        return self._uncaptured(call)

    def _entry_for(self, batch: Any, settings: Hashable) -> _Entry | None:
        tensors: list[Tensor] = []
        try:
            key = settings, inputs.signature(batch, tensors)
        except inputs.Unrepeatable as error:
            self._fail(Hazard(location.here(), str(error), "leave it out of the batch"))
            return None
        entry = self._entries.get(key)
        if entry is None:
            kind = None if inputs.ragged_length(batch) is None else (settings, inputs.kind_of(batch))
            peers = [other for other in self._entries.values() if (other.kind is None) == (kind is None)]
            if len(peers) >= (MAX_SIGNATURES if kind is None else _MAX_RAGGED_SIGNATURES):
                self._warn_past_cap()
                return None
            entry = self._entries[key] = _Entry(inputs.map_tensors(torch.empty_like, batch), [], settings, kind)
            inputs.signature(entry.static_batch, entry.static_tensors)
        if entry.kind is not None and entry.agreeing_steps < _WARM_UP_STEPS:
            self._share_warm_up(entry)
        for static, tensor in zip(entry.static_tensors, tensors, strict=True):
            upload(static.data, tensor)  # a write that torch counted would void an unpadded batch's layout
        return entry

    def _share_warm_up(self, entry: _Entry) -> None:
        """Skip the warm-up if another size of this kind of batch has passed it.

        The audit compares two calls of one size. What it finds about the loss then holds for the other sizes.
        """
        if any(other.kind == entry.kind and other.agreeing_steps >= _WARM_UP_STEPS for other in self._entries.values()):
            entry.agreeing_steps, entry.audit = _WARM_UP_STEPS, None

    def _warn_past_cap(self) -> None:
        self.calls_past_cap += 1
        if self.calls_past_cap == 1:
            warnings.warn(
                f"{location.here()}: the step has seen over {MAX_SIGNATURES} batch signatures (shapes, dtypes, keys "
                "and non-tensor values), which is the cap; further ones run uncaptured. Pad batches to a few sizes, "
                "or pass prepare_batch=unpad.",
                stacklevel=2,
            )

    def _warm_up(self, entry: _Entry, call: Function) -> Any:
        audit, rehearse = Audit(self._device, strict=self._required), self._rehearse
        writes = self._writes if entry.audit else contextlib.nullcontext()  # the first call is the one that compiles

        def watched() -> Any:
            with writes:
                if rehearse is None:
                    return self._audited(audit, call)
                rehearse(entry.static_batch, audit)  # on the capture's stream, to which it ties autograd's nodes
                return call()

        result = self._uncaptured(watched)
        self._judge(entry, audit)
        return result

    def _audited(self, audit: Audit, function: Function) -> Any:
        with audit.watching(self._where):
            return function()

    def _judge(self, entry: _Entry, audit: Audit) -> bool:
        difference = audit.difference(entry.audit) if entry.audit else None
        entry.audit = audit
        entry.agreeing_steps = 1 if difference else entry.agreeing_steps + 1
        entry.disagreements += difference is not None
        if audit.hazards:
            self._fail(audit.hazards[0])
        elif difference and entry.disagreements >= _MAX_DISAGREEMENTS:
            self._fail(difference)
        return not (audit.hazards or difference)

    def _record(self, entry: _Entry, call: Function) -> Any:
        audit = None
        if self.backend.runs_while_recording:  # a GPU raises by itself at a host read
            audit = (Audit if self._rehearse is None else CompiledAudit)(self._device, strict=self._required)
            entry.audit = entry.audit if self._rehearse is None else None  # a rehearsal's trace is of other operators
        function = call if audit is None else lambda: self._audited(audit, call)
        recorded = self._try_to_record(function, may_retry=self.backend.holds_memory)
        if recorded is None:
            return self._direct(call)
        replay, result = recorded
        if audit is None or self._judge(entry, audit):
            entry.replay, entry.audit = replay, None
            self._counts.captures += 1
        return result

    def _try_to_record(self, function: Function, may_retry: bool) -> tuple[Function, Any] | None:
        try:
            return self.backend.record(function)
        except RecordingFailed as error:
            cause, lacks_memory = str(error).partition("\n")[0], isinstance(error.__cause__, torch.OutOfMemoryError)
        # Outside the handler, so that the traceback no longer holds the failed capture's memory.
        if lacks_memory and may_retry:
            raise torch.OutOfMemoryError(cause)
        self._fail(Hazard(self._where, f"recording the graph failed ({cause})", _SEE_THE_DOCS))
        return None

    def run_update(self, function: Function, settings: Hashable) -> Any:
        """Run or replay the update.

        The update takes no batch and is our own code, so it needs one warm-up and no audit.

        It cannot be undone, and so cannot be checked. It is recorded once a micro-batch's graph has passed its check.
        """
        if self.failure is not None:
            return function()
        self._reclaim_memory()
        if self._update is None or self._update[0] != settings:
            self._update = settings, None
            return self.backend.run(function)
        if (replay := self._update[1]) is not None:
            return replay()
        if not any(entry.checks for entry in self._entries.values()):
            return self.backend.run(function)
        recorded = self._try_to_record(function, may_retry=False)
        if recorded is None:
            return function()
        self._update = settings, recorded[0]
        self._counts.captures += 1
        return recorded[1]

    def describe(self, why: str) -> Iterator[str]:
        if self.failure:
            yield f"Capture: off, because the step cannot be captured. {self.failure}"
            return
        if not self.records:
            yield "Capture: off while the model has hooks or a replaced forward of yours. capture=True opts in."
            return
        yield f"Capture: on ({why}), using {self.backend.description}."
        yield f"  Batch signatures captured: {self.captured_signatures}. The cap is {MAX_SIGNATURES} without unpad."
        if self.calls_past_cap:
            yield f"  {self.calls_past_cap} calls with shapes past the cap ran uncaptured. Fix: pad to a few sizes."
        yield from (f"  Caution: {caution}." for caution in self.cautions)
        yield from (f"  Warmed up again {n} time(s), after a change to {what}." for what, n in self.restarts.items())
