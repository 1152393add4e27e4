"""How much of a compiled and captured step on CPU is arithmetic that every contender must do.

python -m benchmarks.bound small-llama distilgpt2
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState

from . import results
from .contenders import CONTENDERS
from .workloads import WORKLOADS, Workload

KINDS = {"matrix products": ("aten::mm", "aten::addmm", "aten::bmm"), "attention": ("aten::_scaled_dot_product",)}


def shares(work: Workload) -> dict[str, str]:
    profiler = torch.profiler.profile()
    times: list[float] = []

    def tick(*_: Any) -> None:
        if len(times) + 1 == work.warm_up:
            profiler.start()
        times.append(time.perf_counter())

    AcceleratorState._reset_state(reset_partial_state=True)
    CONTENDERS["both"](work, work.model(), tick)
    profiler.stop()
    total, events = (times[-1] - times[work.warm_up - 1]) * 1e6, profiler.key_averages()
    spent = {kind: sum(e.self_cpu_time_total for e in events if e.key.startswith(keys)) for kind, keys in KINDS.items()}
    spent["all else"] = total - sum(spent.values())
    return {kind: f"{microseconds / total:.0%}" for kind, microseconds in spent.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=[name for name, w in WORKLOADS.items() if w.device == "cpu"])
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    args = parser.parse_args()
    for name in args.workloads:
        values = shares(WORKLOADS[name])
        results.record(args.output, "cpu", "bound", name, values)
        print(name, values)


if __name__ == "__main__":
    main()
