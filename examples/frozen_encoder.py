"""A frozen encoder with a trained head, in fp16.

    python examples/frozen_encoder.py

`prepare` stores the encoder's linear layers in fp16, which halves their memory, and keeps the head in fp32. The step
scales the loss, so the loop is the same as in any other precision.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from accel_ext import Accelerator


class Classifier(nn.Module):
    """The encoder stands for a pretrained one."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.LayerNorm(64)).requires_grad_(False)
        self.head = nn.Linear(64, 4)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.encoder(features))


def loss_fn(model: nn.Module, batch: list[Tensor]) -> Tensor:
    features, labels = batch
    return F.cross_entropy(model(features), labels)


def main() -> tuple[Classifier, float]:
    torch.manual_seed(0)
    model = Classifier()
    # Give the optimizer only the weights that train. Any weight that it holds is kept in fp32.
    optimizer = torch.optim.AdamW(model.head.parameters(), lr=1e-2)
    features = torch.randn(3700, 8)
    labels = features[:, :4].argmax(dim=-1)
    loader = DataLoader(TensorDataset(features[500:], labels[500:]), batch_size=32)

    accelerator = Accelerator(mixed_precision="fp16")
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.print(accelerator.precision_report())

    step = accelerator.make_step(loss_fn, model, optimizer)
    for batch in loader:
        step(batch)

    # Validate in fp32 on the first 500 examples, which were held out.
    with accelerator.full_precision(), torch.no_grad():
        guesses = model(features[:500].to(accelerator.device)).argmax(dim=-1).cpu()
    accuracy = (guesses == labels[:500]).float().mean().item()
    accelerator.print(f"Held-out accuracy is {accuracy:.0%}.")
    return model, accuracy


if __name__ == "__main__":
    main()
