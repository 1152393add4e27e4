"""Time our compiled step with each optimisation left out in turn, and count its matrix products.

python -m benchmarks.ablation smollm2-cpu --without "direct gradients" "joined products"
"""

import argparse
import contextlib
import dataclasses
import gc
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest import mock

import torch

from accel_ext.compile.linear_pass import Rewritten
from accel_ext.fast_paths import FastPath

from . import results
from .check_cost import seconds
from .contenders import ours
from .workloads import WORKLOADS, Workload

JOINED = "joined products"
# A step that is compiled and not captured uses neither of the two that are left out.
CHOICES = [*(str(path) for path in FastPath if path not in (FastPath.CAPTURE, FastPath.LAST_MLP)), JOINED]


def updater(work: Workload, without: str | None) -> Callable[[], object]:
    """Return a function that makes one update, always on the same batch. It has been warmed up."""
    idle = mock.Mock(wraps=work, **dataclasses.asdict(work), batches=list)
    step, batch = ours(idle, work.model(), lambda *_: None, True, False, check=False), work.batches()[0]
    if without not in (None, JOINED):
        step._guard.drop(frozenset({FastPath(str(without))}), "it is being timed", quietly=True)
    with mock.patch.object(Rewritten, "_can_join", lambda *_: False) if without == JOINED else contextlib.nullcontext():
        for _ in range(2):
            step(batch)
    return lambda: step(batch)


def products(update: Callable[[], object]) -> int:
    with torch.profiler.profile() as profile:
        update()
    return sum(event.name in ("aten::mm", "aten::addmm", "aten::addmm_") for event in profile.events())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--without", nargs="+", choices=CHOICES, default=CHOICES)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    options = parser.parse_args()
    work = WORKLOADS[options.workload]
    whole = updater(work, None)
    for name in options.without:
        other = updater(work, name)
        ratios = [seconds(other, work.device) / seconds(whole, work.device) - 1 for _ in range(options.turns)]
        values = {
            "longer by": f"{median(ratios):+.0%}",
            "range": f"{min(ratios):+.0%} to {max(ratios):+.0%}",
            "products with it": products(whole),
            "products without": products(other),
        }
        results.record(options.output, work.device, "ablation", f"{options.workload}, without {name}", values)
        print(name, values, flush=True)
        del other
        gc.collect()


if __name__ == "__main__":
    main()
