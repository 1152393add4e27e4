"""The DPO loss (Rafailov et al., 2023), on the batches of a `PairLoader`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_ext import WeightedLoss
from accel_ext.causal_lm import sequence_logprobs
from accel_ext.causal_lm.unpadding.batches import unpad_for_sums
from accel_ext.data.batch.loader import Batch
from accel_ext.step.context import Promises, promising
from accel_ext.types import LossFunction

METRICS = ("accuracy", "margin", "chosen_reward", "rejected_reward")


def side_logprobs(model: nn.Module, batch: Batch) -> Tensor:
    """The log-probability of each side's replies: the chosen sides, and then the rejected ones."""
    return torch.zeros_like(batch["reference_logprobs"]).index_add(0, batch["sides"], sequence_logprobs(model, batch))


def dpo_loss(
    beta: float = 0.1, label_smoothing: float = 0.0, loss_type: str = "sigmoid", sft_weight: float = 0.0
) -> LossFunction:
    """Return the loss function for `make_step`. It is a mean over pairs, and has each batch go through `unpad`.

    Its metrics are `accuracy`, `margin`, `chosen_reward` and `rejected_reward`. The arguments are the recipe's flags.
    """
    if loss_type not in ("sigmoid", "robust"):
        raise ValueError(f"loss_type must be 'sigmoid' or 'robust', not {loss_type!r}.")
    # The weight of the reversed preference. Robust DPO subtracts what the reversed pairs are expected to add.
    reverse = label_smoothing if loss_type == "sigmoid" else -label_smoothing / (1 - 2 * label_smoothing)

    @promising(
        Promises(
            reads_no_python_state=True,
            compiles_itself=True,
            never_differentiates=True,
            is_finite_without_weight=True,
            prepare_batch=unpad_for_sums,
        )
    )
    def loss(model: nn.Module, batch: Batch) -> WeightedLoss:
        logprobs = side_logprobs(model, batch)  # [2 * pairs]
        chosen, rejected = (beta * (logprobs - batch["reference_logprobs"])).chunk(2)
        margin = chosen - rejected
        losses = -(1 - reverse) * F.logsigmoid(margin) - reverse * F.logsigmoid(-margin)
        if sft_weight:  # Its mean over the update's pairs is the mean over their tokens, however they are dealt out.
            losses = losses - sft_weight * logprobs.chunk(2)[0] / batch["chosen_tokens"]
        pairs = batch["is_pair"].sum()
        values = torch.stack([losses, (chosen > rejected).float(), margin, chosen, rejected])
        mean, *metrics = torch.where(batch["is_pair"], values, 0.0).sum(dim=1) / pairs.clamp(min=1)
        return WeightedLoss(mean, pairs, dict(zip(METRICS, metrics, strict=True)))

    return loss
