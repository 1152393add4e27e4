"""A loop that decides for itself when to update: as soon as it has seen enough tokens.

    python examples/token_budget.py

`step(batch)` updates after a fixed number of micro-batches. This loop calls the step's two phases, `accumulate` and
`update`, separately. It is written for one process: with several, all must update at the same time.
"""

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from accel_ext import Accelerator
from accel_ext.causal_lm import causal_lm_loss

TOKENS_PER_UPDATE = 64
MOST_MICRO_BATCHES = 8


def counting_batch() -> dict[str, Tensor]:
    """Two rows of 4 to 32 consecutive numbers, modulo 32."""
    rows = (torch.randint(32, (2, 1)) + torch.arange(int(torch.randint(4, 33, ())))) % 32
    return {"input_ids": rows, "labels": rows}


def main() -> tuple[list[float], list[int]]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    # When the loop calls the phases itself, `gradient_accumulation_steps` is only an upper limit.
    accelerator = Accelerator(gradient_accumulation_steps=MOST_MICRO_BATCHES)
    model, optimizer = accelerator.prepare(model, optimizer)
    # The batches have many shapes, and each shape would need a graph of its own.
    step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, capture=False)

    losses, window_sizes = [], []
    for _ in range(30):
        tokens = micro_batches = 0
        while tokens < TOKENS_PER_UPDATE:
            batch = counting_batch()
            output = step.accumulate(batch)
            tokens += batch["input_ids"].numel()
            micro_batches += 1
        grad_norm, skipped = step.update()
        losses.append(output.loss.item())
        window_sizes.append(micro_batches)
        outcome = "skipped" if skipped else f"gradient norm {grad_norm:.2f}"
        accelerator.print(f"{tokens} tokens in {micro_batches} micro-batches: loss {output.loss:.2f}, {outcome}")
    return losses, window_sizes


if __name__ == "__main__":
    main()
