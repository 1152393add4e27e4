"""Running pieces side by side, each in a process of its own, so that none can stop the others."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import psutil
import torch

from . import quiet
from .pieces import PIECES

ROOT = Path(__file__).parents[2]
_SECONDS = 600  # for one piece
_OVERBOOKING = 1.4  # a piece spends most of its time compiling, and holds little of the card then


class _Process:
    def __init__(self, name: str, device: str, folder: Path, settings: dict[str, str]) -> None:
        self.name, self._scratch, self._began = name, Path(tempfile.mkdtemp(dir=folder)), time.monotonic()
        command = [sys.executable, "-m", "benchmarks.gpu.pieces", name, device, str(self._scratch)]
        with open(self._scratch / "log", "w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=os.environ | settings)

    def stop(self) -> None:
        """With all that it started, or a hung child would keep the GPU from the next piece."""
        if self._process.poll() is None:
            for member in (*psutil.Process(self._process.pid).children(recursive=True), self._process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            self._process.wait()

    def result(self, deadline: float) -> dict[str, Any] | None:
        """`None` while it runs and has time left."""
        code, now = self._process.poll(), time.monotonic()
        if code is None and now < min(deadline, self._began + _SECONDS):
            return None
        self.stop()
        found = self._scratch / "results.json"
        return {
            "status": "out of time" if code is None else "failed" if code else "passed",
            "seconds": round(now - self._began),
            "results": json.loads(found.read_text()) if found.exists() else {},
            "log": (self._scratch / "log").read_text(errors="replace").splitlines(),
        }


def _ran_out_of_memory(result: dict[str, Any]) -> bool:
    signs = ("out of memory", "ALLOC_FAILED")
    return result["status"] == "failed" and any(sign in line for line in result["log"][-10:] for sign in signs)


def run_pieces(names: list[str], device: str, seconds: float, jobs: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each piece's result as it ends. One that ran out of memory is run once more, with its room kept free."""
    deadline, waiting, running = time.monotonic() + seconds, list(names), list[_Process]()
    room = torch.cuda.get_device_properties().total_memory / 2**30 if device == "cuda" else math.inf
    gib = {name: PIECES[name].gib / _OVERBOOKING for name in names}
    repeated = set()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            **dict.fromkeys(("PYTHONUNBUFFERED", "PYTHONFAULTHANDLER", "HF_HUB_OFFLINE"), "1"),
            **dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), "1"),
            quiet.ROOT: os.environ.get(quiet.ROOT, str(os.getpid())),
            quiet.LOCK: os.environ.get(quiet.LOCK, str(Path(folder, "lock"))),
        }
        while waiting or running:
            # While a piece is being timed, nothing starts.
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(settings[quiet.LOCK], timeout=0):
                quiet.resume(psutil.Process().children(recursive=True))  # the last one may have died in its timing
                for name in list(waiting) if time.monotonic() < deadline else ():
                    fits = sum(gib[process.name] for process in running) + gib[name] <= room and len(running) < jobs
                    if fits or not running:
                        waiting.remove(name)
                        running.append(_Process(name, device, Path(folder), settings))
                        stack.callback(running[-1].stop)
            time.sleep(0.2)
            for process in list(running):
                if (result := process.result(deadline)) is not None:
                    running.remove(process)
                    if _ran_out_of_memory(result) and process.name not in repeated:
                        repeated.add(process.name)
                        waiting.insert(0, process.name)
                        gib[process.name] *= _OVERBOOKING**2
                    else:
                        yield process.name, result
            while waiting and time.monotonic() >= deadline:
                yield waiting.pop(0), {"status": "not started", "seconds": 0, "results": {}, "log": []}
