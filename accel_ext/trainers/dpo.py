"""TRL's `DPOTrainer`."""

from typing import Any

import trl
from torch import Tensor, nn

from accel_ext._swap import swapped

from .fused_head import FusedHead
from .mixin import StepMixin


class DPOTrainer(StepMixin, trl.DPOTrainer):
    """`trl.DPOTrainer`, with fp32 master weights, no padding, and each pair's prompt run once.

    ```python
    from accel_ext.trainers import DPOTrainer

    DPOTrainer(model, args=args, train_dataset=pairs).train()
    ```

    It takes every stock argument, and the keywords of `StepMixin`. The losses and the logs are TRL's own code, which
    reads from the device, so the step can be compiled but not captured.
    """

    _accel_ext_unpads = True

    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """As stock, without the padding."""
        plain = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        return super().compute_ref_log_probs(FusedHead(model, plain, describes=False), inputs)

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool) -> Any:
        if not self.precompute_ref_logps:  # TRL would call the reference where nothing can stand in for it.
            scores = self.compute_ref_log_probs(self.model if self.ref_model is None else self.ref_model, inputs)
            inputs = {**inputs, **dict(zip(("ref_chosen_logps", "ref_rejected_logps"), scores, strict=True))}
        with swapped([(self, "precompute_ref_logps", True)]):
            return super()._compute_loss(FusedHead(model, self.model, describes=True), inputs, return_outputs)
