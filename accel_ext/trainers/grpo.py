"""TRL's `GRPOTrainer`."""

import time
from typing import Any

import torch
import torch.nn.functional as F
import trl
from torch import Tensor, nn

from accel_ext._private import hf_trl
from accel_ext.causal_lm.logprobs import token_logprobs
from accel_ext.causal_lm.rewards.sampler import Sampler
from accel_ext.causal_lm.unpadding.batches import unpad
from accel_ext.check.sample import IGNORED

from . import grpo_loss
from .compute_loss import Count
from .mixin import StepMixin


class GRPOTrainer(StepMixin, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with fp32 master weights, and each prompt run once for its group in sampling and in training.

    ```python
    from accel_ext.trainers import GRPOTrainer

    GRPOTrainer(model, reward_funcs=[reward], args=args, train_dataset=prompts).train()
    ```

    It takes every stock argument, and the keywords of `StepMixin`. With a setting that our sampler or our loss lacks,
    that part is TRL's own, and a warning says so once.
    """

    _accel_ext_loss = grpo_loss.GRPOLoss
    _accel_ext_sampler: Sampler | None = None
    _accel_ext_why_not_sampled = ""

    def _why_not_our_sampler(self, images: Any) -> str:
        args = self.args
        reasons = {
            "vLLM or continuous batching is on": self.use_vllm or self.use_transformers_continuous_batching,
            "the prompts have images": images is not None or hf_trl.takes_images(self),
            "top_p, top_k, min_p or repetition_penalty is set": (
                args.top_p < 1 or args.top_k or args.min_p or args.repetition_penalty != 1
            ),
            "generation_kwargs or cache_implementation is set": args.generation_kwargs or args.cache_implementation,
            "another engine holds the weights": self.is_deepspeed_enabled
            or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2),
            "the model is not a plain causal language model": not grpo_loss.is_plain(self),
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> Any:
        if reason := self._why_not_our_sampler(images):
            if not self._accel_ext_why_not_sampled:
                self._accel_ext_driver.tell(f"Completions are sampled by TRL's own code, because {reason}.")
            self._accel_ext_why_not_sampled = reason
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        driver = self._accel_ext_driver
        sampler = self._accel_ext_sampler = Sampler(self.model, self.eos_token_ids, self.temperature, driver.capture)
        most = self.max_completion_length or self.model.config.get_text_config().max_position_embeddings
        draws = torch.rand(len(prompt_ids), most, dtype=torch.float64)
        return sampler.sample(prompt_ids, draws), None, None

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, kept: int, *args: Any, **kwargs: Any
    ) -> Any:
        """The scores of the reference and of the sampling policy, without the padding."""
        if self._accel_ext_driver.step is None or torch.is_grad_enabled() or kwargs.get("compute_entropy"):
            return super()._get_per_token_logps_and_entropies(model, input_ids, attention_mask, kept, *args, **kwargs)
        labels = F.pad(
            input_ids.masked_fill(attention_mask == 0, IGNORED)[:, -kept:],
            (input_ids.shape[1] - kept, 0),
            value=IGNORED,
        )
        size, scores = next(iter(args), kwargs.get("batch_size")) or len(input_ids), []
        for ids, mask, targets in zip(*(x.split(size) for x in (input_ids, attention_mask, labels)), strict=True):
            batch = unpad(model, {"input_ids": ids, "attention_mask": mask, "labels": targets})
            with self.accelerator.autocast():
                scores.append(token_logprobs(model, batch, self.temperature)[:, -kept:])
        return torch.cat(scores), None, None

    def _accumulate(self, model: nn.Module, inputs: Any, count: Count) -> Tensor:
        """With a step, this keeps the count and the clock that TRL's `training_step` would."""
        began, loss = time.perf_counter(), super()._accumulate(model, inputs, count)
        if self._accel_ext_driver.step is not None:
            self._step += 1
            self._current_train_step_time += time.perf_counter() - began
            if self._step % self.current_gradient_accumulation_steps == 0:
                self._metrics["train"]["step_time"].append(self._current_train_step_time)
                self._current_train_step_time = 0.0
        return loss
