"""`make_step` with a loss of your own: a classifier, some of whose examples have no label.

    python examples/own_loss.py

The step does the backward pass, accumulation, clipping, the update and the schedule. After a few calls it is
replayed as a graph, without running the Python of `loss_fn`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from accel_ext import Accelerator, Step, StepOutput, WeightedLoss

NO_LABEL = -100


def loss_fn(model: nn.Module, batch: list[Tensor]) -> WeightedLoss:
    """Every value stays a tensor. A call of `.item()` or an `if` on a tensor could not be captured."""
    features, labels = batch
    logits = model(features)
    loss = F.cross_entropy(logits, labels, ignore_index=NO_LABEL, label_smoothing=0.05)
    # The loss is a mean over the labelled examples. Given their number, the step makes each one count the same,
    # however they are spread over the micro-batches.
    labelled = (labels != NO_LABEL).sum()
    accuracy = (logits.argmax(dim=-1) == labels).sum() / labelled.clamp(min=1)
    return WeightedLoss(loss, weight=labelled, metrics={"accuracy": accuracy})


def main() -> tuple[Step, list[StepOutput]]:
    torch.manual_seed(0)
    features = torch.randn(6400, 8)
    labels = features[:, :4].argmax(dim=-1).masked_fill(torch.rand(6400) < 0.3, NO_LABEL)
    loader = DataLoader(TensorDataset(features, labels), batch_size=64)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=len(loader) // 2)

    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    step = accelerator.make_step(loss_fn, model, optimizer, scheduler, max_grad_norm=1.0, capture=True)

    outputs = [step(batch) for batch in loader]

    first, last = outputs[0].metrics["accuracy"], outputs[-1].metrics["accuracy"]
    accelerator.print(f"Accuracy went from {first:.0%} to {last:.0%}.")
    accelerator.print(step.explain())
    return step, outputs


if __name__ == "__main__":
    main()
