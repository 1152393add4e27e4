"""Train one workload in every way, each in its own process, interleaved and repeated.

python -m benchmarks.speed small-llama distilgpt2
python -m benchmarks.speed gpt2 --only "stock eager" eager compile capture both --budget 300
"""

import argparse
import importlib.util
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import report, results, turns
from .contenders import CONTENDERS, NEED_A_GPU, PACKAGES
from .workloads import WORKLOADS


def run_each_once(workload: str, contenders: list[str], caches: Path, deadline: float) -> dict[str, Any]:
    """On CPU they take turns, as many at a time as fit. One may need most of a GPU, so there each runs alone."""
    runners: dict[str, turns.Runner] = {}
    for name in contenders:
        if WORKLOADS[workload].device != "cpu" or not turns.has_room_beside(list(runners.values())):
            turns.finish(list(runners.values()))
        seconds = min(max(deadline - time.monotonic(), 0.1), 3600)
        runners[name] = turns.Runner(workload, name, caches / str(list(CONTENDERS).index(name)), seconds)
    turns.finish(list(runners.values()))
    return {name: runner.result for name, runner in runners.items()}


def compare(workload: str, contenders: list[str], repeats: int, deadline: float) -> dict[str, list[dict[str, Any]]]:
    """The first run of each contender has an empty compile cache, and the later ones find it warm."""
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as caches:
        for _ in range(repeats):
            working = [name for name, earlier in runs.items() if not (earlier and "error" in earlier[0])]
            for name, run in run_each_once(workload, working, Path(caches), deadline).items():
                print(f"{workload}, {name}: {run.get('error') or round(run['tokens_per_second'])}", file=sys.stderr)
                if not (runs[name] and run.get("error") == "out of time"):
                    runs[name].append(run)
    return runs


def faults(workload: str, runs: dict[str, list[dict[str, Any]]]) -> list[str]:
    errors = ((name, run["error"]) for name, its in runs.items() for run in its if "error" in run)
    crashes = [f"{workload}, {name}: {error.splitlines()[-1]}" for name, error in errors]
    differing = report.disagreeing(workload, runs)
    return crashes + [f"{workload}, {name}: its loss or gradient norm is not stock eager's" for name in differing]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="contenders; stock eager always runs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds after which nothing more is run")
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    args = parser.parse_args()
    deadline = time.monotonic() + args.budget
    failures = []
    for name in args.workloads:
        work = WORKLOADS[name]
        chosen = args.only or [c for c in CONTENDERS if work.device == "cuda" or c not in NEED_A_GPU]
        chosen = [c for c in chosen if args.only or importlib.util.find_spec(PACKAGES.get(c, "torch"))]
        runs = compare(name, list(dict.fromkeys(["stock eager", *chosen])), args.repeats, deadline)
        path = results.record(args.output, work.device, "speed", name, runs)
        print(report.speed_table(name, runs, results.hardware(work.device)), f"\nWritten to {path}")
        failures += faults(name, runs)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
