"""The pieces of a first run. Run as a module, it runs one of them, and a failure is its exit status."""

import contextlib
import functools
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import memory
from ..contenders import PACKAGES, measure
from ..workloads import SHAPES, WORKLOADS, variant
from . import quiet, recipe_inputs, tuning

_TINY = {"shape": "small-llama", "layers": 2, "rows": 2, "tokens": 32, "updates": 2, "device": "cpu", "precision": "no"}
_NEED_PYARROW = ["tests/data/records/test_layouts.py", "tests/data/read/test_reading.py"]  # they hold no CUDA test
_PARITY_TESTS = ["tests/step/test_parity.py", "tests/capture"]


@dataclass
class Piece:
    device: str
    scratch: Path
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


def recipe(piece: Piece, precision: str, script: str = "clm", flags: tuple[str, ...] = ()) -> None:
    """Through the launcher. On a GPU no flag asks for compiling or capture, or for the card's best precision."""
    on_gpu, best = piece.device == "cuda", "bf16" if piece.has_bf16 else "fp16"
    precision = best if precision == "best" else precision
    if "--load_in_4bit" in flags and not importlib.util.find_spec("bitsandbytes"):
        return piece.note("not run", "it needs bitsandbytes")
    inputs = recipe_inputs.write(piece.scratch, WORKLOADS[piece.fitted("smollm2-bf16")], as_pairs=script == "dpo")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file"]
    launch += ["recipes/launch.yaml" if on_gpu else "accelerate_configs/cpu.yaml", f"recipes/{script}.py"]
    choices = ["--max_train_steps", "40" if on_gpu else "6", "--sample_tokens", "8"]
    choices += ["--learning_rate", "5e-4" if script == "clm" else "2e-5", *([] if on_gpu else ["--capture", "on"])]
    choices += [] if on_gpu and precision == best else ["--mixed_precision", precision]
    folder = piece.scratch / "run"
    command = [*launch, *inputs, *flags, *choices, "--output_dir", str(folder)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    done.check_returncode()
    piece.note("results", found := json.loads((folder / "all_results.json").read_text()))
    piece.require(f"mixed precision: {precision}" in done.stdout, f"the recipe did not choose {precision}")
    piece.require(found["eval_loss"] < found["initial_eval_loss"], "held-out loss did not fall")
    piece.require(found["step_stats"]["replays"] > 0, "no step was replayed")
    piece.require(found["step_stats"]["compiles"] > 0 or not on_gpu, "nothing was compiled")
    piece.require(found["check"]["status"] == "passed", "the check did not pass")
    piece.require(not found["check"]["dropped"], "an optimisation was dropped")


def tests(piece: Piece, paths: list[str], others: bool = False) -> None:
    """With `others`, all the tests but those. On CPU they are collected and skipped."""
    workers = ["-n", "3"] if piece.device == "cuda" and importlib.util.find_spec("xdist") else []
    paths = ["tests", *(f"--ignore={path}" for path in paths)] if others else paths
    command = [sys.executable, "-m", "pytest", "-v", "-m", "cuda", "-p", "no:cacheprovider", "--tb=short"]
    piece.require(subprocess.run([*command, *workers, *paths]).returncode == 0, "tests failed")


def timing(piece: Piece, name: str, contender: str) -> None:
    """It warms up beside the other pieces, and is timed while they are suspended."""
    if not importlib.util.find_spec(PACKAGES.get(contender, "torch")):
        return piece.note("not run", f"it needs {PACKAGES[contender]}")
    workload = piece.fitted(name)
    if piece.device == "cpu":  # compiling would be most of the time there
        contender = "capture" if contender == "both" else "stock eager"
    with contextlib.ExitStack() as stack:
        run = measure(WORKLOADS[workload], contender, functools.cache(lambda: stack.enter_context(quiet.alone())))
    piece.note("timing", {"workload": workload, "contender": contender, "run": run})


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


def tune(piece: Piece, name: str) -> None:
    piece.note("workload", workload := piece.fitted(name))
    for label, value in tuning.measurements(WORKLOADS[workload], "both" if piece.device == "cuda" else "capture"):
        piece.note(label, value)
    piece.require(bool(piece.found["profile"]["kernels"]), "the profiler saw no kernel")
    piece.require(piece.found["check"]["status"] == "passed", "the check did not pass")


class Job(NamedTuple):
    """`gib` is about what it needs of an 80 GB card."""

    run: Callable[[Piece], None]
    gib: float


def _job(function: Callable[..., None], gib: float, *args: Any, **kwargs: Any) -> Job:
    return Job(lambda piece: function(piece, *args, **kwargs), gib)


_COMPILED = ("stock compiled", "stock reduce-overhead")
# For each row: its workload, what the others need in GiB, and the peers beside stock eager.
_SPEED = {
    "chat": (
        "qwen-0.5b-chat",
        24,
        (
            "stock compiled",
            "Trainer with Liger",
            "our SFTTrainer",
            "SFTTrainer, defaults",
            "SFTTrainer, packed, compiled",
        ),
    ),
    "135m": ("smollm2-bf16", 4, _COMPILED),
    "0.5b": ("qwen-0.5b", 32, (*_COMPILED, "Trainer with Liger")),
    "gpt2": ("gpt2", 16, _COMPILED),
}
PIECES: dict[str, Job] = {
    "recipe-bf16": _job(recipe, 4, "best"),
    "recipe-fp16": _job(recipe, 4, "fp16"),
    "parity": _job(tests, 4, _PARITY_TESTS),
    "check-tests": _job(tests, 3, ["tests/check"]),
    **{
        f"speed-{row}: {contender}": _job(timing, gib * (0.6 if contender == "both" else 1), name, contender)
        for row, (name, gib, peers) in _SPEED.items()
        for contender in ("stock eager", "both", *peers)
    },
    "memory": _job(large_model, memory.GOAL_GIB),
    "profile-135m": _job(tune, 12, "smollm2-8k"),
    "profile-chat": _job(tune, 20, "qwen-0.5b-chat"),
    "recipe-qlora": _job(recipe, 3, "best", flags=recipe_inputs.QLORA),
    "recipe-dpo": _job(recipe, 4, "best", "dpo"),
    "other-tests": _job(tests, 4, [*_PARITY_TESTS, "tests/check", *_NEED_PYARROW], others=True),
}

if __name__ == "__main__":
    this = Piece(sys.argv[2], Path(sys.argv[3]))
    PIECES[sys.argv[1]].run(this)
    sys.exit("\n".join(this.faults) or 0)
