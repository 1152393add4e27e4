"""The verdict on a run, all_results.json and the loss curve."""

import importlib.util
import json
import math
from pathlib import Path
from typing import Any

from accel_ext import DivergenceError
from accel_ext.finetune.files.file_names import METRICS, PLOT, RESULTS
from accel_ext.finetune.run.state import RunState

from .progress import to_json


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def check_converged(state: RunState, step: int, vocabulary: int) -> None:
    """Raise unless the model of `step` is worth exporting."""
    loss, before = state.evaluations[step], state.evaluations[0]
    if state.lines and all(json.loads(line)["skipped"] for line in state.lines):
        raise DivergenceError(
            f"the run diverged: all {state.step} updates were skipped for non-finite gradients; "
            "use --mixed_precision bf16, or train longer so that the fp16 loss scale can settle"
        )
    # Twice the starting loss can be mere overfitting, but not if a uniform guess does better.
    if not state.has_rewards() and not loss <= max(2 * before, math.log(vocabulary)):
        raise DivergenceError(
            f"the run diverged: held-out loss went from {before:.4g} to {loss:.4g}; lower --learning_rate"
        )


def write_results(state: RunState, step: int, folder: Path, **extra: Any) -> None:
    """Write the metrics and the loss curve, and then the results for the model of `step`."""
    (folder / METRICS).write_text("".join(state.lines))
    if importlib.util.find_spec("matplotlib"):  # a clone that was never installed may lack it
        _plot(
            [json.loads(line) for line in state.lines],
            state.evaluations if state.settings.holds_out else {},
            folder / PLOT,
        )
    results = {
        **_scores(state, step),
        **{f"initial_{name}": value for name, value in _scores(state, 0).items()},
        "steps": state.step,
        "exported_step": step,
        "sample_before": state.samples.get(0),
        "sample_after": state.samples.get(step),
    }
    write_json(results | extra, folder)


def write_json(results: dict[str, Any], folder: Path) -> None:
    draft = folder / f".{RESULTS}"
    draft.write_text(to_json(results, indent=2) + "\n")
    draft.replace(folder / RESULTS)


def _scores(state: RunState, step: int) -> dict[str, float]:
    scores, is_telling = state.evaluation(step), state.has_perplexity() and state.settings.holds_out
    return scores | ({"perplexity": perplexity(state.evaluations[step])} if is_telling else {})


def _plot(lines: list[dict[str, Any]], evaluations: dict[int, float], path: Path) -> None:
    from matplotlib.figure import Figure  # Unlike pyplot, it needs no display and keeps no global state.

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    name, sign = ("reward", -1) if any("reward" in line for line in lines) else ("loss", 1)
    axes.plot([line["step"] for line in lines], [line[name] for line in lines], linewidth=1, label="training")
    axes.plot(list(evaluations), [sign * value for value in evaluations.values()], "o-", label="held-out")
    axes.set(xlabel="update", ylabel=name)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
