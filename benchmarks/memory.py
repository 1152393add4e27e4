"""Peak memory of the two large cases: run on a GPU if there is one, and otherwise counted on fake tensors.

python -m benchmarks.memory
"""

import argparse
import gc
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin

from accel_ext import Accelerator, PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, plan_memory
from accel_ext.step.types import StepStats

from . import results
from .workloads import Workload

GIB = 2**30
GOAL_GIB = 27  # for the first case
CASES = {
    "GPT-2 2.7B, 1 x 1024, fp16, compact, checkpointing": (Workload("gpt2-2.7b", 1, 1024, "fp16", 2), "compact", True),
    "GPT-2 124M, 60 x 1024, bf16, with accuracy": (Workload("gpt2", 60, 1024, "bf16", 2), "fp32", False),
}


def train(work: Workload, layout: str, checkpointing: bool) -> StepStats:
    AcceleratorState._reset_state(reset_partial_state=True)
    tuning = TorchDynamoPlugin(options={"coordinate_descent_tuning": True})
    policy = PrecisionPolicy(master_weights="compact" if layout == "compact" else "fp32")
    on_cpu = work.device == "cpu"
    accelerator = Accelerator(cpu=on_cpu, mixed_precision=work.precision, precision_policy=policy, dynamo_plugin=tuning)
    with torch.device(work.device):
        model = transformers.AutoModelForCausalLM.from_config(work.config(), dtype=torch.float16).train()
    if checkpointing:
        enable_activation_checkpointing(model)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, compile=not on_cpu, capture=True)
    for batch in work.batches():
        step(batch)
    return step.stats


def peak_on_gpu(work: Workload, layout: str, checkpointing: bool) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train(work, layout, checkpointing)
    return torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    output, device = parser.parse_args().output, "cuda" if torch.cuda.is_available() else "cpu"
    for name, (work, layout, checkpointing) in CASES.items():
        plan = plan_memory(work.config(), batch_size=work.rows, block_size=work.tokens, mixed_precision=work.precision)
        row = next(row for row in plan.rows if (row.layout, row.checkpointing) == (layout, checkpointing))
        measured = round(peak_on_gpu(work, layout, checkpointing) / GIB, 2) if device == "cuda" else "not measured"
        values = {
            "peak GiB, counted on fake tensors": round(row.total / GIB, 2),
            "largest tensor GiB, counted": round(row.largest_tensor / GIB, 2),
            "peak GiB on a GPU": measured,
        }
        results.record(output, device, "memory", name, values)
        print(name, values)


if __name__ == "__main__":
    main()
