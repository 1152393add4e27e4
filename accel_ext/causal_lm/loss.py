"""The next-token loss."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_ext.check.sample import IGNORED
from accel_ext.step.context import Promises, as_the_chunked_loss, promising
from accel_ext.types import WeightedLoss

from .head import chunked
from .head.chunked import Head
from .model.calling import Model, all_targets, inspect_for_batch, inspect_model, targets_of
from .unpadding.batches import for_the_model, unpad_for_the_loss


def supports_packing(model: nn.Module, tokens: int | None = None) -> bool:
    """Whether each document in a row, told apart by `position_ids`, gets the result that it would have alone.

    The answer is for rows of `tokens` tokens, or by default for rows of any length.
    """
    capabilities = inspect_model(model).capabilities
    return capabilities.separates_documents and (tokens or math.inf) <= capabilities.longest_packed_row


@as_the_chunked_loss
@promising(
    Promises(
        reads_no_python_state=True,
        compiles_itself=True,
        never_differentiates=True,
        is_finite_without_weight=True,
        prepare_batch=unpad_for_the_loss,
    )
)
@torch.compiler.disable  # it compiles its own kernels when a step does
def causal_lm_loss(model: nn.Module, batch: Mapping[str, Any]) -> WeightedLoss:
    """The mean next-token cross-entropy of any causal language model, without ever holding all the logits.

    `batch` has `input_ids` and `labels` (unshifted, -100 to ignore), and may have `attention_mask` and
    `position_ids`. Positions that restart at 0 mark packed documents. The weight is the number of label tokens; the
    metrics are `accuracy` and `correct`. As a step's loss, it has each batch go through `unpad` first.
    """
    known = inspect_for_batch(model, batch, "causal_lm_loss")
    if (count := batch.get("num_items_in_batch")) is None or "num_items_in_batch" not in known.arguments:
        return next_token_loss(known, batch)
    divisor = count.float() if isinstance(count, Tensor) else torch.full((), float(count), device=known.device)
    return replace(next_token_loss(known, batch, divisor), weight=divisor)


def next_token_loss(
    known: Model, batch: Mapping[str, Any], divisor: Tensor | None = None, entropy: bool = False
) -> WeightedLoss:
    """Compute `causal_lm_loss` for a model that has been probed.

    `divisor` replaces the number of labels in the mean, and `entropy` adds the predictions' sum to the metrics.
    """
    batch, is_chunked = known.shortened(for_the_model(known, batch)), known.takes_over_the_head()
    targets = targets_of(batch) if is_chunked else all_targets(batch)
    weight = batch.get("label_counts", targets != IGNORED).sum()
    count, metrics = weight.clamp(min=1).float(), {}
    whole = count if divisor is None else torch.where(divisor > 0, divisor, 1.0)
    if not is_chunked:
        logits, own = known.whole_logits(batch)
        loss = F.cross_entropy(logits.float(), targets) if own is None else own
        if divisor is not None:  # a term that the model adds is not divided
            mean = loss if known.capabilities.only_labels_count else F.cross_entropy(logits.float(), targets)
            loss = mean * (count / whole) + (loss - mean)
        loss, correct = torch.where(weight > 0, loss, 0.0), (logits.argmax(dim=1) == targets).sum()
        if entropy:
            of_tokens = torch.distributions.Categorical(logits=logits.detach().float(), validate_args=False).entropy()
            metrics["entropy"] = (of_tokens * (targets != IGNORED)).sum()
    else:
        guesses = []

        def mean_loss(hidden: Tensor, head: Head) -> Tensor:
            loss, correct = chunked.mean_loss(hidden, head, targets.to(hidden.device), whole.to(hidden.device), entropy)
            guesses.append(correct)
            return loss

        loss, correct = known.with_head_replaced(batch, mean_loss), guesses[0]
        if entropy:
            correct, metrics["entropy"] = correct.unbind()
    return WeightedLoss(loss, weight, {"accuracy": correct / count, "correct": correct, **metrics})
