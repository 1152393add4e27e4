"""Held-out loss with fp32 masters, compact masters and no masters.

A byte-level Llama is pretrained in fp32 on half of Python's reference manual, then fine-tuned on the other half.

python -m benchmarks.quality
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState

from accel_ext import Accelerator, PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.precision.policy import AUTOCAST_DTYPES

from . import results

UPDATES, RATE, TOKENS = 300, 1e-4, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def batches(blocks: torch.Tensor, count: int, rows: int) -> list[dict[str, torch.Tensor]]:
    picks = torch.randint(len(blocks), (count, rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": x, "labels": x} for x in blocks[picks].to(DEVICE)]


def plain_loop(model: Any, data: list[dict[str, torch.Tensor]], rate: float, accumulation: int = 1) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for index, batch in enumerate(data, 1):
        (model(**batch).loss / accumulation).backward()
        if index % accumulation == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def with_masters(model: Any, data: list[Any], precision: str, accumulation: int, layout: Any) -> dict[str, Any]:
    AcceleratorState._reset_state(reset_partial_state=True)
    policy = PrecisionPolicy(master_weights=layout)
    accelerator = Accelerator(
        mixed_precision=precision, gradient_accumulation_steps=accumulation, precision_policy=policy
    )
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, compile=False)
    for batch in data:
        step(batch)
    return accelerator.get_state_dict(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    output = parser.parse_args().output
    text = torch.tensor(list("".join(topics[name] for name in sorted(topics)).encode()))
    first, second = text[: len(text) // TOKENS * TOKENS].view(-1, TOKENS).chunk(2)
    is_held_out = torch.arange(len(second)) % 20 == 0
    held_out = second[is_held_out].to(DEVICE)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    start = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).to(DEVICE)
    plain_loop(start, batches(first, 400, 8), 3e-3)

    @torch.no_grad()
    def score(state: dict[str, Any]) -> float:
        judge = copy.deepcopy(start)
        judge.load_state_dict(state)
        return judge(input_ids=held_out, labels=held_out).loss.item()

    for precision, dtype in AUTOCAST_DTYPES.items():
        for accumulation, rows in ((1, 4), (16, 1)):
            data = batches(second[~is_held_out], UPDATES * accumulation, rows)
            full, compact = (
                score(with_masters(copy.deepcopy(start), data, precision, accumulation, layout))
                for layout in ("fp32", "compact")
            )
            half = score(plain_loop(copy.deepcopy(start).to(dtype), data, RATE, accumulation))
            values = {"before": f"{score(start.state_dict()):.4f}", "fp32 masters": f"{full:.4f}"}
            values |= {
                name: f"{loss:.4f} ({loss / full - 1:+.3%})"
                for name, loss in (("compact", compact), ("pure half", half))
            }
            results.record(output, DEVICE, "quality", f"{precision}, accumulation {accumulation}", values)
            print(precision, accumulation, values, flush=True)


if __name__ == "__main__":
    main()
