"""All that happens around the training loop: resuming, reporting, evaluating, saving and exporting."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

from accelerate.utils import set_seed
from torch import nn

from .. import Step, StepOutput
from ..causal_lm import causal_lm_loss
from ..data import Update
from ..step.types import LossFunction
from . import summary
from .evaluation import Evaluator
from .export import export
from .hardware import flops_per_token
from .job import Job
from .launch import tracking
from .optimizing import refresh_rates
from .progress import Progress
from .results import check_converged, write_results
from .signals import StopRequest
from .state import RunState
from .stopping import trained_stops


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

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        step: Step,
        held_out_loss: LossFunction | None = causal_lm_loss,
        metrics: tuple[str, ...] = (),
    ) -> None:
        self._job, self._model, self._step, self._signal = job, model, step, 0
        self.state = RunState(job.settings())
        self.evaluator = Evaluator(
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
            self.resume_or_evaluate()
            accelerator.print(summary.describe_start(state, job.tokenizer.decode(self.evaluator.prompt())))
            job.output.begin()
            flops, folder = flops_per_token(job.skeleton, job.data.block_size), job.output.folder
            stack.enter_context(tracking(accelerator, job.options, folder, state.step))
            progress = Progress(accelerator, state, folder, job.updates, flops, self.evaluator.metrics)
            self._progress = stack.enter_context(progress)
            self._stop = stack.enter_context(StopRequest(accelerator.num_processes))
            self._open = stack.pop_all()
        return self

    @functools.cached_property
    def _coming(self) -> Iterator[Update]:
        return self._open.enter_context(contextlib.closing(self._job.loader.updates(self.state.position)))

    def resume_or_evaluate(self) -> None:
        """Entering the run calls this, while the model still has its starting weights. A subclass may extend it."""
        accelerator = self._job.accelerator
        if checkpoint := self._job.output.resume_from:
            accelerator.load_state(str(checkpoint))
            refresh_rates(self._step.schedulers[0])
            accelerator.print(summary.labelled("resuming", f"from {checkpoint}, after update {self.state.step}"))
        else:
            if self._step.last_check is None:  # now, so that the first evaluation runs on what the check has passed
                first = next(self._coming)
                self._coming = itertools.chain([first], self._coming)
                self._step.check(first.batches[0])
            self.evaluator.evaluate()
            self.evaluator.sample()

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def updates(self) -> Iterator[Update]:
        """The micro-batches of each update, until the run ends, stops early, or is asked to stop."""
        state, last, patience = self.state, self._job.updates, self._job.options.early_stopping_patience
        while state.step < last and not (self._signal or state.out_of_patience(patience)):
            yield next(self._coming)

    def record(self, update: Update, outputs: Sequence[StepOutput]) -> None:
        """Report an update that has run, and then evaluate and save if those are due."""
        job, state, progress = self._job, self.state, self._progress
        state.step, state.position = state.step + 1, update.position
        progress.record(update, outputs, self._step.learning_rate)
        if state.step == job.updates or update.is_due(state.step, job.options.eval_steps):
            with progress.paused():
                self.evaluator.evaluate()
            progress.say(summary.describe_evaluation(f"update {state.step}", state, state.step))
        self._signal = self._stop.received()
        if self._signal or update.is_due(state.step, job.options.checkpointing_steps):
            with progress.paused():
                progress.flush()
                checkpoint = job.output.save_checkpoint(state.step)
            if self._signal:
                progress.say(f"Stopped. To go on, add --resume_from_checkpoint {checkpoint}")

    def finish(self) -> int:
        """Export the model and write the results, unless the run was stopped. Returns the exit status."""
        if self._signal:
            return 128 + self._signal
        job, state, folder = self._job, self.state, self._job.output.folder
        with job.memory_advice():
            chosen, weights = self.evaluator.final_model()
        job.accelerator.state.destroy_process_group()  # The others need not wait for the export.
        if job.accelerator.is_main_process:
            check_converged(state, chosen, len(job.tokenizer))
            stops = trained_stops(job.options, job.data, job.tokenizer)
            exported = export(weights, job.options, job.config, job.tokenizer, folder, stops, job.skeleton)
            check = self._step.last_check and dataclasses.asdict(self._step.last_check)
            write_results(state, chosen, folder, step_stats=dataclasses.asdict(self._step.stats), check=check)
            print(summary.describe_end(state, chosen, job.updates, job.data, self._step))
            print(summary.labelled("saved", f"{exported}, tokenizer, metrics and loss curve in {folder}"))
        return 0
