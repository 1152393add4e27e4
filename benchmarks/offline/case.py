"""Run as a module on a described GPU: train one workload in one way, and print its counts."""

import contextlib
import json
import sys
import warnings
from typing import Any

import torch

from ..contenders import CONTENDERS
from ..workloads import WORKLOADS, Workload
from . import described
from .recipes import RECIPES


def fallbacks(step: Any, work: Workload, counts: dict[str, Any]) -> list[str]:
    """What our step would not run as it should."""
    lines = step.explain().splitlines()
    # The check finds only zeros, so all that it can show is an error.
    lines = [line for line in lines if not line.startswith("Check:") or " raised " in line]
    found = [line.strip() for line in lines if any(word in line for word in ("Graph break", "because", "obstacle"))]
    if not counts["kernel"]:
        found.append("attention runs on the math kernel")
    # GPT-2 has dropout there, which only the flash kernel does by offsets.
    joins = work.shape != "gpt2" or torch.cuda.get_device_capability() >= (8, 0)
    if (work.packed or work.chat) and joins and "by offsets" not in counts["kernel"]:
        found.append("attention uses a dense mask")
    found += [line.strip() for line in lines if work.chat and "Recompile" in line and "dtype mismatch" not in line]
    return found


def count(work: Workload, contender: str) -> dict[str, Any]:
    """The second update is counted. Under capture that one also has a rehearsal, so only its faults mean much."""
    updates: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        # Each of these is how Inductor, or we, announce a slower path.
        ours = "Attention uses a dense|Batches keep|.* falls back|The step|.* goes on without"
        warnings.filterwarnings("error", f"(.*does not support bfloat16|{ours})")

        def tick(*_: Any) -> None:
            stack.close()
            updates.append(described.counts.take())
            if len(updates) == 1:
                stack.enter_context(described.BytesMoved())

        step = (CONTENDERS | RECIPES)[contender](work, work.model(), tick)
    faults = [] if step is None else fallbacks(step, work, updates[1])
    if step is not None and contender != "compile" and step.stats.replays < work.updates:
        faults.append(f"only {step.stats.replays} calls were replayed")
    return {
        **updates[1],
        "reserved": torch.cuda.max_memory_reserved(),
        "built": len(described.counts.built),
        "faults": faults,
    }


if __name__ == "__main__":
    described.install()
    print("\n" + json.dumps(count(WORKLOADS[sys.argv[1]], sys.argv[2])))
