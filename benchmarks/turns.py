"""Contenders' processes that take turns on the machine, so that a change in its speed falls on all of them alike."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import psutil

_WAITING = "waiting for a turn"


def wait_for_turn() -> None:
    """Called by the contender, with its clock stopped."""
    print(f"\n{_WAITING}", flush=True)
    sys.stdin.readline()


class Runner:
    """Starts a contender, and returns once it has warmed up. `result` is set when it ends."""

    def __init__(self, workload: str, contender: str, cache: Path, seconds: float) -> None:
        cache.mkdir(exist_ok=True)
        # Inductor keeps precompiled headers in the temporary folder, and a cold start must not find those either.
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), str(cache))
        self.result: dict[str, Any] | None = None
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.contenders", workload, contender],
            env=os.environ | caches,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        self._timer = threading.Timer(seconds, self._process.kill)
        self._timer.daemon = True
        self._timer.start()
        self._wait()

    def take_turn(self) -> None:
        if self._process.poll() is None:
            print(file=self._process.stdin, flush=True)
        self._wait()

    def _wait(self) -> None:
        line = ""
        for line in self._process.stdout:
            if line.strip() == _WAITING:
                return
        status, timed_out = self._process.wait(), self._timer.finished.wait(0.1)
        self._timer.cancel()
        with self._errors:
            self._errors.seek(0)
            errors = self._errors.read().strip() or f"exit status {status}"
        self.result = json.loads(line) if status == 0 else {"error": "out of time" if timed_out else errors}

    @property
    def resident_bytes(self) -> int:
        return 0 if self.result is not None else psutil.Process(self._process.pid).memory_info().rss


def has_room_beside(runners: list[Runner]) -> bool:
    """Whether main memory holds one more. Each needs more during its turn than it holds while it waits."""
    return psutil.virtual_memory().available > 4 * max((runner.resident_bytes for runner in runners), default=0)


def finish(runners: list[Runner]) -> None:
    while running := [runner for runner in runners if runner.result is None]:
        for runner in running:
            runner.take_turn()
