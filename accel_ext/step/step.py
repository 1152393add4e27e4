"""The object that `make_step` returns."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _compat
from ..capture import location
from ..capture.audit import Audit
from ..capture.graphs import Graphs, StepState
from ..capture.inputs import map_tensors
from ..capture.python_state import PythonState
from ..capture.rehearsal import norm_statistics, rehearsal
from ..checkpoint.loaders import active_loader_has_ended
from ..optim.divergence import NonFiniteTracer, SkipCounter
from ..optim.loop import WRONG_MODEL, StockLoop, enabled_scaler, warn_of_replaced_weights
from ..precision import compact
from ..precision.layout import add_memory_advice
from ..precision.manager import PrecisionManager, parameters_of
from . import arguments, explain
from .compiler import Compiler
from .context import is_self_contained
from .half_copies import HalfCopies
from .microbatch import MicroBatch
from .modes import resolve_modes
from .types import StepOutput, StepStats
from .update import Outcome, Update
from .window import Window

T = TypeVar("T")


class Step:
    """Call it with each micro-batch. Made by `Accelerator.make_step`."""

    def __init__(
        self,
        accelerator: Any,
        precision: PrecisionManager,
        loop: StockLoop,
        loss_fn: Callable[[Any, Any], Any],
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        max_grad_norm: float | None,
        compile: bool | None,
        capture: bool | None,
    ) -> None:
        arguments.refuse_unsupported(accelerator)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping, not {max_grad_norm}.")
        self._accelerator = accelerator
        self._precision, self._loop = precision, loop
        self._model, self._ddp = arguments.unwrap(model)
        self._optimizers = arguments.prepared_optimizers(accelerator, optimizer)
        self.schedulers = arguments.checked_schedulers(scheduler, self._optimizers)
        self._where = location.of_function(loss_fn)
        self._device, self._sharded = accelerator.device, accelerator.is_fsdp2
        self.stats = StepStats()

        plugin = accelerator.state.dynamo_plugin
        own_loss = not is_self_contained(loss_fn)
        self._modes = compiles, captures = resolve_modes(
            compile, capture, plugin, self._device, own_loss, self._sharded
        )
        self._compiler = Compiler(plugin, compiles.required, self.stats, self._where) if compiles.on else None
        self._graphs = None
        if captures.on:
            rehearse = self._rehearse if compiles.on else None
            tapes = self._device.type == "cpu" and (
                self._compiler is None or (not own_loss and self._compiler.show_graphs_to_tape())
            )
            self._graphs = Graphs(
                self._device, captures.required, self.stats, self._where, rehearse, tapes, self._state
            )

        self._engines = [optimizer.engine for optimizer in self._optimizers]
        self._window = Window(self._engines, self._device, accelerator.num_processes, enabled_scaler(accelerator))
        self._casts = getattr(accelerator.autocast_handler, "enabled", True)
        self._copies = HalfCopies(self._window, precision.autocast_dtype if self._casts else None)
        self._micro_batch = MicroBatch(
            loss_fn, self._model, self._window, self._compiler, captures.on, self._autocast, self._copies, loop.dropped
        )
        self._update = Update(self._window, max_grad_norm, self._sharded)
        self._python_state = PythonState(loss_fn, [self._model], lambda: precision.names)
        self._skips = SkipCounter()
        self._surveyed: tuple[Any, ...] = ()
        self._placement: Any = None
        self._last_batch: Any = None
        self._window_batches: list[tuple[Any, Tensor]] = []
        self._verified = False

    def __call__(self, batch: Any, *, last: bool = False) -> StepOutput:
        """Train on one micro-batch. `last=True` closes the window early, as the end of a prepared loader does."""
        if self._accelerator.device_placement and self._device.type != "cpu":
            batch = map_tensors(lambda tensor: tensor.to(self._device, non_blocking=tensor.is_cpu), batch)
        try:
            return self._step(batch, last)
        except (RuntimeError, MemoryError) as error:
            add_memory_advice(error, [p for p in parameters_of(self._optimizers) if p.requires_grad])
            raise

    def _autocast(self) -> Any:
        """Given any options, `accelerator.autocast` empties and refills `os.environ`, which takes a millisecond."""
        if not self._accelerator.native_amp:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._precision.autocast_dtype, self._casts, cache_enabled=False)

    def _step(self, batch: Any, last: bool) -> StepOutput:
        state, window = self._accelerator.gradient_state, self._window
        self._follow_changes()
        window.open(state.num_steps, (optimizer.engine for optimizer in self._loop.optimizers))
        closes = (
            last
            or window.calls + 1 >= state.num_steps
            or (state.sync_with_dataloader and active_loader_has_ended(state))
        )
        state.sync_gradients = closes
        self._last_batch = batch
        loss, metrics = self._accumulate(batch, closes)
        if self._skips.in_a_row or window.scaler is not None:
            self._window_batches.append((batch, loss))  # for the diagnosis
        if not closes:
            window.keep_open()
            return StepOutput(loss, metrics, updated=False)
        outcome = self._close_window()
        return StepOutput(loss, metrics, True, outcome.grad_norm, outcome.skipped)

    def _follow_changes(self) -> None:
        """Between steps the user may have frozen, moved, loaded or replaced anything."""
        precision = self._precision
        precision.check()
        change = self._python_state.changed(hooks=self._graphs is not None)
        moved = precision.placement is not self._placement and precision.placement != self._placement
        for engine in self._engines:
            engine.refresh(moved or change is not None)
        all_optimizers = _compat.prepared(self._accelerator, "optimizers")
        outline = len(all_optimizers), *(engine.builds for engine in self._engines)
        if outline != self._surveyed:
            precision.accept_moves()
            self._python_state.survey()
        if moved or change or outline != self._surveyed:
            change = change or "which weights are trainable, or where they are stored"
            state, ours = self._python_state, set(parameters_of(self._optimizers))
            reachable = [
                *precision.names,
                *parameters_of(all_optimizers),
                *(p for m in state.roots for p in m.parameters()),
            ]
            others = [p for p in dict.fromkeys(reachable) if p.requires_grad and p not in ours and not self._sharded]
            self._micro_batch.survey(state.roots, state.modules, others)
        self._placement, self._surveyed = precision.placement, outline
        if self._ddp is not None:
            _compat.release_ddp_reducer(self._ddp, self._accelerator.ddp_handler)
        if self._graphs is not None:
            self._graphs.note_change(change)

    def _accumulate(self, batch: Any, closes: bool) -> tuple[Tensor, dict[str, Tensor]]:
        window, micro_batch = self._window, self._micro_batch
        micro_batch.window_is_whole, captures = True, self.stats.captures
        self._copies.before_micro_batch()
        try:
            if self._graphs is not None:
                loss, metrics, touched = self._graphs.run(micro_batch, batch, window.size)
            else:
                with self._reduction(closes):
                    loss, metrics, touched = micro_batch(batch)
                self.stats.uncaptured += 1
        except BaseException as error:
            interrupted_replay = self._graphs is not None and self._graphs.replaying
            if interrupted_replay or not micro_batch.window_is_whole:
                error.add_note("The weights are intact. The gradients accumulated in this window were discarded.")
                window.discard()
                self._window_batches.clear()
            raise
        finally:
            ran_python, micro_batch.ran = micro_batch.ran, False
            counter = self._python_state.settle() if ran_python else None
        if counter is not None and self._graphs is not None and self.stats.captures > captures:
            self._graphs.note_counter(counter)
        window.add(touched)
        if not self._verified:
            self._verify()
        return loss.clone(), map_tensors(Tensor.clone, metrics)

    def _reduction(self, closes: bool) -> Any:
        each_batch = self._accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        if self._sharded and not (closes or each_batch):
            return self._accelerator.no_sync(self._model)
        return contextlib.nullcontext()

    def _verify(self) -> None:
        names: dict[Any, str] = {p: name for name, p in self._model.named_parameters()}
        names.update(self._precision.names)
        for engine, touched in zip(self._engines, self._window.touched, strict=True):
            strays = [p for p in engine.parameters if p not in names]
            if strays and len(strays) == len(engine.parameters) and not touched:
                self._window.discard()
                raise ValueError(WRONG_MODEL)
            reached = {p for index, p in enumerate(engine.parameters) if touched >> index & 1}
            warn_of_replaced_weights(
                strays, names, _compat.prepared(self._accelerator, "optimizers"), reached.__contains__
            )
        self._verified = True

    def _run_update(self, function: Callable[[], Any], settings: Hashable) -> Any:
        def call() -> Any:
            with self._compiler.active() if self._compiler else contextlib.nullcontext():
                return function()

        return call() if self._graphs is None else self._graphs.run_update(call, settings)

    def _close_window(self) -> Outcome:
        batches, self._window_batches = self._window_batches, []
        try:
            outcome = self._update(self._compiler, self._run_update, self._copies.went_stale())
        except BaseException:
            self._window.discard()
            raise
        self._window.close()
        self._precision.updates_made = True
        if compact.restored_remainders:
            compact.restored_remainders.clear()
        for optimizer in self._optimizers:
            optimizer.set_skipped(not outcome.applied)
            _compat.mark_optimizer_stepped(optimizer)
        if outcome.applied:
            for scheduler in self.schedulers:
                scheduler.step()
        if self._ddp is not None:
            _compat.broadcast_ddp_buffers(self._ddp)
        if self._compiler is not None:
            self._compiler.check()
        if outcome.alarmed:
            self._copies.distrust()
        self._skips.record(outcome.overflowed, outcome.scale, self._window.scaler, lambda: self._diagnose(batches))
        return outcome

    def _state(self) -> StepState:
        gradients = [buffer for engine in self._engines for buffer in engine.gradients.buffers]
        return StepState(gradients, norm_statistics(self._python_state))

    def run_aside(self, function: Callable[[], T]) -> T:
        """Call `function`, such as an evaluation, in the GPU memory that the step's graphs keep between steps.

        Without this, its tensors take room beside that memory. It should return numbers and keep no GPU tensor, or the
        graphs have to be recorded again. If it runs out of memory, the graphs are freed and it is called once more,
        so it must not communicate with other processes.
        """
        return function() if self._graphs is None else self._graphs.run_aside(function)

    def _rehearse(self, batch: Any, audit: Audit) -> None:
        with rehearsal(audit, self._python_state, self._where):
            self._micro_batch.forward_only(batch)

    def _diagnose(self, batches: list[tuple[Any, Tensor]]) -> str:
        batch = next((batch for batch, loss in batches if not loss.isfinite()), self._last_batch)
        tracer = NonFiniteTracer(self._python_state.roots)
        try:
            self.run_aside(lambda: self._rehearse(batch, Audit(self._device, strict=False)))
        finally:
            finding = tracer.finish(self._precision.autocast_dtype)
        return finding

    def describe_modes(self) -> str:
        """Say in one line whether the step will be compiled and captured, and why."""
        return explain.mode_line(*self._modes)

    def explain(self) -> str:
        """Say in words what runs how and why, and name each host read, graph break and recompile.

        To find host reads it runs the last batch's forward pass once more, and undoes what that changed.
        """
        stats = self.stats
        audit = Audit(self._device, strict=False)
        if self._last_batch is not None and not self._sharded:  # under FSDP2 a forward pass needs every process
            with contextlib.suppress(Exception):  # the batch on which the loss raised has already been reported
                self.run_aside(lambda: self._rehearse(self._last_batch, audit))
        lines = [
            *explain.compile_lines(self._modes[0], self._compiler, stats.compiles),
            *explain.capture_lines(self._modes[1], self._graphs),
            *explain.update_lines(self._engines, self._window.processes, self._sharded),
            *explain.hazard_lines(audit.hazards),
            f"Calls: {stats.replays} replayed, {stats.uncaptured} uncaptured.",
        ]
        return "\n".join(lines)

    @property
    def in_window(self) -> bool:
        return self._window.calls > 0

    def discard_window(self) -> None:
        self._window.discard()
        self._window_batches.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"window": self._window.state_dict(), "skips": self._skips.in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window.load_state_dict(state["window"])
        self._skips.in_a_row = state["skips"]
