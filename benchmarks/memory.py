"""Peak memory of the large cases: counted on fake tensors, and also run on a GPU if there is one that holds them.

python -m benchmarks.memory
"""

import argparse
import gc
from pathlib import Path

import torch

from accel_ext.types import StepStats

from . import results
from .memory_cases import GPT2_2_7B, LLAMA_8B, Case
from .workloads import SHAPES

GIB = 2**30
GOAL_GIB = 27  # for the first case
CASES = {
    "GPT-2 2.7B, 1 x 1024, fp16, compact, checkpointing": Case(GPT2_2_7B, "fp16", "compact"),
    "GPT-2 124M, 60 x 1024, bf16, with accuracy": Case(SHAPES["gpt2"], checkpointing=False, rows=60),
    "GPT-2 2.7B, 1 x 1024, fp16, compact, int8 moments, checkpointing": Case(GPT2_2_7B, "fp16", "compact", "int8"),
    "Llama 3.1 8B, 1 x 1024, bf16, QLoRA of rank 16, checkpointing": Case(LLAMA_8B, lora=True, in_4bit=True),
}


def train(case: Case, device: str) -> StepStats:
    step = case.step(device, compile=device != "cpu", capture=True)
    case.train(step, updates=5)
    return step.stats


def peak_on_gpu(case: Case) -> float | str:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        train(case, "cuda")
    except torch.OutOfMemoryError:
        return "out of memory"
    return round(torch.cuda.max_memory_allocated() / GIB, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    output, device = parser.parse_args().output, "cuda" if torch.cuda.is_available() else "cpu"
    for name, case in CASES.items():
        row = case.planned()
        values = {
            "peak GiB, counted on fake tensors": round(row.total / GIB, 2),
            "largest tensor GiB, counted": round(row.largest_tensor / GIB, 2),
            "peak GiB on a GPU": peak_on_gpu(case) if device == "cuda" else "not measured",
        }
        results.record(output, device, "memory", name, values)
        print(name, values)


if __name__ == "__main__":
    main()
