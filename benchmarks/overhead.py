"""Host time of a replayed step, beyond the replays themselves.

python -m benchmarks.overhead
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from accelerate.state import AcceleratorState

from accel_ext import Accelerator

from . import results


def microseconds(tensors: int, groups: int) -> dict[str, int]:
    """Each graph runs once and its result is reused, so that only our Python is left. The rates change every step."""
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator()
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(tensors // 2)))
    optimizer = torch.optim.AdamW([{"params": list(model.parameters())[i::groups]} for i in range(groups)])
    model, optimizer = accelerator.prepare(model, optimizer)
    step: Any = accelerator.make_step(lambda m, b: m(b["x"]).sum(), model, optimizer, compile=False, capture=True)
    batch = {"x": torch.ones(2, 4, device=accelerator.device)}
    step(batch)
    backend = step._graphs.backend
    record, launches, timing = backend.record, [], False

    def record_without_replay(function: Callable[[], Any]) -> tuple[Callable[[], Any], Any]:
        replay, result = record(function)

        def launch() -> Any:
            launches.append(time.perf_counter())
            return result if timing else replay()  # the first replay is checked

        return launch, result

    backend.record = record_without_replay
    for _ in range(3):
        step(batch)
    totals, waits, timing = [], [], True
    for index in range(30_000):
        for group in optimizer.param_groups:
            group["lr"] = 1 / (1000 + index)
        launches.clear()
        began = time.perf_counter()
        step(batch)
        totals.append(time.perf_counter() - began)
        waits.append(launches[0] - began)
    return {"microseconds per step": round(median(totals) * 1e6), "before the first launch": round(median(waits) * 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    output, device = parser.parse_args().output, "cuda" if torch.cuda.is_available() else "cpu"
    for tensors, groups in ((4, 4), (400, 4), (400, 400)):
        values = microseconds(tensors, groups)
        results.record(output, device, "overhead", f"{tensors} tensors in {groups} groups", values)
        print(tensors, groups, values)


if __name__ == "__main__":
    main()
