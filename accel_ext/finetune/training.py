"""All that happens around the training loop: resuming, reporting, evaluating, saving and exporting."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from accelerate.utils import set_seed
from torch import nn

from accel_ext import DivergenceError, Step, StepOutput
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.checkpoint import preflight
from accel_ext.checkpoint.random_state import get_random_state, set_random_state
from accel_ext.data import Update
from accel_ext.data.batch.loader import Batch
from accel_ext.errors import brief
from accel_ext.step.context import current_step
from accel_ext.types import LossFunction

from .checkpoints import Checkpoints
from .config.launch import tracking
from .errors import RecipeError, on_main
from .finishing import export_and_measure
from .job import Job
from .report import summary
from .report.hardware import flops_per_token
from .report.progress import Progress, to_json
from .report.results import check_converged, write_results
from .run.evaluation import Evaluator
from .run.optimizing import refresh_rates
from .run.signals import Stopped, StopRequest
from .run.state import RunState


class _Batches(list[Batch]):
    """An update's micro-batches. `between()` is called before each one that a loop takes."""

    between: Callable[[], None]

    def __iter__(self) -> Iterator[Batch]:
        for batch in super().__iter__():
            self.between()
            yield batch


class Training:
    """A run in progress. Entering it resumes from the checkpoint, or evaluates the untrained model.

    ```python
    with Training(job, model, step) as training:
        for update in training.updates():
            training.record(update, [step(batch, last=batch is update.batches[-1]) for batch in update.batches])
    status = training.finish()
    ```

    The held-out loss is `held_out_loss`, or the step's own loss if that is `None`. `metrics` names those of the loss's
    metrics that are reported beside it.
    """

    _evaluator_class = Evaluator

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        step: Step,
        held_out_loss: LossFunction | None = causal_lm_loss,
        metrics: tuple[str, ...] = (),
    ) -> None:
        self._job, self._model, self._step, self._signal = job, model, step, 0
        self.state, self._checkpoints = RunState(job.settings()), Checkpoints(job, model)
        self._is_evaluating = False
        self._epochs_before: list[int] = []  # of the schedulers, while an update is under way
        self._chosen, self._unsaved = 0, ""
        self._random: dict[str, Any] = {}  # as it was before the work that is under way
        self.evaluator = self._evaluator_class(
            job.accelerator, model, job.tokenizer, job.held_out, job.options, self.state, step, held_out_loss, metrics
        )

    def __enter__(self) -> Self:
        job, state, accelerator = self._job, self.state, self._job.accelerator
        set_seed(job.options.seed, device_specific=True)  # Each process drops out its own units.
        accelerator.print(summary.describe_data(job.data, job.loader, job.updates))
        accelerator.print(
            summary.describe_model(accelerator, self._model, self._step, job.options), *job.notes, sep="\n"
        )
        accelerator.register_for_checkpointing(state)
        with contextlib.ExitStack() as stack:
            self._open = stack
            if checkpoint := job.output.resume_from:  # To be refused before anything is scored or loaded.
                state.check(preflight.read(checkpoint / "custom_checkpoint_0.pkl")["settings"])
            self.resume_or_evaluate()
            accelerator.print(summary.describe_start(state, job.tokenizer.decode(self.evaluator.prompt())))
            job.output.begin(state.step)
            flops, folder = flops_per_token(job.skeleton, job.data.block_size), job.output.folder
            stack.enter_context(tracking(accelerator, job.options, folder, state.step))
            progress = Progress(accelerator, state, folder, job.updates, flops, self.evaluator.metrics)
            self._progress = stack.enter_context(progress)
            self._stop = StopRequest(accelerator.num_processes, self._may_give_up, self._model.parameters)
            stack.enter_context(self._stop)
            self._open = stack.pop_all()
        return self

    @functools.cached_property
    def _coming(self) -> Iterator[Update]:
        return self._open.enter_context(contextlib.closing(self._job.loader.updates(self.state.position)))

    def resume_or_evaluate(self) -> None:
        """Load the checkpoint, or evaluate the untrained model.

        Entering the run calls this, while the model still has its starting weights. A subclass may extend it.
        """
        accelerator = self._job.accelerator
        if checkpoint := self._job.output.resume_from:
            self._checkpoints.load(checkpoint)
            self._checkpoints.newest, self._checkpoints.step = checkpoint, self.state.step
            refresh_rates(self._step.schedulers[0])
            accelerator.print(summary.labelled("resuming", f"from {checkpoint}, after update {self.state.step}"))
            if (state := self.state).owes_evaluation:
                self.evaluator.evaluate()
                state.owes_evaluation = False
                state.lines[-1:] = [
                    to_json(json.loads(x) | state.evaluation(state.step)) + "\n" for x in state.lines[-1:]
                ]
        else:
            if self._step.last_check is None:  # now, so that the first evaluation runs on what the check has passed
                first = next(self._coming)
                self._coming = itertools.chain([first], self._coming)
                self._step.check(first.batches[0])
            self.evaluator.evaluate()
            self.evaluator.sample()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        with self._open:
            self._is_evaluating = False
            self._epochs_before = []
            if kind is Stopped:
                self._step.discard_window()
                self._job.accelerator.sync_gradients = True
                set_random_state(self._random, self._job.accelerator.device)
                self._signal = self._stop.agreed()[0]
                self._save()
            elif kind is None and not self._signal:
                self._keep_the_last()
        return kind is Stopped

    def _epochs(self) -> list[int]:
        return [getattr(scheduler, "last_epoch", 0) for scheduler in self._step.schedulers]

    def _may_give_up(self) -> bool:
        """Whether the work may be dropped: an evaluation, or a pass of an update that has changed no weight yet."""
        is_before_update = self._epochs_before and self._epochs_before == self._epochs()
        return self._is_evaluating or bool(is_before_update and current_step.get())

    def _between_batches(self) -> None:
        if self._step.in_window and self._epochs_before == self._epochs() and self._stop.agreed()[0]:
            raise Stopped

    def updates(self) -> Iterator[Update]:
        """The micro-batches of each update, until the run ends, stops early, or is asked to stop."""
        state, last, patience = self.state, self._job.updates, self._job.options.early_stopping_patience
        while state.step < last and not (self._signal or state.out_of_patience(patience)):
            update = next(self._coming)
            batches = _Batches(update.batches)
            batches.between = self._between_batches
            self._random, self._epochs_before = get_random_state(self._job.accelerator.device), self._epochs()
            yield dataclasses.replace(update, batches=batches)

    def record(self, update: Update, outputs: Sequence[StepOutput]) -> None:
        """Report an update that has run, and then evaluate and save if those are due."""
        job, state, progress = self._job, self.state, self._progress
        state.step, state.position, self._epochs_before = state.step + 1, update.position, []
        progress.record(update, outputs, self._step.learning_rate)
        state.owes_evaluation = state.step == job.updates or update.is_due(state.step, job.options.eval_steps)
        self._signal, is_due = self._stop.agreed(self._checkpoints.is_due(update, state.step))
        if state.owes_evaluation and not self._signal:
            self._random, self._is_evaluating = get_random_state(job.accelerator.device), True
            with progress.paused():
                self.evaluator.evaluate()
            self._is_evaluating = state.owes_evaluation = False
            progress.say(summary.describe_evaluation(f"update {state.step}", state, state.step))
            self._signal = self._stop.agreed()[0]
        # The last checkpoint is written once the run is known not to have diverged.
        if self._signal or (is_due and state.step < job.updates):
            with progress.paused():
                self._save()

    def _save(self) -> None:
        self._progress.flush()
        self._checkpoints.save(self.state.step)
        if self._signal:
            self._progress.say(f"Stopped: {self._checkpoints.whereabouts(self.state.step)}")

    def _keep_the_last(self) -> None:
        """Save the last checkpoint. It has the masters that the export may round, and outlives an export that fails."""
        job, state = self._job, self.state
        self._progress.flush()
        self._chosen = self.evaluator.final_step()
        on_main(lambda: check_converged(state, self._chosen, len(job.tokenizer)), (DivergenceError,), DivergenceError)
        try:
            if job.options.checkpointing_steps != "off":
                self._checkpoints.save(state.step)
        except RecipeError as error:  # The export is smaller, and may still fit.
            self._unsaved = brief(error)
        self._signal = self._stop.agreed()[0]
        if self._signal:
            self._save()

    def finish(self) -> int:
        """Export the model, measure the export and write the results, unless the run was stopped.

        Returns the exit status.
        """
        if self._signal:
            return 128 + self._signal
        job, state, chosen = self._job, self.state, self._chosen
        if not job.options.keep_best:
            with job.memory_advice():
                self.evaluator.sample()
        trained, notes = state.evaluations[chosen], [self._unsaved] if self._unsaved else []
        try:
            notes += export_and_measure(job, self.evaluator, chosen)
            if job.accelerator.is_main_process:
                check = self._step.last_check and dataclasses.asdict(self._step.last_check)
                stats = dataclasses.asdict(self._step.stats)
                own = {"trained_eval_loss": trained} if job.data.holds_out and not state.has_rewards() else {}
                write_results(state, chosen, job.output.folder, **own, step_stats=stats, check=check)
        except Exception as error:
            if job.accelerator.num_processes == 1 and not self._unsaved:
                with contextlib.suppress(RecipeError):
                    self._checkpoints.save(state.step)
            where = self._checkpoints.whereabouts(state.step)
            raise RecipeError(f"the export failed ({brief(error):.300}); {where}") from error
        if job.accelerator.is_main_process:
            if not math.isclose(trained, state.evaluations[chosen], abs_tol=1e-4):
                notes.append(f"that loss is the export's; the model in training had {trained:.4f}")
                if self._checkpoints.step == state.step > 0 and job.exporter.saved_dtype != torch.float32:
                    resume = f"--resume_from_checkpoint {self._checkpoints.newest}"
                    notes.append(f"to export its weights unrounded, add {resume} --save_dtype fp32")
            print(summary.describe_end(state, chosen, job.updates, job.data, self._step))
            for note in notes:
                print(summary.labelled("note", note))
            saved = f"{job.exporter.describe()}, tokenizer, metrics and loss curve in {job.output.folder}"
            print(summary.labelled("saved", saved))
            job.exporter.upload(job.output.folder)
        return 0
