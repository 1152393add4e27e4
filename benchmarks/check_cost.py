"""What the check against the plain model costs a compiled and captured step, in time and in peak memory.

python -m benchmarks.check_cost smollm2-cpu smollm2-full-chat-cpu
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from accel_ext.check.schedule import Schedule

from . import results
from .contenders import ours
from .workloads import WORKLOADS, Workload

_REPEATS = 3


def checks_in(updates: int) -> int:
    schedule, count = Schedule(), 0
    for schedule.updates in range(updates):
        if schedule.is_due(window_is_open=False):
            schedule.note_check(may_do_better=False)
            count += 1
    return count


def seconds(function: Callable[[], object], device: str) -> float:
    finish = torch.get_device_module(device).synchronize
    finish()
    began = time.perf_counter()
    function()
    finish()
    return time.perf_counter() - began


def cost(step: Any, batch: Any, device: str) -> dict[str, Any]:
    """Of a step that replays this batch. A check includes the comparison of the next replay with an uncaptured run."""

    def checked() -> None:
        if (result := step.check(batch)).status != "passed":
            raise RuntimeError(f"The check did not pass, so its time would mean nothing: {result}.")
        step._graphs.check_again()
        step(batch)

    pairs = [(seconds(lambda: step(batch), device), seconds(checked, device)) for _ in range(_REPEATS)]
    update, both = map(statistics.median, zip(*pairs, strict=True))
    share = checks_in(1000) * (both - update) / (1000 * update)
    times = {"ms for an update": round(update * 1e3, 1), "ms for a check": round((both - update) * 1e3, 1)}
    return times | {"share of 1,000 updates": f"{share:.2%}"}


def _measure(work: Workload, check: bool, calls: int) -> tuple[dict[str, Any], float]:
    batch = work.batches()[0]
    with mock.patch.object(Workload, "batches", return_value=[batch] * calls):
        step = ours(work, work.model(), lambda *_: None, True, True, check=check)
    found = cost(step, batch, work.device) if check else {}
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return found, round((torch.cuda.max_memory_reserved() if work.device == "cuda" else resident) / 2**30, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    args = parser.parse_args()
    for name in args.workloads:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            # The first run only fills the compiler's cache, so that the other two find it alike.
            _, (row, peak), (_, without) = pool.map(_measure, [WORKLOADS[name]] * 3, (False, True, False), (1, 5, 5))
        row |= {"peak GiB": peak, "peak GiB with check=False": without}
        results.record(args.output, WORKLOADS[name].device, "check", name, row)
        print(name, row)


if __name__ == "__main__":
    main()
