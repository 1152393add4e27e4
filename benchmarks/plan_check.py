"""The memory plan against a real, uncompiled run: the allocator's peak on a GPU, and the resident size on a CPU.

python -m benchmarks.plan_check

On a CPU it needs Linux and glibc.
"""

import argparse
import ctypes
import dataclasses
import gc
import json
import re
from pathlib import Path

import torch

from .memory_cases import Case, llama_like

MIB = 2**20
_MMAP_THRESHOLD = -3  # M_MMAP_THRESHOLD of mallopt


def cases(width: int, layers: int, tokens: int) -> dict[str, Case]:
    dense = llama_like("llama", 8 * width, width, 3 * width, layers, 4, 2)
    experts = dense | {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": width}
    found = {
        "All weights, fp32, no checkpointing": Case(dense, "no", checkpointing=False),
        "All weights, bf16, compact masters, int8 moments": Case(dense, "bf16", "compact", "int8"),
        "Experts, all weights, fp32, no checkpointing": Case(experts, "no", checkpointing=False),
        "QLoRA, bf16": Case(dense, lora=True, in_4bit=True),
        "QLoRA, fp32, with experts that stay in fp32": Case(experts, "no", lora=True, in_4bit=True),
    }
    return {name: dataclasses.replace(case, tokens=tokens) for name, case in found.items()}


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def _in_use(device: str) -> int:
    """Also starts the peak afresh."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def measured(case: Case, device: str) -> int:
    """The peak of a second update, above what the process held before it made the model."""
    if device == "cpu":  # otherwise malloc keeps freed tensors, up to about as much again
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 14)
    # A first run pages in the libraries' code, and makes their workspaces.
    first = dataclasses.replace(case, shape=case.shape | {"num_hidden_layers": 1})
    first.train(first.step(device, compile=False, capture=False), updates=1)
    before = _in_use(device)
    step = case.step(device, compile=False, capture=False)
    case.train(step, updates=1)
    _in_use(device)
    case.train(step, updates=1)
    return (torch.cuda.max_memory_allocated() if device == "cuda" else resident("VmHWM")) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--only", default="", help="run the cases whose names match this regular expression")
    options = parser.parse_args()
    for name, case in cases(options.width, options.layers, options.tokens).items():
        if re.search(options.only, name):
            sizes = {"measured": measured(case, options.device), "planned": case.planned(options.device).total}
            print(json.dumps({"case": name} | {f"{k} MiB": round(v / MIB, 1) for k, v in sizes.items()}), flush=True)


if __name__ == "__main__":
    main()
