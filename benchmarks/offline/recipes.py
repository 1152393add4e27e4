"""The recipes as contenders on a described GPU, each with its default precision, compilation and capture."""

import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from accel_ext.finetune import Job, Training
from accel_ext.finetune.report.progress import Progress
from accel_ext.finetune.run.evaluation import Evaluator

from ..contenders import Tick
from ..gpu import recipe_inputs
from ..workloads import Workload

_results, _record = Evaluator._results, Training.record


def _any_results(evaluator: Evaluator, part: int) -> list[list[float]]:
    """The evaluation runs, but its count of labels reads as zero."""
    return [[1.0] * len(row) for row in _results(evaluator, part)]


def recipe(work: Workload, model: Any, tick: Tick, script: str, flags: tuple[str, ...] = ()) -> Any:
    """Returns the step that the recipe made."""
    steps = []

    def record(training: Training, *args: Any) -> None:
        steps.append(training._step)
        tick(None, None)
        _record(training, *args)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Evaluator, "_results", _any_results),
        mock.patch.object(Training, "record", record),
        # These work with the values that they read.
        mock.patch.object(Progress, "record"),
        mock.patch.object(Job, "_notes_on", return_value=[]),
    ):
        inputs = recipe_inputs.write(Path(folder), work, as_pairs=script == "dpo")
        options = ["--max_train_steps", str(work.warm_up + work.updates), "--sample_tokens", "2"]
        options += ["--mixed_precision", work.precision, "--output_dir", f"{folder}/run"]
        if importlib.import_module(f"recipes.{script}").main([*inputs, *flags, *options]):
            raise SystemExit(f"recipes/{script}.py failed")
    return steps[-1]


RECIPES: dict[str, Callable[[Workload, Any, Tick], Any]] = {
    "the chat recipe": functools.partial(recipe, script="clm"),
    "the recipe with QLoRA": functools.partial(recipe, script="clm", flags=recipe_inputs.QLORA),
    "the DPO recipe": functools.partial(recipe, script="dpo"),
}
