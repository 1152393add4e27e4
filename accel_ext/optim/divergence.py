"""Telling a few skipped updates from a run that has diverged, and finding the module at fault."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import torch_ops
from accel_ext.errors import DivergenceError

from .scale import LossScale

MAX_SKIPS = 25  # in a row; finding the scale from its default of 65536 takes at most 16
MIN_SCALE = 2.0**-14  # below this, fp16 gradients of ordinary size are flushed to zero


def _is_bad(tree: Any) -> Tensor | None:
    tensors = [x.detach() for x in torch_ops.tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]
    return torch.stack([(~x.isfinite()).any().cpu() for x in tensors]).any() if tensors else None


class NonFiniteTracer:
    """Forward hooks that find the first module to output inf or NaN."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._finding: tuple[str, nn.Module, bool] | None = None
        self._handles = [
            module.register_forward_hook(functools.partial(self._look, name or type(model).__name__))
            for model in models
            for name, module in model.named_modules()
        ]

    @torch.compiler.disable
    def _look(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._finding is None and _is_bad(output):
            self._finding = name, module, bool(_is_bad(inputs[:1]))

    def finish(self, autocast_dtype: torch.dtype | None) -> str:
        for handle in self._handles:
            handle.remove()
        in_fp16 = autocast_dtype == torch.float16
        if self._finding is None:
            cause = "Every module's output is finite, so the value arises in the loss function or in backward"
            return cause + ('; try mixed_precision="bf16".' if in_fp16 else ": look for a division, log or sqrt of 0.")
        name, module, from_input = self._finding
        found = f"The first non-finite output comes from {name} ({type(module).__name__})"
        if from_input:
            return f"{found}, whose input was already non-finite: check the batch, and the code before that module."
        if _is_bad(list(module.parameters(recurse=False))):
            return f"{found}, whose weights are non-finite."
        if in_fp16:
            return (
                f"{found}. float16 overflows at 65504: pass PrecisionPolicy(keep_fp32=({name!r},)), or use "
                'mixed_precision="bf16".'
            )
        return f"{found}. Check the batch, and lower the learning rate."


class SkipCounter:
    """Counts the updates that were skipped in a row, and raises once there is no hope."""

    def __init__(self) -> None:
        self.in_a_row = 0

    def is_hopeless(self, scale: float, more_skips: int = 0) -> bool:
        scale *= 0.5**more_skips
        return (self.in_a_row + more_skips >= MAX_SKIPS and scale <= 1) or scale < MIN_SCALE

    def record(self, overflowed: bool, scale: float, loss_scale: LossScale, diagnose: Callable[[], str]) -> None:
        """Count an update, and raise if the run has diverged.

        `scale` is the loss scale after this update, or 1 without a scaler.
        """
        self.in_a_row = self.in_a_row + 1 if overflowed else 0
        if not overflowed or not self.is_hopeless(scale):
            return
        count, self.in_a_row = self.in_a_row, 0
        symptom = f"{count} updates in a row were skipped for non-finite gradients"
        if count < MAX_SKIPS:
            symptom = f"So many updates were skipped for non-finite gradients that the loss scale fell to {scale:.1e}"
        loss_scale.reset()  # a caller who carries on must not train at a scale near zero
        raise DivergenceError(f"{symptom}; they left the weights untouched. {diagnose()}")
