"""An ordinary Accelerate training loop, in which only the import of `Accelerator` has changed.

    python examples/stock_loop.py

The model starts in bf16, as most checkpoints do. Stock Accelerate would train it in bf16, where small updates are
lost to rounding. Here `prepare` gives it fp32 master weights.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from accel_ext import Accelerator  # in place of: from accelerate import Accelerator


def main() -> tuple[nn.Module, list[float]]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    # The task is to count: each row is 16 consecutive numbers, modulo 32.
    rows = (torch.randint(32, (320, 1)) + torch.arange(16)) % 32
    loader = DataLoader([{"input_ids": row, "labels": row} for row in rows], batch_size=4)

    accelerator = Accelerator(mixed_precision="bf16")
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    losses = []
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    accelerator.print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
    return model, losses


if __name__ == "__main__":
    main()
