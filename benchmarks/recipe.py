"""The recipe in three step modes, and how much of its time is spent inside the step.

python -m benchmarks.recipe --train_file shakespeare.txt --max_train_steps 10

Its arguments go to the recipe.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from accelerate.state import AcceleratorState

from accel_ext.step.step import Step
from recipes import clm

from . import results

MODES = {"eager": ("off", "off"), "--compile on": ("on", "off"), "--capture on": ("off", "on")}
WARM_UP = 3


def run(compile: str, capture: str) -> dict[str, Any]:
    spans, call = [], Step.__call__

    def timed(step: Step, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        output = call(step, *args, **kwargs)
        spans.append((began, time.perf_counter()))
        return output

    AcceleratorState._reset_state(reset_partial_state=True)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Step, "__call__", timed):
        if status := clm.main([*sys.argv[1:], "--compile", compile, "--capture", capture, "--output_dir", folder]):
            sys.exit(status)
        final = json.loads(Path(folder, "all_results.json").read_text())
        updates = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    steady = spans[WARM_UP:]
    return {
        "held-out loss before": f"{final['initial_eval_loss']:.6f}",
        "after": f"{final['eval_loss']:.6f}",
        "tokens/s": round(median(update["tokens_per_second"] for update in updates[WARM_UP:])),
        "time inside the step": f"{sum(end - start for start, end in steady) / (steady[-1][1] - steady[0][0]):.1%}",
        "ms between steps": f"{median(b[0] - a[1] for a, b in pairwise(steady)) * 1e3:.2f}",
    }


if __name__ == "__main__":
    for name, switches in MODES.items():
        results.record(results.FOLDER, "cuda" if torch.cuda.is_available() else "cpu", "recipe", name, run(*switches))
