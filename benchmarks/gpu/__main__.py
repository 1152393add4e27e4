"""Check and measure accel_ext on this machine's GPU, and write one file that holds all results and errors.

python -m benchmarks.gpu                       # every piece, in order of worth
python -m benchmarks.gpu recipe parity         # those whose names begin so; the report keeps what other calls wrote
python -m benchmarks.gpu --device cpu          # the same pieces at tiny sizes, which shows only that they run

It needs no network. Each piece has a process of its own, and as many run at once as the cores and the card allow.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from .. import report, results, speed
from .pieces import PIECES
from .running import run_pieces

REPORT = "gpu-report.json"
_HOST_BYTES = 6 << 30  # for one piece


def speed_runs(pieces: dict[str, Any]) -> dict[str, report.Runs]:
    """The timings of all the pieces, by workload. One that stock eager did not finish has nothing to compare with."""
    found: dict[str, report.Runs] = {}
    for piece in pieces.values():
        if timing := piece["results"].get("timing"):
            found.setdefault(timing["workload"], {})[timing["contender"]] = [timing["run"]]
    return {workload: runs for workload, runs in found.items() if "stock eager" in runs}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=f"the start of any of: {'; '.join(PIECES)}")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path, default=os.environ.get("OUT") or results.FOLDER)
    parser.add_argument("--seconds", type=float, default=1740, help="after which all that still runs is stopped")
    jobs = min(os.cpu_count() or 1, psutil.virtual_memory().total // _HOST_BYTES)
    parser.add_argument("--jobs", type=int, default=jobs, help="the most pieces at once")
    args = parser.parse_args(argv)
    if unknown := [start for start in args.pieces if not any(name.startswith(start) for name in PIECES)]:
        parser.error(f"there is no piece {unknown[0]}; choose from {'; '.join(PIECES)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. Use a Python with its CUDA build, or pass --device cpu")

    path = args.output.resolve() / REPORT
    path.parent.mkdir(parents=True, exist_ok=True)
    machine = {"hardware": results.hardware(args.device), "versions": results.versions()}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    pieces = earlier["pieces"] if machine.items() <= earlier.items() else {}
    chosen = dict.fromkeys(name for start in args.pieces or [""] for name in PIECES if name.startswith(start))
    failed = []
    for name, piece in run_pieces(list(chosen), args.device, args.seconds, args.jobs):
        pieces[name] = piece
        path.write_text(json.dumps({**machine, "pieces": pieces}, indent=1) + "\n")
        print(f"{name}: {piece['status']} in {piece['seconds']} s", flush=True)
        if piece["status"] != "passed":
            failed.append(name)
            print(*piece["log"][-15:], sep="\n", flush=True)
    for workload, runs in speed_runs(pieces).items():
        print(report.speed_table(workload, runs, results.hardware(args.device)), end="\n\n")
        failed += speed.faults(workload, runs)
        if args.device == "cuda":
            results.record(path.parent, args.device, "speed", workload, runs)
    print(f"Failed: {'; '.join(failed) or 'nothing'}. All results and whole errors are in {path}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
