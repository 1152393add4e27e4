"""The pieces of a first run. Run as a module, it runs one of them, and a failure is its exit status."""

import functools
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from .. import memory, report, results, speed
from ..workloads import SHAPES, WORKLOADS, variant
from . import profiling, recipe_inputs

SECONDS = 510
_TINY = {"shape": "small-llama", "layers": 2, "rows": 2, "tokens": 32, "updates": 2, "device": "cpu", "precision": "no"}
_NEED_PYARROW = ["tests/data/test_layouts.py", "tests/data/test_reading.py"]  # they hold no CUDA test
_PARITY_TESTS = ["tests/step/test_parity.py", "tests/capture"]


@dataclass
class Piece:
    device: str
    scratch: Path
    output: Path
    found: dict[str, Any] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def note(self, name: str, value: Any) -> None:
        """Written at once, so that it outlives a crash."""
        self.found[name] = value
        (self.scratch / "results.json").write_text(json.dumps(self.found))

    def require(self, holds: bool, fault: str) -> None:
        self.faults += [] if holds else [fault]

    @property
    def has_bf16(self) -> bool:
        return self.device == "cpu" or torch.cuda.get_device_capability() >= (8, 0)

    @property
    def gib(self) -> float:
        return torch.cuda.get_device_properties().total_memory / 2**30

    def fitted(self, name: str) -> str:
        """The workloads are sized for 80 GB. A smaller card gets fewer rows, and an older one fp16."""
        if self.device == "cpu":
            return variant(name, **_TINY)
        work = WORKLOADS[name]
        rows = max(1, min(work.rows, round(work.rows * self.gib / 80)))
        return variant(name, rows=rows, precision=work.precision if self.has_bf16 else "fp16")


def recipe(piece: Piece) -> None:
    """Through the launcher. On a GPU the first run has no flag for precision, compiling or capture."""
    on_gpu = piece.device == "cuda"
    flags = recipe_inputs.write(piece.scratch, WORKLOADS[piece.fitted("smollm2-bf16")])
    flags += ["--max_train_steps", "40" if on_gpu else "6", "--learning_rate", "5e-4", "--sample_tokens", "8"]
    runs = {"bf16": [], "fp16": ["--mixed_precision", "fp16"]} if piece.has_bf16 else {"fp16": []}
    if not on_gpu:  # a CPU's default is fp32
        runs["bf16"] = ["--mixed_precision", "bf16"]
    for precision, choices in runs.items():
        folder = piece.scratch / precision
        launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file"]
        launch += ["recipes/launch.yaml" if on_gpu else "accelerate_configs/cpu.yaml", "recipes/clm.py"]
        command = [*launch, *flags, *choices, "--output_dir", str(folder), *([] if on_gpu else ["--capture", "on"])]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(done.stdout)
        piece.require(done.returncode == 0, f"the recipe failed in {precision}")
        if done.returncode == 0:
            found = json.loads((folder / "all_results.json").read_text())
            piece.note(precision, found)
            piece.require(f"mixed precision: {precision}" in done.stdout, f"the recipe did not choose {precision}")
            piece.require(found["eval_loss"] < found["initial_eval_loss"], f"held-out loss did not fall in {precision}")
            piece.require(found["step_stats"]["replays"] > 0, f"no step was replayed in {precision}")
            piece.require(found["step_stats"]["compiles"] > 0 or not on_gpu, f"nothing was compiled in {precision}")


def tests(piece: Piece, arguments: list[str]) -> None:
    """On CPU they are collected and skipped."""
    workers = ["-n", "4"] if piece.device == "cuda" and importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-v", "-m", "cuda", "-p", "no:cacheprovider", *workers, *arguments]
    piece.require(subprocess.run(command).returncode == 0, "tests failed")


def compare(piece: Piece, name: str) -> None:
    workload = piece.fitted(name)
    contenders = ["stock eager", "both", "stock reduce-overhead", "stock compiled"]
    if piece.device == "cpu":  # compiling would be most of the time there
        contenders = ["stock eager", "capture"]
    runs: report.Runs = {}
    deadline = time.monotonic() + SECONDS - 30
    for contender in contenders:
        runs |= speed.compare(workload, [contender], 1, deadline)
        piece.note(workload, runs)
    if piece.device == "cuda":
        results.record(piece.output, piece.device, "speed", workload, runs)
    print(report.speed_table(workload, runs, results.hardware(piece.device)))
    piece.faults += speed.faults(workload, runs)


def large_model(piece: Piece) -> None:
    """The allocator is capped, so that a large card shows what one of that size would hold."""
    name, case = next(iter(memory.CASES.items()))
    if piece.device == "cpu":
        case = replace(case, shape=SHAPES["small-llama"] | {"num_hidden_layers": 2}, tokens=32)
    elif piece.gib < memory.GOAL_GIB:
        return piece.note(name, f"not run: it needs a GPU of {memory.GOAL_GIB} GiB")
    else:
        torch.cuda.set_per_process_memory_fraction(memory.GOAL_GIB / piece.gib)
    stats = memory.train(case, piece.device)
    piece.require(stats.replays > 0, "no step was replayed")
    peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    piece.note(name, {f"peak GiB {kind}": round(size / 2**30, 2) for kind, size in peaks.items()})


def profile(piece: Piece) -> None:
    for name in ("qwen-0.5b", "smollm2-bf16") if piece.device == "cuda" else ("qwen-0.5b",):
        found = profiling.profile(WORKLOADS[piece.fitted(name)], "both" if piece.device == "cuda" else "capture")
        piece.note(piece.fitted(name), found)
        piece.require(bool(found["kernels"]), "the profiler saw no kernel")


PIECES: dict[str, Callable[[Piece], None]] = {
    "recipe": recipe,
    "parity": functools.partial(tests, arguments=_PARITY_TESTS),
    "speed-135m": functools.partial(compare, name="smollm2-bf16"),
    "speed-gpt2": functools.partial(compare, name="gpt2"),
    "speed-0.5b": functools.partial(compare, name="qwen-0.5b"),
    "speed-chat": functools.partial(compare, name="qwen-0.5b-chat"),
    "memory": large_model,
    "profile": profile,
    "speed-packed": functools.partial(compare, name="qwen-0.5b-packed"),
    "other-tests": functools.partial(
        tests, arguments=["tests", *(f"--ignore={path}" for path in (*_PARITY_TESTS, *_NEED_PYARROW))]
    ),
}

if __name__ == "__main__":
    this = Piece(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
    PIECES[sys.argv[1]](this)
    sys.exit("\n".join(this.faults) or 0)
