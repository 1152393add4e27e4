"""The loss of group relative policy optimisation (Shao et al., 2024), in the forms that TRL has."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_ext.causal_lm.head.intercept import plain_projection
from accel_ext.causal_lm.logprobs import at_temperature, token_logprobs, token_statistics
from accel_ext.causal_lm.model.calling import inspect_for_batch
from accel_ext.causal_lm.unpadding.batches import unpad
from accel_ext.check.sample import IGNORED
from accel_ext.step.context import Promises, promising
from accel_ext.types import LossFunction, WeightedLoss

LOSS_TYPES = ("dapo", "grpo", "dr_grpo")


def row_scales(loss_type: str, lengths: Tensor, rows: float, tokens: float, most_tokens: int) -> Tensor:
    """What each token of a completion counts for, in an update of so many `rows` and `tokens`."""
    if loss_type == "grpo":
        return 1 / (lengths.clamp(min=1) * rows)
    return torch.full(lengths.shape, 1 / (tokens if loss_type == "dapo" else rows * most_tokens), device=lengths.device)


def _logprobs_and_entropy(model: nn.Module, batch: Mapping[str, Any], temperature: float) -> tuple[Tensor, Tensor]:
    """Where the head cannot give the entropy, each sample's own surprise estimates it."""
    known = inspect_for_batch(model, batch, "grpo_loss")
    if (
        known.inner is not None
        and plain_projection(known.inner.get_output_embeddings())
        and known.takes_over_the_head()
    ):
        found = token_statistics(at_temperature(known, temperature), batch, describes=True)
        return found["log_probs"], found["entropy"]
    logprobs = token_logprobs(model, batch, temperature)
    return logprobs, -logprobs.detach()


def grpo_loss(
    beta: float = 0.0,
    temperature: float = 1.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    corrects_kl: bool = True,
) -> LossFunction:
    """Return the loss function for `make_step`. It has each batch go through `unpad`, so a group's prompt runs once.

    Beside `input_ids`, `attention_mask` and `labels`, a batch has `advantages` and `scales`, with a number for each
    row. The loss is the sum of each label's term times its row's scale. `old_logprobs`, in the shape of the labels,
    are those of the policy that sampled them, if it was another. With `beta`, so are `reference_logprobs`.

    The metrics `entropy`, `kl`, `clipped_low` and `clipped_high` are sums over each row's labels. `corrects_kl` is
    TRL's `use_bias_correction_kl`.
    """
    lowest, highest = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)

    @promising(
        Promises(
            reads_no_python_state=True,
            compiles_itself=True,
            never_differentiates=True,
            is_finite_without_weight=True,
            prepare_batch=unpad,
        )
    )
    def loss(model: nn.Module, batch: Mapping[str, Any]) -> WeightedLoss:
        logprobs, entropy = _logprobs_and_entropy(model, batch, temperature)
        advantages, counted = batch["advantages"][:, None], F.pad(batch["labels"][:, 1:] != IGNORED, (1, 0))
        ratio = (logprobs - batch.get("old_logprobs", logprobs.detach())).exp()
        terms = -torch.minimum(ratio * advantages, ratio.clamp(lowest, highest) * advantages)
        kl = torch.zeros_like(terms)
        if beta:
            gap = batch["reference_logprobs"] - logprobs
            kl = (gap.exp() - gap - 1) * (ratio if corrects_kl else 1)
            terms = terms + beta * kl
        # Elsewhere a term is a constant. It is taken away and not masked, as a check may put its own labels there.
        terms = terms - torch.where(counted, 0.0, terms.detach())
        low, high = (ratio < lowest) & (advantages < 0), (ratio > highest) & (advantages > 0)
        sums = (torch.stack([entropy, kl.detach(), low.float(), high.float()]) * counted).sum(dim=2)
        metrics = dict(zip(("entropy", "kl", "clipped_low", "clipped_high"), sums, strict=True))
        return WeightedLoss((terms * batch["scales"][:, None]).sum(), metrics=metrics)

    return loss
