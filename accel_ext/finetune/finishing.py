"""Write a finished run's export, and measure the held-out loss of those very files."""

import contextlib
import dataclasses
import math
from pathlib import Path

import torch
from accelerate.utils import broadcast_object_list
from safetensors.torch import load_file

from accel_ext import DivergenceError
from accel_ext.errors import brief
from accel_ext.precision.policy import AUTOCAST_DTYPES

from .errors import RecipeError, on_main
from .export.exported_model import ExportedModel
from .export.exporter import ADAPTER_WEIGHTS
from .job import Job
from .model.trained_weights import gathered, put_back, trained_weights
from .run.evaluation import Evaluator

_NOTICEABLE = 0.1  # the share of what training gained on the held-out loss that rounding to the nearest may lose


def export_and_measure(job: Job, evaluator: Evaluator, chosen: int) -> list[str]:
    """Export the model of step `chosen`, and replace that step's scores with the export's. Returns notes for the user.

    Every process calls this, and it ends their group, since the others need not wait for the main one.
    """
    state, model, accelerator, folder = evaluator.state, evaluator.model, job.accelerator, job.output.folder
    trained, notes = state.evaluations[chosen], []

    def note_results() -> None:
        before, after = state.evaluation(0), state.evaluation(chosen)
        job.exporter.results = {name: (before[name], value) for name, value in after.items() if name in before}

    note_results()
    with contextlib.ExitStack() as stack:
        if chosen and job.options.keep_best:
            weights = state.best_weights
        elif job.options.uses_lora:
            weights = trained_weights(accelerator, model)
        else:
            weights = stack.enter_context(gathered(accelerator, model, folder))

        def write() -> Path:
            return stack.enter_context(job.exporter.staged(weights, folder, job.stops()))

        measures = evaluator.can_measure_the_export
        if job.exporter.is_adapter and measures:  # It is read back into the model, which has its base loaded.
            tensors = on_main(lambda: load_file(write() / ADAPTER_WEIGHTS), (Exception,), RecipeError)
            put_back(accelerator, model, job.exporter.model.as_trained(broadcast_object_list([tensors])[0]))
            scores = evaluator.scores()
        accelerator.state.destroy_process_group()
        if not accelerator.is_main_process:
            return []
        if not measures:
            staging = write()
            if not job.exporter.is_adapter and job.exporter.saved_dtype != torch.float32:
                job.exporter.write_again(staging, by_chance=True)
            return [] if job.exporter.is_adapter else [f"that {state.score_name} is of the model in training"]
        if not job.exporter.is_adapter:
            exported = _exported_model(job, evaluator, staging := write())
            try:
                scores = _scores_of(exported, evaluator)
            except Exception as error:  # such as a loss of the user's that needs more than the plain model
                return [f"the export could not be evaluated ({brief(error):.200}), so that loss is the run's own"]
            lost, gained = scores["loss"] - trained, state.evaluations[0] - trained
            if job.exporter.saved_dtype != torch.float32 and gained > 0 and lost > _NOTICEABLE * gained:
                job.exporter.write_again(staging, by_chance=True)
                if (other := _scores_of(exported, evaluator))["loss"] < trained + lost / 2:
                    scores, notes = other, ["the changes are small for 16 bits, so they were rounded stochastically"]
                else:
                    job.exporter.write_again(staging, by_chance=False)
        if not math.isfinite(loss := scores.pop("loss")):
            raise DivergenceError(f"its held-out loss is {loss}; try --save_dtype fp32")
        state.evaluations[chosen] = loss
        state.held_out_metrics |= {chosen: scores} if scores else {}
        note_results()
    return notes


def _exported_model(job: Job, evaluator: Evaluator, folder: Path) -> ExportedModel:
    options, check = job.options, evaluator.step.last_check
    dtype = None if options.eval_precision == "fp32" else AUTOCAST_DTYPES.get(job.accelerator.mixed_precision)
    return ExportedModel(options, folder, job.accelerator.device, dtype, check.dropped if check else ())


def _scores_of(exported: ExportedModel, own: Evaluator) -> dict[str, float]:
    loader = dataclasses.replace(own.loader, rank=0, processes=1)
    loss_fn = own.loss_fn or own.step.loss_fn
    evaluator = dataclasses.replace(own, model=exported.model, loader=loader, step=exported, loss_fn=loss_fn)

    def scores() -> dict[str, float]:
        with exported.loaded():
            return evaluator.scores()

    return own.step.run_aside(scores)
