"""Check and measure accel_ext on this machine's GPU, and write one file that holds all results and errors.

python -m benchmarks.gpu                       # every piece, in order of worth
python -m benchmarks.gpu recipe parity         # these two; the report keeps what other calls wrote
python -m benchmarks.gpu --device cpu          # the same pieces at tiny sizes, which shows only that they run

It needs no network. Each piece has a process of its own, and is stopped before it has taken 9 minutes.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from .. import results
from .pieces import PIECES, SECONDS

REPORT = "gpu-report.json"
ROOT = Path(__file__).parents[2]


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With all that it started, or a hung contender would keep the GPU from the next piece."""
    for member in (*psutil.Process(process.pid).children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def run_piece(name: str, device: str, output: Path, seconds: float) -> dict[str, Any]:
    began = time.monotonic()
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+", errors="replace") as log:
        command = [sys.executable, "-m", "benchmarks.gpu.pieces", name, device, scratch, str(output)]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=os.environ | settings)
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            if process.poll() is None:
                _stop(process)
        log.seek(0)
        found = Path(scratch, "results.json")
        return {
            "status": status,
            "seconds": round(time.monotonic() - began),
            "results": json.loads(found.read_text()) if found.exists() else {},
            "log": log.read().splitlines(),
        }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=f"any of: {', '.join(PIECES)}")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path, default=os.environ.get("OUT") or results.FOLDER)
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for each piece")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.pieces if name not in PIECES]:
        parser.error(f"there is no piece {unknown[0]}; choose from {', '.join(PIECES)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. Use a Python with its CUDA build, or pass --device cpu")

    path = args.output.resolve() / REPORT
    path.parent.mkdir(parents=True, exist_ok=True)
    machine = {"hardware": results.hardware(args.device), "versions": results.versions()}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    pieces = earlier["pieces"] if machine.items() <= earlier.items() else {}
    failed = []
    for name in args.pieces or PIECES:
        print(f"{name}: ", end="", flush=True)
        piece = pieces[name] = run_piece(name, args.device, path.parent, args.seconds)
        path.write_text(json.dumps({**machine, "pieces": pieces}, indent=1) + "\n")
        print(f"{piece['status']} in {piece['seconds']} s", flush=True)
        if piece["status"] != "passed":
            failed.append(name)
            print(*piece["log"][-25:], sep="\n", flush=True)
    print(f"Failed: {', '.join(failed) or 'nothing'}. All results and whole errors are in {path}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
