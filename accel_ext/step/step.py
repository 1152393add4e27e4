"""The object that `make_step` returns."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from .. import _compat
from ..capture import location
from ..capture.graphs import Graphs
from ..capture.inputs import map_tensors
from ..capture.runner import Runner
from ..optim.divergence import SkipCounter
from ..optim.loop import StockLoop
from ..optim.reducer import reducer_for
from ..optim.updater import Updater
from ..precision.layout import add_memory_advice
from ..precision.manager import parameters_of
from . import arguments, explain
from .aftermath import Aftermath
from .compiler import Compiler
from .context import promises_of
from .edits import EditWatcher
from .inspector import Inspector
from .microbatch import MicroBatch
from .modes import resolve_modes
from .side_by_side import move_frozen_weights
from .types import Batch, LossFunction, StepOutput, StepStats, WeightedLoss
from .window import Result, Window, active_loader_has_ended

T = TypeVar("T")


class Step:
    """A training step, made by `Accelerator.make_step`. Call it with each micro-batch.

    ```python
    step = accelerator.make_step(loss_fn, model, optimizer)
    for batch in loader:
        output = step(batch)
    ```

    A call has two phases: `accumulate`, and `update` if the micro-batch was the last of its accumulation window. A
    loop that decides itself where windows end can call the two separately. `stats` counts graphs and calls.
    """

    _window_class = Window
    _updates_after_the_last = False  # whether `update` always follows `accumulate(last=True)` at once

    def __init__(
        self,
        accelerator: Accelerator,
        loop: StockLoop,
        loss_fn: LossFunction,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        max_grad_norm: float | None,
        compile: bool | None,
        capture: bool | None,
        prepare_batch: Callable[[Any, Batch], Batch] | None,
    ) -> None:
        arguments.refuse_unsupported(accelerator, max_grad_norm)
        model, ddp = arguments.unwrap(model)
        self._accelerator, self._loop = accelerator, loop
        self._optimizers = arguments.prepared_optimizers(accelerator, optimizer)
        self.schedulers = arguments.checked_schedulers(scheduler, self._optimizers)
        self.stats = StepStats()
        if prepare_batch is not None and not callable(prepare_batch):
            raise TypeError(f"prepare_batch must be a function of the model and the batch, not {prepare_batch!r}.")
        self._prepare_batch, self._usual_preparation = prepare_batch, promises_of(loss_fn).prepare_batch

        device, plugin, where = accelerator.device, accelerator.state.dynamo_plugin, location.of_function(loss_fn)
        reducer = reducer_for(accelerator, model, ddp)
        may_read_state = not promises_of(loss_fn).reads_no_python_state
        self._modes = compiles, captures = resolve_modes(
            compile, capture, plugin, device, may_read_state, reducer.is_sharded
        )
        taped = captures.on and device.type == "cpu"
        self._compiler = Compiler(plugin, compiles.required, self.stats, where, taped) if compiles.on else None
        stores = [optimizer.store for optimizer in self._optimizers]
        self._window = window = self._window_class(
            Updater(stores, reducer, max_grad_norm), loop.scale, device, captures.on
        )
        self._micro_batch = MicroBatch(accelerator, loop, loss_fn, model, window, self._compiler, self._pause)
        all_optimizers = _compat.prepared(accelerator, "optimizers")
        if self._compiler is not None and not reducer.is_sharded:
            self._compiler.rewrites_layers = True
            move_frozen_weights(model, set(parameters_of(all_optimizers)))
        self._edits = EditWatcher(loss_fn, model, loop.precision, self._optimizers, all_optimizers, captures.on)
        self._inspector = inspector = Inspector(self._micro_batch, window, self._edits.python_state, self.run_aside)
        self._graphs = Runner(self.stats)
        if captures.on:
            rehearse = inspector.rehearse if compiles.on else None
            self._graphs = Graphs(device, captures.required, self.stats, where, rehearse, inspector.written_state)
        self._skips, self._has_surveyed = SkipCounter(), False
        self._aftermath = Aftermath(self._optimizers, self.schedulers, self._skips, self._judge)
        self.learning_rate: float | None = None  # of the first parameter group, in the last update

    def __call__(self, batch: Batch, *, last: bool = False) -> StepOutput:
        """Train on one micro-batch. `last=True` closes the window early, as the end of a prepared loader does."""
        state = self._accelerator.gradient_state
        last = last or self._window.calls + 1 >= state.num_steps
        last = last or (state.sync_with_dataloader and active_loader_has_ended(state))
        loss, metrics = self._accumulate(batch, last, closes=last)
        if last:
            return StepOutput(loss, metrics, True, *self._update())
        self._window.keep_open()
        return StepOutput(loss, metrics, updated=False)

    def accumulate(self, batch: Batch, *, last: bool = False) -> StepOutput:
        """Add one micro-batch's gradients to the open window, and update nothing.

        A window takes at most `gradient_accumulation_steps` micro-batches. FSDP2 must be told which is the `last`.
        """
        loss, metrics = self._accumulate(batch, last, closes=last and self._updates_after_the_last)
        self._window.keep_open()
        return StepOutput(loss, metrics, updated=False)

    def update(self) -> tuple[Tensor, Tensor]:
        """Close the window: clip, update the weights, and step the schedulers. Returns `grad_norm` and `skipped`."""
        if not self.in_window or (self._window.reducer.is_sharded and not self._accelerator.sync_gradients):
            raise RuntimeError("update() must follow accumulate(batch), which under FSDP2 must have had last=True.")
        self._window.adopt_gradients()
        return self._update()

    def evaluate(self, batch: Batch, loss_fn: LossFunction | None = None) -> WeightedLoss:
        """The loss of a batch, with no gradients and no update. It is prepared and compiled as a training batch is.

        Call `model.eval()` first, as with any evaluation, and `model.train()` afterwards. `loss_fn` replaces the
        step's own loss, and with it the default `prepare_batch`.
        """
        if self._compiler is not None and not self._has_surveyed:
            with torch.inference_mode(False):  # this builds the optimizers' buffers
                self._follow_edits()  # so that training can use what this compiles
        return self._micro_batch.evaluate(self._prepared(batch, loss_fn), loss_fn, self._edits.python_state)

    def _prepared(self, batch: Batch, loss_fn: LossFunction | None = None) -> Batch:
        """A batch that is still on the host is prepared there, where reading it costs nothing."""
        prepare = self._prepare_batch or (promises_of(loss_fn).prepare_batch if loss_fn else self._usual_preparation)
        batch = prepare(self._micro_batch.model, batch)
        if self._accelerator.device_placement and (device := self._window.device).type != "cpu":
            batch = map_tensors(lambda tensor: tensor.to(device, non_blocking=tensor.is_cpu), batch)
        return batch

    def _accumulate(self, batch: Batch, last: bool, closes: bool) -> tuple[Tensor, dict[str, Tensor]]:
        accelerator, window, micro_batch, graphs = self._accelerator, self._window, self._micro_batch, self._graphs
        if window.calls and window.is_full and window.calls >= accelerator.gradient_state.num_steps:
            raise RuntimeError("The window is full. Call update(), or raise gradient_accumulation_steps.")
        batch = self._prepared(batch)
        micro_batch.window_is_whole, graphs.replaying, captures = True, False, self.stats.captures
        try:
            window.reducer.may_start_early = closes and window.reducer.processes > 1
            if window.reducer.may_start_early:
                window.follow_hyperparameters()  # buffers cannot be rebuilt once their all-reduce has begun
            self._follow_edits()
            all_stores = (optimizer.store for optimizer in self._loop.optimizers)
            window.open(accelerator.gradient_state.num_steps, all_stores, micro_batch.is_direct)
            accelerator.gradient_state.sync_gradients = last
            # A whole window is kept only if it may be skipped: in fp16, or after a skip.
            may_be_skipped = self._skips.in_a_row > 0 or window.loss_scale.is_dynamic
            self._inspector.note_batch(batch, keep_earlier=window.calls > 0 and may_be_skipped)
            micro_batch.copies.before_micro_batch()
            with window.reducer.before_micro_batch(last):
                loss, metrics, touched = graphs.run(micro_batch, batch, (window.size, window.overwrites))
        except BaseException as error:
            self._after_error(error, discard=graphs.replaying or not micro_batch.window_is_whole)
            raise
        finally:
            ran_python, micro_batch.ran = micro_batch.ran, False
            counter = self._edits.python_state.settle() if ran_python else None
        if counter is not None and self.stats.captures > captures:
            graphs.note_counter(counter)
        window.add(touched)
        self._aftermath.settle()  # the device has work now, and has finished the last update
        if not micro_batch.verified:
            micro_batch.verify()
        self._inspector.note_loss(loss := loss.clone())
        return loss, map_tensors(Tensor.clone, metrics)

    def _pause(self, callback: Callable[[], None]) -> None:
        self._graphs.pause(callback)

    def _follow_edits(self) -> None:
        if change := self._edits.change():
            self._micro_batch.survey(self._edits.python_state, self._shielded_weights())
            self._has_surveyed = True
        if change is not None or not self._window.is_captured:  # only a captured step watches the hooks
            self._micro_batch.follow_hooks()
        self._graphs.note_change(change)

    def _shielded_weights(self) -> list[Tensor]:
        """The trainable weights whose `grad` a micro-batch leaves as it was."""
        return self._edits.other_weights()

    def _update(self) -> tuple[Tensor, Tensor]:
        window, aftermath = self._window, self._aftermath
        try:
            alarm, may_wait = self._micro_batch.copies.went_stale(), aftermath.may_wait(window.device)
            outcome = window.update(self._graphs, self._compiler, alarm, may_wait)
        except BaseException as error:
            window.discard()
            self._after_error(error, discard=False)
            raise
        self._loop.precision.updates_made = True
        rate = self._optimizers[0].param_groups[0].get("lr")
        self.learning_rate = float(rate) if isinstance(rate, Tensor) else rate  # a scheduler writes to a tensor
        window.reducer.after_update()
        aftermath.follow(outcome)
        if self._compiler is not None:
            self._compiler.check()
        return outcome.grad_norm, outcome.skipped

    def _judge(self, result: Result) -> None:
        if result.alarmed:
            self._micro_batch.copies.distrust()
        self._skips.record(result.overflowed, result.scale, self._window.loss_scale, self._diagnose)

    def _diagnose(self) -> str:
        return self._inspector.find_non_finite(self._loop.precision.autocast_dtype)

    def _after_error(self, error: BaseException, discard: bool) -> None:
        if discard:
            error.add_note("The weights are intact. The gradients accumulated in this window were discarded.")
            self._window.discard()
        trainable = [p for p in parameters_of(self._optimizers) if p.requires_grad]
        add_memory_advice(error, trainable, self._accelerator.precision_policy.moments)

    def run_aside(self, function: Callable[[], T], *, may_repeat: bool = True) -> T:
        """Call `function`, such as an evaluation, in the GPU memory that the step's graphs keep between steps.

        Without this, its tensors take room beside that memory. It should return numbers and keep no GPU tensor, or the
        graphs have to be recorded again. If it runs out of memory, the graphs are freed and it is called once more.
        If it communicates with other processes, pass `may_repeat=False`.
        """
        return self._graphs.run_aside(function, may_repeat)

    def describe_modes(self) -> str:
        """Say in one line whether the step will be compiled and captured, and why."""
        return explain.mode_line(*self._modes)

    def explain(self) -> str:
        """Say in words what runs how and why, and name each host read, graph break and recompile.

        To find host reads it runs the last batch's forward pass once more, and undoes what that changed.
        """
        stats, hazards = self.stats, self._inspector.find_hazards()
        lines = [
            *explain.compile_lines(self._modes[0], self._compiler, stats.compiles),
            *self._graphs.describe(self._modes[1].why),
            *explain.update_lines(self._window.stores, self._window.reducer),
            *(f"Host read or other obstacle to capture at {hazard}" for hazard in hazards),
            f"Calls: {stats.replays} replayed, {stats.uncaptured} uncaptured.",
        ]
        return "\n".join(lines)

    @property
    def in_window(self) -> bool:
        """Whether gradients have been accumulated that no update has used yet."""
        return self._window.calls > 0

    def discard_window(self) -> None:
        """Throw away the gradients that have been accumulated since the last update."""
        self._window.discard()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the open window and the count of skips. `Accelerator.save_state` saves it for you."""
        self._aftermath.settle()
        return {"window": self._window.state_dict(), "skips": self._skips.in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. `Accelerator.load_state` calls this for you."""
        self._aftermath.settle()
        self._window.load_state_dict(state["window"])
        self._skips.in_a_row = state["skips"]
