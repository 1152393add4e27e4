"""Log-probabilities of the labels, from which weighted losses, DPO and policy gradients are a few lines."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _compat
from ..capture.inputs import Ragged
from ..check import sample
from . import attention, chunked
from .calling import Model, all_targets, checked, targets_of
from .chunked import Head


@torch.compiler.disable  # it compiles its own kernels when a step does
def token_logprobs(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """The log-probability of each label given the tokens before it: fp32, in the shape of `batch["labels"]`.

    It is 0 where the label is -100, and in the first column. It is differentiable, never holds all the logits, and
    reads nothing from the device. The batch is as for `causal_lm_loss`.

    ```python
    def weighted_loss(model, batch):
        total = batch["token_weights"].sum()
        return WeightedLoss(-(token_logprobs(model, batch) * batch["token_weights"]).sum() / total, total)
    ```
    """
    known, shape = checked(model, batch, "token_logprobs"), batch["labels"].shape
    batch, given = known.sampled(batch), batch
    if not known.takes_over_the_head():
        if (index := known.needed_tokens(batch)) is not None:
            return _of_every_logit(known, batch, index)
        values = -F.cross_entropy(known.whole_logits(batch)[0].float(), all_targets(batch), reduction="none")
    else:
        (targets, covers_all), found = targets_of(batch), []

        def keep(hidden: Tensor, head: Head) -> Tensor:
            found.append(chunked.logprobs(hidden, head, targets.to(hidden.device)))
            return found[0][:0].sum()

        # DDP and FSDP2 learn that backward has begun from the gradient of the model's own output.
        values = (0 * known.with_head_replaced(batch, keep) + found[0]).to(targets.device)
        if covers_all is not None:
            values = values * torch.where(covers_all, 1.0, torch.nan)  # as in `causal_lm_loss`
            values = values.new_zeros(shape.numel()).index_add(0, batch["label_places"], values)
    result = F.pad(values.view(shape)[:, :-1], (1, 0))
    if isinstance(given, Ragged):
        _compat.mark_length_dynamic(result, given.length)
    return result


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

    Each row is an example. In a batch with `position_ids` and no `attention_mask`, each packed document is one; unless
    such a batch has been through `unpad`, their number is read from the device.

    ```python
    def dpo_loss(model, batch):  # the chosen replies come first, and then the rejected ones
        chosen, rejected = (sequence_logprobs(model, batch) - batch["reference_logprobs"]).chunk(2)
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()
    ```
    """
    values = token_logprobs(model, batch)
    if (ends := batch.get("example_ends")) is None:
        if batch.get("position_ids") is None or batch.get("attention_mask") is not None:
            return values.sum(dim=1)
        documents = attention.documents_of(batch["position_ids"].expand_as(values), None)
        ends = F.pad(documents.diff() != 0, (0, 1), value=True).flatten().nonzero().squeeze(1) + 1
    # Running sums in fp64 lose nothing that fp32 would keep, and unlike atomic adds they give the same bits each time.
    device = torch.device("cpu") if values.device.type == "mps" else values.device  # MPS has no fp64
    running = F.pad(values.flatten().to(device).double().cumsum(dim=0), (1, 0))
    return running[F.pad(ends.to(device), (1, 0))].diff().float().to(values.device)
