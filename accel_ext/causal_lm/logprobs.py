"""Log-probabilities of the labels, from which weighted losses, DPO and policy gradients are a few lines."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_ext._private import torch_dynamo
from accel_ext.capture.inputs import ragged_length
from accel_ext.check import sample

from .attention import masks
from .head import chunked
from .head.chunked import Head, LogitRule
from .model.calling import Model, all_targets, inspect_for_batch, targets_of
from .unpadding.batches import for_the_model


@torch.compiler.disable  # it compiles its own kernels when a step does
def token_logprobs(model: nn.Module, batch: Mapping[str, Any], temperature: float = 1.0) -> Tensor:
    """The log-probability of each label given the tokens before it: fp32, in the shape of `batch["labels"]`.

    It is 0 where the label is -100, and in the first column. It is differentiable, never holds all the logits, and
    reads nothing from the device. The batch is as for `causal_lm_loss`. The logits are divided by `temperature`.

    ```python
    def weighted_loss(model, batch):
        total = batch["token_weights"].sum()
        return WeightedLoss(-(token_logprobs(model, batch) * batch["token_weights"]).sum() / total, total)
    ```
    """
    known = at_temperature(inspect_for_batch(model, batch, "token_logprobs"), temperature)
    inner = for_the_model(known, batch)
    return _in_rows(_of_labels(known, inner), inner, batch)


def at_temperature(model: Model, temperature: float) -> Model:
    """The same model, with its logits divided by `temperature`."""
    if temperature == 1:
        return model
    if rule := model.capabilities.rule:
        rule = LogitRule(rule.multiplier / temperature, rule.softcap and rule.softcap / temperature)
    return model._replace(capabilities=replace(model.capabilities, rule=rule), temperature=temperature)


@torch.compiler.disable
def token_statistics(model: Model, batch: Mapping[str, Any], describes: bool) -> dict[str, Tensor]:
    """Return `token_logprobs` as `log_probs`, and with `describes` the `chunked.STATISTICS` in the same shape.

    The model's head must be a plain linear layer that can be chunked.
    """
    inner = for_the_model(model, batch)
    columns = zip(("log_probs", *chunked.STATISTICS), _in_chunks(model, inner, describes), strict=False)
    return {name: _in_rows(values, inner, batch) for name, values in columns}


def _in_rows(values: Tensor, inner: Mapping[str, Any], batch: Mapping[str, Any]) -> Tensor:
    """Move values from the tokens that the model ran on to their places in the user's batch."""
    if (origins := inner.get("origins")) is not None:  # filler lands in the first column, and is 0
        values = torch.zeros_like(batch["labels"], dtype=values.dtype).index_put(origins.unbind(), values.flatten())
    if ragged_length(batch) is not None:
        torch_dynamo.mark_length_dynamic(values, batch["labels"].shape[1])
    return values


def _of_labels(model: Model, batch: Mapping[str, Any]) -> Tensor:
    """`token_logprobs`, of the batch that the model runs on."""
    if model.takes_over_the_head():
        return _in_chunks(model, batch, describes=False)[0]
    if (index := model.needed_tokens(batch)) is not None:
        return _of_every_logit(model, batch, index)
    logits = model.whole_logits(batch)[0].float()
    return _at_the_labels(-F.cross_entropy(logits, all_targets(batch), reduction="none"), batch)


def _at_the_labels(values: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """Move each value from the position that predicts a label to that label's own."""
    values = values.view(batch["labels"].shape)
    return values if batch.get("shift_labels") is not None else F.pad(values[:, :-1], (1, 0))


def _in_chunks(model: Model, batch: Mapping[str, Any], describes: bool) -> list[Tensor]:
    targets, found = targets_of(batch), []

    def keep(hidden: Tensor, head: Head) -> Tensor:
        found.extend(chunked.logprobs(hidden, head, targets.to(hidden.device), describes))
        return found[0][:0].sum()

    # DDP and FSDP2 learn that backward has begun from the gradient of the model's own output.
    found[0] = 0 * model.with_head_replaced(batch, keep) + found[0]
    found = [values.to(targets.device) for values in found]
    if (slots := batch.get("label_slots")) is not None:
        return [F.pad(values, (0, 1)).index_select(0, slots)[None] for values in found]
    if (places := batch.get("label_places")) is not None:
        found = [values.new_zeros(batch["labels"].numel()).index_add(0, places, values) for values in found]
    return [_at_the_labels(values, batch) for values in found]


def _of_every_logit(model: Model, batch: Mapping[str, Any], index: tuple[Tensor, Tensor]) -> Tensor:
    """`token_logprobs` from the plain model, which runs only the tokens at `index`."""
    short = sample.cut(batch, index)
    values = -F.cross_entropy(model.whole_logits(short)[0].float(), all_targets(short), reduction="none")
    result = values.new_zeros(batch["labels"].shape)
    result[index] = F.pad(values.view(short["labels"].shape)[:, :-1], (1, 0))
    return result


@torch.compiler.disable
def sequence_logprobs(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """The sum of `token_logprobs` for each example, in the examples' order, with or without `unpad`.

    Each row is an example. In a packed batch with no `attention_mask`, each document is one; unless such a batch has
    been through `unpad`, their number is read from the device.

    ```python
    def dpo_loss(model, batch):  # the chosen replies come first, and then the rejected ones
        chosen, rejected = (sequence_logprobs(model, batch) - batch["reference_logprobs"]).chunk(2)
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()
    ```
    """
    known = inspect_for_batch(model, batch, "sequence_logprobs")
    inner = for_the_model(known, batch)
    values, ends = _of_labels(known, inner), _example_ends(inner)
    return values.sum(dim=1) if ends is None else _sums(values.flatten(), ends)


def _example_ends(batch: Mapping[str, Any]) -> Tensor | None:
    """Return where each example ends among all the positions, or `None` if each row is one example."""
    if "example_ends" in batch or batch.get("attention_mask") is not None:
        return batch.get("example_ends")
    if (positions := batch.get("position_ids")) is not None:
        documents = masks.documents_of(positions.expand_as(batch["labels"]), None)
    elif (offsets := batch.get("cu_seq_lens_q")) is not None:
        return offsets[1:].long()
    elif batch.get("seq_idx") is not None:
        documents = batch["seq_idx"]
    else:
        return None
    return F.pad(documents.diff() != 0, (0, 1), value=True).flatten().nonzero().squeeze(1) + 1


def _sums(values: Tensor, ends: Tensor) -> Tensor:
    """Sum `values` between the `ends`.

    Running sums in fp64 lose nothing that fp32 would keep, and unlike atomic adds give the same bits each time.

    A value that is not finite would spoil every later sum, so those are added apart, where the order does not matter.
    """
    device = torch.device("cpu") if values.device.type == "mps" else values.device  # MPS has no fp64
    is_finite, places = values.isfinite(), torch.arange(len(values), device=values.device)
    running = F.pad(torch.where(is_finite, values, 0.0).to(device).double().cumsum(dim=0), (1, 0))
    sums = running[F.pad(ends.to(device), (1, 0))].diff().float().to(values.device)
    examples = torch.searchsorted(ends, places, right=True).clamp(max=len(ends) - 1)
    return sums.index_add(0, examples, torch.where(is_finite, 0.0, values))
