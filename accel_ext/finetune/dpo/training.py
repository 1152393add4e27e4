"""What happens around the DPO loop."""

from torch import nn

from accel_ext import Step
from accel_ext.finetune.training import Training

from .job import DPOJob
from .loss import METRICS
from .reference import score_pairs


class DPOTraining(Training):
    """`Training` that first has the starting model score the pairs, and that evaluates with the step's own loss."""

    _job: DPOJob

    def __init__(self, job: DPOJob, model: nn.Module, step: Step, metrics: tuple[str, ...] = METRICS) -> None:
        super().__init__(job, model, step, held_out_loss=None, metrics=metrics)

    def resume_or_evaluate(self) -> None:
        """Score the pairs first, before a checkpoint replaces the starting weights."""
        score_pairs(self._job, self._step, self.evaluator)
        super().resume_or_evaluate()
