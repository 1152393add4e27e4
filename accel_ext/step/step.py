"""The object that `make_step` returns."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from accel_ext._private import hf_accelerate, torch_optim
from accel_ext._transfer import moved
from accel_ext.capture.audit import location
from accel_ext.capture.graphs import Graphs
from accel_ext.capture.inputs import map_tensors, shallow_copy, sized_for, with_its_layout
from accel_ext.capture.runner import Runner
from accel_ext.capture.watch.change import Change
from accel_ext.capture.watch.user_code import is_users
from accel_ext.check.result import CheckResult
from accel_ext.compile.adjacent_weights import move_frozen_weights
from accel_ext.compile.compiler import Compiler
from accel_ext.compile.modes import resolve_modes
from accel_ext.fast_paths import FastPath, Selection, selected
from accel_ext.optim.divergence import SkipCounter
from accel_ext.optim.loop import StockLoop
from accel_ext.optim.reducer import reducer_for
from accel_ext.optim.updater import Updater
from accel_ext.precision.layout import add_memory_advice
from accel_ext.precision.manager import parameters_of
from accel_ext.types import Batch, LossFunction, StepOutput, StepStats, WeightedLoss

from . import arguments, explain
from .context import is_the_chunked_loss, promises_of
from .guard.fallback import Fallback
from .guard.guard import Guard
from .guard.inspector import Inspector
from .guard.trial import Parts, TrialBatch
from .guard.widths import Widths
from .microbatch import MicroBatch
from .watcher import Watcher
from .window import Window, active_loader_has_ended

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
        prepare_batch: Callable[[Any, Batch], Batch] | None = None,
        check: bool = True,
    ) -> None:
        arguments.refuse_unsupported(accelerator, max_grad_norm)
        model, ddp = arguments.unwrap(model)
        self._accelerator, self._loop, self._loss_fn = accelerator, loop, loss_fn
        self._optimizers = arguments.prepared_optimizers(accelerator, optimizer)
        self.schedulers = arguments.checked_schedulers(scheduler, self._optimizers)
        self.stats = StepStats()
        if prepare_batch is not None and not callable(prepare_batch):
            raise TypeError(f"prepare_batch must be a function of the model and the batch, not {prepare_batch!r}.")
        self._prepare_batch, self._usual_preparation = prepare_batch, promises_of(loss_fn).prepare_batch
        self._users_code_prepares = is_users(prepare_batch)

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
        all_optimizers = hf_accelerate.prepared(accelerator, "optimizers")
        if self._compiler is not None and not reducer.is_sharded:
            self._compiler.rewrites_layers = True
            move_frozen_weights(model, set(parameters_of(all_optimizers)))
        self._watcher = Watcher(loss_fn, model, loop.precision, self._optimizers, all_optimizers)
        self._inspector = inspector = Inspector(self._micro_batch, window, self._watcher.python_state, self.run_aside)
        self._graphs = Runner(self.stats)
        if captures.on:
            rehearse = inspector.rehearse if compiles.on else None
            self._graphs = Graphs(device, captures.required, self.stats, where, rehearse, inspector.written_state)
        functions = [loss_fn, *([prepare_batch] if prepare_batch else [])]
        parts = Parts(accelerator, self._micro_batch, window, self._watcher, self.run_aside, functions)
        modes = {FastPath.COMPILE: compiles, FastPath.CAPTURE: captures}
        expected = {path for path, mode in modes.items() if mode.on}
        expected |= {FastPath.CHUNKED_HEAD} if is_the_chunked_loss(loss_fn) else set()
        self._guard = Guard(parts, where, check, {path for path, mode in modes.items() if mode.required}, expected)
        self._fallback = Fallback(
            parts, self._guard, self._graphs, self._run, lambda: self._source, self._open, self._take_the_next_saver
        )
        self._widths, self._dropped = Widths(parts, inspector.audit), frozenset[FastPath]()
        self._skips, self._has_surveyed = SkipCounter(), False
        self.learning_rate: float | None = None  # of the first parameter group, in the last update

    def __call__(self, batch: Batch, *, last: bool = False) -> StepOutput:
        """Train on one micro-batch. `last=True` closes the window early, as the end of a prepared loader does."""
        state = self._accelerator.gradient_state
        last = last or self._window.calls + 1 >= state.num_steps
        last = last or (state.sync_with_dataloader and active_loader_has_ended(state))
        loss, metrics = self._accumulate(batch, last, closes=last)
        if last:
            return StepOutput(loss, metrics, True, *self._update())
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
        self._accelerator.gradient_state.sync_gradients = True  # a prepared scheduler advances only then
        return self._update()

    def evaluate(self, batch: Batch, loss_fn: LossFunction | None = None) -> WeightedLoss:
        """The loss of a batch, with no gradients and no update. It is prepared and compiled as a training batch is.

        Call `model.eval()` first, as with any evaluation, and `model.train()` afterwards. `loss_fn` replaces the
        step's own loss, and with it the default `prepare_batch`.
        """
        guard = self._guard
        if self._compiler is not None and not self._has_surveyed:
            with torch.inference_mode(False), selected(guard.selection):  # this builds the optimizers' buffers
                self._follow_changes()  # so that training can use what this compiles
        used: set[FastPath] = set()

        def run(dropped: frozenset[FastPath]) -> WeightedLoss:
            with sized_for(self._has_few_sizes), selected(selection := Selection(dropped, used)):
                prepared = self._prepared(shallow_copy(batch), selection, loss_fn)
                return self._micro_batch.evaluate(prepared, loss_fn, self._watcher.python_state)

        try:
            return run(guard.selection.dropped)
        except Exception as error:
            # A loss of the user's may communicate, and then one process cannot run it again alone.
            is_ours = promises_of(loss_fn or self._loss_fn).never_differentiates
            if not ((is_ours or self._window.reducer.processes == 1) and guard.drop_cause(error, run, used)):
                raise
        return run(guard.selection.dropped)

    def check(self, batch: Batch) -> CheckResult | None:
        """Compare the step with the plain model on this batch now, drop what is at fault, and return `last_check`.

        It trains nothing. The step does this by itself, so call it only to know sooner, as before a first evaluation.
        """
        with sized_for(self._has_few_sizes):
            self._guard.note_kind(self._prepared(batch, self._guard.selection))
            self._open()
            self._guard.check(self._source)
        return self.last_check

    @property
    def last_check(self) -> CheckResult | None:
        """The result of the last comparison with the plain model, or `None` if there has been none."""
        return self._guard.last

    @property
    def _has_few_sizes(self) -> bool:
        """Whether rows get filler for graphs. Giving capture up does not change it, so that the run stays the same."""
        return self._window.is_captured and not self._micro_batch.runs_long_sequences

    def _on_device(self, batch: Batch) -> Batch:
        batch = with_its_layout(batch)
        if self._accelerator.device_placement and (device := self._window.device).type != "cpu":
            return map_tensors(lambda tensor: moved(tensor, device), batch)
        return batch

    def _prepared(self, batch: Batch, selection: Selection, loss_fn: LossFunction | None = None) -> Batch:
        """Prepare a batch and move it to the device. One on the host is prepared there, where reading costs nothing.

        It sets `_source`, from which a check starts. That calls the user's `prepare_batch` again only if it unpads.
        """
        prepare = self._prepare_batch or (promises_of(loss_fn).prepare_batch if loss_fn else self._usual_preparation)
        model, own = self._micro_batch.model, Selection(selection.dropped)
        self._source = TrialBatch(shallow_copy(batch), True, functools.partial(prepare, model), self._on_device)
        try:
            with selected(own):
                batch = prepare(model, batch)
        finally:
            selection.used.update(own.used)
        if not own.used:
            self._source = self._source._replace(batch=shallow_copy(batch), is_raw=False)
        return self._on_device(batch)

    def _accumulate(self, batch: Batch, last: bool, closes: bool) -> tuple[Tensor, dict[str, Tensor]]:
        window = self._window
        if window.calls and window.is_full and window.calls >= self._accelerator.gradient_state.num_steps:
            raise RuntimeError("The window is full. Call update(), or raise gradient_accumulation_steps.")
        earlier = window.calls
        try:
            with sized_for(self._has_few_sizes):
                loss, metrics = self._fallback.run(batch, last, closes)
        except BaseException as error:
            self._after_error(error, discard=self._fallback.window_is_spoilt or window.calls != earlier)
            raise
        if not self._micro_batch.verified:
            self._micro_batch.verify()
        self._inspector.note_loss(loss := loss.clone())
        return loss, map_tensors(Tensor.clone, metrics)

    def _open(self) -> None:
        """Get the window ready for a micro-batch. It may be called twice."""
        self._follow_the_guard()
        with selected(self._guard.selection):
            self._follow_changes()
            all_stores = (optimizer.store for optimizer in self._loop.optimizers)
            self._window.open(self._accelerator.gradient_state.num_steps, all_stores, self._micro_batch.is_direct)

    def _open_for(self, given: Batch) -> Batch:
        """Open the window and prepare a batch. A `prepare_batch` of the user's comes first, as it may change things."""
        if self._users_code_prepares:
            batch = self._prepared(given, self._guard.selection)
            self._open()
            return batch
        self._open()
        with self._watcher.python_state.vouching(runs_only_library_code=True):
            return self._prepared(given, self._guard.selection)

    def _run(self, given: Batch, last: bool, closes: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """Add one micro-batch to the window, after a check if one is due."""
        window, micro_batch, graphs, guard = self._window, self._micro_batch, self._graphs, self._guard
        micro_batch.window_is_whole, graphs.replaying, captures = True, False, self.stats.captures
        guard.follow_the_others()
        try:
            # The first micro-batch may be checked only after it has run, and must not have been sent by then.
            window.reducer.may_start_early = closes and window.reducer.processes > 1 and micro_batch.verified
            if window.reducer.may_start_early:
                window.follow_hyperparameters()  # buffers cannot be rebuilt once their all-reduce has begun
            batch = self._open_for(given)
            if guard.is_due(batch):
                graphs.check_again()
                self._widths.forget()
                if guard.check(source := self._source):
                    self._open()
                    with selected(guard.selection):
                        batch = source.prepare(shallow_copy(source.batch))
            if graphs.records:
                batch = self._widths.rounded(batch, guard.selection.dropped)
            self._accelerator.gradient_state.sync_gradients = last
            # A whole window is kept only if it may be skipped: in fp16, or after a skip.
            may_be_skipped = self._skips.in_a_row > 0 or window.loss_scale.is_dynamic
            self._inspector.note_batch(batch, keep_earlier=window.calls > 0 and may_be_skipped)
            vouching = self._watcher.python_state.vouching(micro_batch.runs_only_known_code)
            with selected(guard.selection), window.reducer.before_micro_batch(last), vouching:
                loss, metrics, touched = graphs.run(micro_batch, batch, (window.size, window.overwrites))
        finally:
            ran_python, micro_batch.ran = micro_batch.ran, False
            counter = self._watcher.python_state.settle() if ran_python else None
        micro_batch.window_is_whole = True
        if counter is not None and self.stats.captures > captures:
            graphs.note_counter(counter)
        if graphs.wrong_replay:
            guard.drop(frozenset({FastPath.CAPTURE}), graphs.wrong_replay, quietly=True)  # so that the others do
        window.add(touched)
        return loss, metrics

    def _follow_the_guard(self) -> None:
        """Stop using what has been dropped."""
        if (dropped := self._guard.selection.dropped) != self._dropped:
            self._dropped, self._has_surveyed = dropped, False
            self._graphs.note_change(Change("the optimisations in use"))
            if FastPath.CAPTURE in dropped:
                self._graphs.give_up("its graphs were at fault")

    def _take_the_next_saver(self) -> bool:
        """After memory has run out. Returns whether there was one left."""
        memory = self._micro_batch.memory
        savers = memory.savers.following(len(memory.blocks), may_offload=self._window.device.type != "cpu")
        if savers is None or self._window.reducer.is_sharded:  # The others wait for this process in a collective.
            return False
        self._micro_batch.more_savers, self._has_surveyed = savers, False
        self._graphs.note_change(Change("the memory savers"))
        taken = " and ".join(savers.describe(len(memory.blocks)))
        warnings.warn(f"{self._micro_batch.where}: memory ran out, so the step goes on with {taken}.", stacklevel=2)
        return True

    def _pause(self, callback: Callable[[], None]) -> None:
        self._graphs.pause(callback)

    def _follow_changes(self) -> None:
        if (change := self._watcher.change()) and (self._micro_batch.verified or self._guard.last):
            if change.needs_a_check:
                self._guard.schedule.note_change(change.subject)
            self._fallback.history.forget()
        if change or not self._has_surveyed:
            state = self._watcher.python_state
            self._micro_batch.survey(state, self._shielded_weights())
            self._graphs.would_skip_users_code = bool(state.added_code)
            self._widths.forget()
            self._has_surveyed = True
            if self._micro_batch.runs_long_sequences and self._graphs.records:
                self._graphs.give_up("the model uses the savers for long sequences")
        self._graphs.note_change(change)

    def _shielded_weights(self) -> list[Tensor]:
        """The trainable weights whose `grad` a micro-batch leaves as it was."""
        return self._watcher.other_weights()

    def _update(self) -> tuple[Tensor, Tensor]:
        window, guard = self._window, self._guard
        compiler = None if FastPath.COMPILE in self._dropped else self._compiler
        touched = window.touched
        try:
            outcome = window.update(self._graphs, compiler)
        except BaseException as error:
            window.discard()
            self._after_error(error, discard=False)
            raise
        self._loop.precision.updates_made = True
        guard.schedule.updates += 1
        rate = self._optimizers[0].param_groups[0].get("lr")
        self.learning_rate = float(rate) if isinstance(rate, Tensor) else rate  # a scheduler writes to a tensor
        window.reducer.after_update()
        for optimizer in self._optimizers:
            torch_optim.mark_optimizer_stepped(optimizer)
            optimizer.set_skipped(not outcome.applied)
        if outcome.applied and self.schedulers:
            with window.showing(touched):
                for scheduler in self.schedulers:
                    scheduler.step()
        self._skips.record(outcome.overflowed, outcome.scale, window.loss_scale, self._diagnose)
        if self._compiler is not None:
            self._compiler.check()
        return outcome.grad_norm, outcome.skipped

    def _diagnose(self) -> str:
        with selected(Selection(self._dropped)):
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
        If it communicates with other processes, pass `may_repeat=False`. It then runs beside that memory, and the
        graphs are freed first if the card is short of room.
        """
        return self._graphs.run_aside(function, may_repeat)

    def describe_modes(self) -> str:
        """Say in one line whether the step will be compiled and captured, and why."""
        return explain.mode_line(*self._modes)

    def explain(self) -> str:
        """Say in words what runs how and why, what the last check found, and each host read, graph break and recompile.

        To find host reads it runs the last batch's forward pass once more, and undoes what that changed.
        """
        with selected(Selection(self._dropped)):
            stats, hazards = self.stats, self._inspector.find_hazards()
        mode, compiler = self._modes[0], self._compiler
        if FastPath.COMPILE in self._guard.selection.dropped:
            mode, compiler = mode._replace(why="it was at fault"), None
        elif compiler is not None and self._micro_batch.models_differentiate:
            mode, compiler = mode._replace(why="code in the model runs a backward pass of its own"), None
        elif compiler is not None and self._micro_batch.runs_long_sequences:
            mode, compiler = mode._replace(why="the model uses the savers for long sequences"), None
        memory = self._micro_batch.memory
        lines = [
            *explain.compile_lines(mode, compiler, stats.compiles),
            *self._graphs.describe(self._modes[1].why),
            *explain.update_lines(self._window.stores, self._window.reducer),
            *(f"Memory: {saver}." for saver in memory.savers.describe(len(memory.blocks))),
            *self._guard.describe(),
            *(f"Host read or other obstacle to capture at {hazard}" for hazard in hazards),
            f"Calls: {stats.replays} replayed, {stats.uncaptured} uncaptured.",
        ]
        return "\n".join(lines)

    @property
    def loss_fn(self) -> LossFunction:
        """The loss function that `make_step` was given."""
        return self._loss_fn

    @property
    def in_window(self) -> bool:
        """Whether gradients have been accumulated that no update has used yet."""
        return self._window.calls > 0

    def discard_window(self) -> None:
        """Throw away the gradients that have been accumulated since the last update."""
        self._window.discard()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the open window and the count of skips. `Accelerator.save_state` saves it for you."""
        return {"window": self._window.state_dict(), "skips": self._skips.in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. `Accelerator.load_state` calls this for you."""
        self._window.load_state_dict(state["window"])
        self._skips.in_a_row = state["skips"]
