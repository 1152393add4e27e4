"""Comparing contenders that each make a whole run, in a process of their own and with every cache empty."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from . import results
from .plan_check import resident

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISION = "bf16" if DEVICE == "cuda" else "no"
Runs = dict[str, list[dict[str, Any]]]
Tick = Callable[[], None]  # called after each update


class Ticks(transformers.TrainerCallback):
    def __init__(self, tick: Tick) -> None:
        self._tick = tick

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._tick()


def peak_bytes() -> int:
    """It waits for the GPU."""
    if DEVICE == "cpu":
        return resident("VmHWM")  # Unlike `ru_maxrss`, it does not begin at the parent's size.
    torch.cuda.synchronize()
    return torch.cuda.max_memory_reserved()


def parse(parser: argparse.ArgumentParser, measure: Callable[[str, Path, Path], Any]) -> argparse.Namespace:
    """In a contender's own process, this calls `measure(contender, inputs, output)` and does not return."""
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print("\n" + json.dumps(measure(args.measure[0], *map(Path, args.measure[1:]))))
        sys.exit()
    return args


def _run_once(module: str, contender: str, inputs: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as output:
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HF_DATASETS_CACHE", "TMPDIR"), output)
        done = subprocess.run(
            [sys.executable, "-m", module, "--measure", contender, inputs, output],
            env=os.environ | caches | {"HF_HUB_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def run_all(module: str, contenders: Iterable[str], repeats: int, write_inputs: Callable[[Path], None]) -> Runs:
    runs: Runs = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as inputs:
        write_inputs(Path(inputs))
        for name in [*runs] * repeats:
            runs[name].append(_run_once(module, name, inputs))
            print(f"{name}: {runs[name][-1]}", file=sys.stderr)
    return runs


def table(runs: Runs, baseline: str) -> dict[str, dict[str, str]]:
    """Medians over the repeats. The peers are the contenders whose names begin as the baseline's does."""
    seconds = {name: median(run["seconds"] for run in its) for name, its in runs.items()}
    best = min(value for name, value in seconds.items() if name.startswith(baseline.split(",")[0]))
    return {
        name: {
            "seconds": f"{seconds[name]:.1f}",
            "range": "{:.1f} to {:.1f}".format(*(end(run["seconds"] for run in its) for end in (min, max))),
            "x TRL's defaults": f"{seconds[baseline] / seconds[name]:.2f}",
            "x TRL's best": f"{best / seconds[name]:.2f}",
            "peak GiB": f"{median(run['peak_bytes'] for run in its) / 2**30:.2f}",
        }
        for name, its in runs.items()
    }
