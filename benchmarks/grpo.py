"""Whole GRPO updates, by the recipe and by both GRPOTrainer classes, each in its own process.

python -m benchmarks.grpo --repeats 3

An update samples 8 completions of up to 48 tokens for a prompt of about 200, scores them, and trains every weight on
them. The first update is not timed.
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any
from unittest import mock

import transformers

from accel_ext import trainers
from accel_ext.finetune.grpo import GRPOTraining
from recipes import grpo

from . import report, results, rewards, whole_runs
from .whole_runs import DEVICE, PRECISION, Tick

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, PASSAGE, COMPLETION, UPDATES = 8, 165, 48, 3


def write_inputs(folder: Path) -> None:
    """Each prompt asks about the start of one of Python's help topics."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    passages = [ids[:PASSAGE] for ids in tokenizer([text[:2000] for text in topics.values()])["input_ids"]]
    texts = dict.fromkeys(tokenizer.decode(ids) for ids in passages if len(ids) == PASSAGE)
    lines = [json.dumps({"prompt": [{"role": "user", "content": f"Summarise this.\n\n{text}"}]}) for text in texts]
    (folder / "train.jsonl").write_text("\n".join(lines[:UPDATES]))
    (folder / "held_out.jsonl").write_text(lines[UPDATES])


def recipe(inputs: Path, output: Path, tick: Tick, **options: Any) -> list[float]:
    """Returns each update's mean length of a completion."""
    options |= {"model_name_or_path": MODEL, "output_dir": output / "run", "cache_dir": output / "cache"}
    options |= {"train_file": inputs / "train.jsonl", "validation_file": inputs / "held_out.jsonl"}
    options |= {
        "reward": f"{rewards.__file__}:brevity",
        "max_completion_length": COMPLETION,
        "max_train_steps": UPDATES,
    }
    options |= {"mixed_precision": PRECISION, "checkpointing_steps": "off"}
    record = GRPOTraining.record

    def ticking(*args: Any) -> None:
        tick()
        record(*args)

    with mock.patch.object(GRPOTraining, "record", ticking):
        if status := grpo.main([f"--{name}={value}" for name, value in options.items()]):
            sys.exit(status)
    lines = (output / "run" / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["completions/mean_length"] for line in lines]


def trainer(inputs: Path, output: Path, tick: Tick, ours: bool = False, **settings: Any) -> list[float]:
    import datasets
    import trl

    rows = [json.loads(line) for line in (inputs / "train.jsonl").read_text().splitlines()]
    common: dict[str, Any] = {"num_generations": GROUP, "per_device_train_batch_size": GROUP, "max_steps": UPDATES}
    common |= {"max_completion_length": COMPLETION, "bf16": PRECISION == "bf16", "use_cpu": DEVICE == "cpu"}
    common |= {"logging_steps": 1, "save_strategy": "no", "report_to": []}
    run = (trainers if ours else trl).GRPOTrainer(
        MODEL,
        reward_funcs=rewards.brevity,
        args=trl.GRPOConfig(str(output), **common | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[whole_runs.Ticks(tick)],
    )
    run.train()
    return [line["completions/mean_length"] for line in run.state.log_history if "loss" in line]


_TUNED: dict[str, Any] = {"gradient_checkpointing": False}
_IN_PAIRS: dict[str, Any] = _TUNED | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": GROUP // 2}
CONTENDERS: dict[str, Callable[[Path, Path, Tick], list[float]]] = {
    "GRPOTrainer, defaults": trainer,
    "GRPOTrainer, tuned": functools.partial(trainer, **_TUNED),
    "GRPOTrainer, tuned, two samples at a time": functools.partial(trainer, **_IN_PAIRS),
    "GRPOTrainer, tuned, two samples at a time, compiled": functools.partial(trainer, **_IN_PAIRS, torch_compile=True),
    "our GRPOTrainer, defaults": functools.partial(trainer, ours=True),
    "our GRPOTrainer, tuned": functools.partial(trainer, ours=True, **_TUNED),
    "recipe": recipe,
}
BASELINE = "GRPOTrainer, defaults"


def measure(contender: str, inputs: Path, output: Path) -> dict[str, Any]:
    ticks: list[tuple[int, float]] = []
    lengths = CONTENDERS[contender](
        inputs, output, lambda: ticks.append((whole_runs.peak_bytes(), time.perf_counter()))
    )
    seconds = (ticks[-1][1] - ticks[0][1]) / (len(ticks) - 1)
    return {"seconds": seconds, "peak_bytes": ticks[-1][0], "length": mean(lengths[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="default: all that do not ask for compilation")
    args = whole_runs.parse(parser, measure)
    chosen = [BASELINE, *(args.only or (name for name in CONTENDERS if not name.endswith("compiled")))]
    runs = whole_runs.run_all("benchmarks.grpo", chosen, args.repeats, write_inputs)
    rows = whole_runs.table(runs, BASELINE)
    for name, its in runs.items():
        rows[name]["tokens in a completion"] = f"{mean(run['length'] for run in its):.0f}"
    print(report.table_of(rows, results.hardware(DEVICE)))
    print(f"Written to {results.record(args.output, DEVICE, 'grpo', f'{MODEL}, {UPDATES} updates', runs)}")


if __name__ == "__main__":
    main()
