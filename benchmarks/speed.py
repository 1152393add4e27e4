"""Train one workload in every way, each in its own process, interleaved and repeated.

python -m benchmarks.speed small-llama distilgpt2
python -m benchmarks.speed gpt2 --only "stock eager" eager compile capture both --budget 300
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import report, results
from .contenders import CONTENDERS, NEED_A_GPU
from .workloads import WORKLOADS


def run_once(workload: str, contender: str, cache: Path, timeout: float) -> dict[str, Any]:
    cache.mkdir(exist_ok=True)
    # Inductor keeps its precompiled headers under the temporary folder, and a cold start must not find those either.
    caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), str(cache))
    command = [sys.executable, "-m", "benchmarks.contenders", workload, contender]
    try:
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"error": "out of time"}
    if done.returncode:
        last_line = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        return {"error": last_line[:160]}
    return json.loads(done.stdout.splitlines()[-1])


def compare(workload: str, contenders: list[str], repeats: int, deadline: float) -> dict[str, list[dict[str, Any]]]:
    """The first run of each contender has an empty compile cache, and the later ones find it warm."""
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as caches:
        for _ in range(repeats):
            for index, (name, earlier) in enumerate(runs.items()):
                if earlier and "error" in earlier[0]:
                    continue
                run = run_once(
                    workload, name, Path(caches, str(index)), min(max(deadline - time.monotonic(), 0.1), 3600)
                )
                print(f"{workload}, {name}: {run.get('error') or round(run['tokens_per_second'])}", file=sys.stderr)
                if not (earlier and run.get("error") == "out of time"):
                    earlier.append(run)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="contenders; stock eager always runs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds after which nothing more is run")
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    args = parser.parse_args()
    deadline = time.monotonic() + args.budget
    agreed = True
    for name in args.workloads:
        work = WORKLOADS[name]
        chosen = args.only or [c for c in CONTENDERS if work.device == "cuda" or c not in NEED_A_GPU]
        runs = compare(name, list(dict.fromkeys(["stock eager", *chosen])), args.repeats, deadline)
        path = results.record(args.output, work.device, "speed", name, runs)
        print(report.speed_table(name, runs, results.hardware(work.device)), f"\nWritten to {path}")
        agreed &= not report.disagreeing(name, runs)
    sys.exit(0 if agreed else "A contender's loss or gradient norm differs from stock eager's.")


if __name__ == "__main__":
    main()
