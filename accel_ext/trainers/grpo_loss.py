"""`grpo_loss` as the loss of TRL's `GRPOTrainer`: its batches, and the keys that it logs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_ext._private import hf_trl
from accel_ext.causal_lm.rewards.loss import LOSS_TYPES, grpo_loss, row_scales
from accel_ext.check.sample import IGNORED
from accel_ext.types import StepOutput

from . import overrides
from .compute_loss import Count, accumulation_factor
from .next_token import is_causal_lm

_OF_THE_LOSS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
_SCORES = {"old_logprobs": "old_per_token_logps", "reference_logprobs": "ref_per_token_logps"}


def is_plain(trainer: Any) -> bool:
    return is_causal_lm(trainer.model) and overrides.has_the_librarys_forward(trainer.model)


class GRPOLoss:
    """What a `Driver` needs of a loss."""

    moves_batches = False
    is_the_librarys = True

    def __init__(self, trainer: Any) -> None:
        self._trainer, args = trainer, trainer.args
        settings = trainer.beta, trainer.temperature, trainer.epsilon_low, trainer.epsilon_high
        self._settings, self.function = settings, grpo_loss(*settings, args.use_bias_correction_kl)

    @staticmethod
    def obstacle(trainer: Any) -> str | None:
        """Why the trainer's loss is not the one that `grpo_loss` gives."""
        args, homes = trainer.args, (overrides.home_of(trainer, name) for name in _OF_THE_LOSS)
        reasons = {
            f"loss_type is {trainer.loss_type}": trainer.loss_type not in LOSS_TYPES,
            "vLLM is on": trainer.use_vllm,
            "the loss is overridden": not all(home.startswith(("trl.", "accel_ext.")) for home in homes),
            "the model is not a plain causal language model": not is_plain(trainer) or hf_trl.takes_images(trainer),
            "it has a router's or an entropy term": trainer.aux_loss_enabled or hf_trl.rewards_entropy(trainer),
            "importance_sampling_level is not token": trainer.importance_sampling_level != "token",
            "delta, top_entropy_quantile or off_policy_mask_threshold is set": (
                args.delta is not None or args.top_entropy_quantile < 1 or args.off_policy_mask_threshold is not None
            ),
            "cast_lm_head_to_fp32 or use_liger_kernel is on": args.cast_lm_head_to_fp32 or args.use_liger_kernel,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def why_not_for(self, inputs: Any, count: Count) -> str | None:
        trainer = self._trainer
        is_same = self._settings == (trainer.beta, trainer.temperature, trainer.epsilon_low, trainer.epsilon_high)
        return None if is_same else "beta, the temperature or epsilon was changed during the run"

    def batch(self, inputs: Any, count: Count) -> dict[str, Tensor]:
        trainer, completions, start = self._trainer, inputs["completion_ids"], inputs["prompt_ids"].shape[1]
        counted = inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0
        steps = trainer.current_gradient_accumulation_steps
        tokens = max(float(inputs["num_items_in_batch"]), 1) / trainer.accelerator.num_processes
        sizes = len(completions) * steps, tokens * steps / trainer.args.steps_per_generation
        self._lengths = counted.sum(dim=1)
        batch = {
            "input_ids": torch.cat([inputs["prompt_ids"], completions], dim=1),
            "attention_mask": torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            "labels": F.pad(completions.masked_fill(~counted, IGNORED), (start, 0), value=IGNORED),
            "advantages": inputs["advantages"],
            "scales": row_scales(trainer.loss_type, self._lengths, *sizes, trainer.max_completion_length),
        }
        batch |= {ours: F.pad(inputs[name] * counted, (start, 0)) for ours, name in _SCORES.items() if name in inputs}
        self._rows = (inputs["advantages"] != 0) | bool(trainer.beta)
        self._rows[self._lengths.argmax()] |= ~self._rows.any()  # An update needs a gradient, even if it is zero.
        return {name: value[self._rows] for name, value in batch.items()}

    def factor(self, count: Count) -> float:
        return accumulation_factor(self._trainer, count)

    def note(self, inputs: Any, output: StepOutput) -> Tensor:
        """Log what TRL's `_compute_loss` does. The entropy is that of the rows which were run."""
        sums = output.loss.new_zeros(len(self._lengths), 6)
        sums[:, 0] = self._lengths
        sums[self._rows, 1:] = torch.stack([self._lengths[self._rows], *output.metrics.values()], dim=1)
        lengths, were_run, entropy, kl, low, high = self._trainer.accelerator.gather(sums).cpu().unbind(1)
        tokens, some = lengths.sum().clamp(min=1), lengths > 0
        values = {
            **({"kl": kl.sum() / tokens} if self._trainer.beta else {}),
            "entropy": entropy.sum() / were_run.sum().clamp(min=1),
            "clip_ratio/low_mean": low.sum() / tokens,
            "clip_ratio/high_mean": high.sum() / tokens,
            "clip_ratio/region_mean": (low + high).sum() / tokens,
            "clip_ratio/low_min": min((low / lengths)[some], default=torch.nan),
            "clip_ratio/high_max": max((high / lengths)[some], default=torch.nan),
        }
        hf_trl.record_means(self._trainer, {name: float(value) for name, value in values.items()})
        return output.loss

    def report(self) -> None:
        """Log an update's metrics."""
