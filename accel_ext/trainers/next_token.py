"""The loss of `Trainer` and `SFTTrainer` for a causal language model, without the padding and without the logits."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.loss.loss_utils import ForCausalLMLoss

from accel_ext._private import hf_trl
from accel_ext._swap import swapped
from accel_ext.causal_lm.loss import causal_lm_loss, next_token_loss
from accel_ext.causal_lm.model.calling import inspect_model
from accel_ext.causal_lm.model.capabilities import last_capabilities
from accel_ext.causal_lm.model.probe import leaving_no_trace
from accel_ext.causal_lm.unpadding.batches import unpad_keeping
from accel_ext.check.sample import IGNORED, OFFSETS, TOKEN_TYPES
from accel_ext.step.context import as_the_chunked_loss, promises_of, promising
from accel_ext.types import StepOutput, WeightedLoss

from . import neftune, overrides
from .compute_loss import Count, accumulation_factor

_DIVISOR = "loss_divisor"
_UNDERSTOOD = {"input_ids", "labels", "attention_mask", "position_ids", *TOKEN_TYPES}


def why_not_next_token(trainer: Trainer) -> str | None:
    """Why the trainer's loss may be something else than the cross-entropy of the labels."""
    home = overrides.home_of(trainer, "compute_loss")
    if home not in (overrides.TRANSFORMERS, overrides.TRL_SFT):
        return f"{home or 'the trainer'} has a compute_loss of its own"
    if name := overrides.first_overridden(trainer, ("compute_loss_context_manager", "autocast_smart_context_manager")):
        return f"{name} is overridden"
    if trainer.compute_loss_func is not None:
        return "there is a compute_loss_func"
    if trainer.label_smoother is not None:
        return "label smoothing needs the logits"
    if home == overrides.TRL_SFT:
        if trainer.args.loss_type != "nll":
            return f"loss_type is {trainer.args.loss_type}"
        if trainer.aux_loss_enabled:
            return "TRL adds a router's loss in its own way"
        if hf_trl.reads_images(trainer):
            return "the data has images"
    if not is_causal_lm(trainer.model):
        return "the model's loss is not transformers' loss for causal language models"
    if not overrides.has_the_librarys_forward(trainer.model):
        return "the model has a forward of its own"
    model = inspect_model(trainer.model)
    if model.inner is None:
        return "the model has a learnt prompt, or no output embeddings"
    return model.capabilities.why_not_chunked or None


def is_causal_lm(model: Any) -> bool:
    """Whether its class and config are a causal language model's. Other models are not run on made-up tokens."""
    inner = overrides.base_model(model)
    if not getattr(inner, "can_generate", bool)() or inner.config.is_encoder_decoder:
        return False
    return inner.loss_function is ForCausalLMLoss


def _has_packed_rows(positions: Tensor, mask: Tensor) -> bool:
    return bool(((positions == 0) & mask.bool()).sum(dim=1).max() > 1)


def _loss(with_entropy: bool, model: nn.Module, batch: Mapping[str, Any]) -> WeightedLoss:
    known = inspect_model(model)
    embedding = known.inner.get_input_embeddings()
    with neftune.own_noise_off(embedding):
        batch = known.shortened(batch)  # the noise too
    with neftune.adding(embedding, batch.get(neftune.NOISE)):
        result = next_token_loss(known, batch, batch.get(_DIVISOR), with_entropy)
    assert isinstance(result.weight, Tensor)
    counts = {"labels": result.weight, "divisor": batch.get(_DIVISOR, result.weight)}
    return WeightedLoss(result.loss, None, result.metrics | counts)


def _unpadded(model: nn.Module, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    with neftune.own_noise_off(inspect_model(model).inner.get_input_embeddings()):
        return unpad_keeping((_DIVISOR, neftune.NOISE), model, batch)


class NextTokenLoss:
    """Stands in for the `compute_loss` of `Trainer` or `SFTTrainer`, and logs what that would log."""

    is_the_librarys = True
    moves_batches = True  # the step unpads them on the host first

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._model = trainer, inspect_model(trainer.model)
        self._is_trls = overrides.home_of(trainer, "compute_loss") == overrides.TRL_SFT
        self._embedding = self._model.inner.get_input_embeddings()
        self._has_been_compared = False
        self._tallies: list[Tensor] = []
        self._tokens: list[Tensor] = []
        promises = promises_of(causal_lm_loss)._replace(prepare_batch=_unpadded)
        self.function = as_the_chunked_loss(promising(promises)(functools.partial(_loss, self._is_trls)))

    def why_not_for(self, inputs: Any, count: Count) -> str | None:
        """Why this batch could get another loss from the trainer's own `compute_loss`."""
        if reason := why_not_next_token(self._trainer):  # a callback may have changed the trainer
            return reason
        if not isinstance(inputs, Mapping) or not all(name in inputs for name in ("input_ids", "labels")):
            return "the batches have no input_ids or no labels"
        positions, mask, ids = inputs.get("position_ids"), inputs.get("attention_mask"), inputs["input_ids"]
        if others := sorted(inputs.keys() - _UNDERSTOOD - set(() if positions is None else OFFSETS)):
            return f"the batches have {', '.join(others)}"
        if ids.ndim != 2 or any(getattr(inputs[name], "shape", None) != ids.shape for name in inputs.keys() - OFFSETS):
            return "the batches do not have one value for each token"
        capabilities, is_packed = last_capabilities(self._model.root), positions is not None and mask is None
        # TRL's `compute_loss` talks to the other processes, so what one batch happens to hold must not decide the way.
        in_unison = self._is_trls and self._trainer.accelerator.num_processes > 1
        longest = math.inf if in_unison else ids.shape[1]
        if is_packed and not (capabilities.separates_documents and longest <= capabilities.longest_packed_row):
            return "the model needs more than position_ids to keep packed examples apart"
        if positions is not None and mask is not None and (in_unison or _has_packed_rows(positions, mask)):
            return "the batches may be packed, and have an attention_mask too"
        if not self._has_been_compared and not self._agrees(is_packed, count):
            return "on a few made-up tokens, its result is not the plain cross-entropy"
        self._has_been_compared = True
        return None

    def _agrees(self, is_packed: bool, count: Count) -> bool:
        """Whether the two losses agree on made-up tokens. Some models ignore `num_items_in_batch`, for one."""
        trainer, device = self._trainer, self._model.device
        places = torch.arange(8, device=device)[None]
        ids = (places * 7 + 5) % self._model.inner.config.get_text_config().vocab_size
        inputs = {"input_ids": ids, "labels": ids.masked_fill(places == 4, IGNORED)}
        inputs |= {"position_ids": places % 4} if is_packed else {"attention_mask": torch.ones_like(ids)}
        count = None if count is None else torch.full((), 20, device=device)
        with leaving_no_trace(trainer.model, device), swapped(hf_trl.trl_metrics_set_aside(trainer)):
            theirs = trainer.compute_loss(trainer.model, dict(inputs), num_items_in_batch=count)
            with trainer.accelerator.autocast():
                ours = self.function(trainer.model, inputs | self._divisor(count)).loss * self._processes(count)
        return bool(torch.isclose(ours.float(), theirs.float(), rtol=3e-2 if self._model.in_half else 1e-4))

    def _uses(self, count: Count) -> bool:
        return count is not None and (self._is_trls or self._trainer.model_accepts_loss_kwargs)

    def _divisor(self, count: Count) -> dict[str, Tensor]:
        return {_DIVISOR: torch.as_tensor(count, dtype=torch.float32)} if self._uses(count) else {}

    def _processes(self, count: Count) -> int:
        """The count then covers every process, so the trainer undoes the averaging of their gradients."""
        covers_all = self._uses(count) and self._trainer.args.average_tokens_across_devices
        return self._trainer.accelerator.num_processes if covers_all else 1

    def batch(self, inputs: Mapping[str, Any], count: Count) -> Mapping[str, Any]:
        batch = {name: value for name, value in inputs.items() if name not in OFFSETS}
        return batch | neftune.draw_noise(self._embedding, inputs["input_ids"]) | self._divisor(count)

    def factor(self, count: Count) -> float:
        return self._processes(count) * accumulation_factor(self._trainer, count)

    def note(self, inputs: Mapping[str, Any], output: StepOutput) -> Tensor:
        """Take note of a micro-batch, and return the loss that `compute_loss` would have given."""
        metrics = output.metrics
        if not self._is_trls:
            return torch.where(metrics["divisor"] > 0, output.loss, torch.nan)  # which the logs then leave out
        # TRL reads these from the device at once. Ours wait for the update.
        mask = inputs.get("attention_mask")
        self._tokens.append(torch.tensor(inputs["input_ids"].numel()) if mask is None else mask.sum())
        self._tallies.append(torch.stack([metrics[name].float() for name in ("labels", "correct", "entropy")]))
        return output.loss

    def report(self) -> None:
        """Log an update's metrics, as TRL does."""
        if not self._tallies:
            return
        tallies = torch.stack(self._tallies)
        tokens = torch.stack([count.to(tallies) for count in self._tokens])
        self._tallies, self._tokens = [], []
        # One row for each process, as in TRL, so that an epoch's last window leaves out the same ones.
        totals = self._trainer.accelerator.gather_for_metrics(torch.column_stack([tallies, tokens])[None]).sum(dim=0)
        for labels, correct, entropy, seen in totals.tolist():
            means = {"entropy": entropy / max(labels, 1), "mean_token_accuracy": correct / max(labels, 1)}
            hf_trl.record_trl_metrics(self._trainer, round(seen), **means)
