"""One epoch of DPO, by the recipe and by TRL's DPOTrainer, each in its own process.

python -m benchmarks.dpo
python -m benchmarks.dpo --pairs 64 --repeats 3 --only recipe "recipe, compiled"

The clock runs from before the model is loaded until the last update ends. So it includes tokenising, the reference's
pass and any compilation, and every cache starts empty.
"""

import argparse
import dataclasses
import functools
import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
import transformers

from accel_ext import Step, trainers
from recipes import dpo

from . import report, results, whole_runs
from .whole_runs import DEVICE, PRECISION, Tick
from .workloads import _CHAT_LENGTHS, SHAPES, WORKLOADS

BATCH, TOKENS, RATE, SEED, WORDS = 8, 512, 1e-5, 42, 256


def write_inputs(folder: Path, shape: str, layers: int | None, count: int) -> None:
    """A prompt and its chosen reply have the lengths of one chat task, and the rejected reply those of another."""
    dataclasses.replace(WORKLOADS["smollm2-chat-cpu"], shape=shape, layers=layers).model().save_pretrained(folder)
    vocabulary = {"<eos>": 0} | {f"w{index}": index for index in range(1, WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<eos>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")
    tokenizer.save_pretrained(folder)
    random = np.random.default_rng(0)
    tasks = [(prompt, total - prompt) for prompt, total in _CHAT_LENGTHS if prompt + 1 < min(total, TOKENS)]

    def words(length: int) -> str:
        return "".join(f" w{index}" for index in random.integers(1, WORDS, length))

    lines = []
    for (prompt, chosen), (_, rejected) in random.choice(tasks, (count, 2)):
        pair = {"prompt": words(prompt), "chosen": words(chosen - 1), "rejected": words(rejected - 1)}  # and EOS
        lines.append(json.dumps(pair) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    # The recipe always evaluates, which is no part of an epoch. So it is given the least that it can take.
    (folder / "held_out.jsonl").write_text(json.dumps({"prompt": "w1", "chosen": " w2", "rejected": " w3"}))


def recipe(inputs: Path, output: Path, tick: Tick, **options: Any) -> list[float]:
    """Returns each update's loss."""
    options |= {"model_name_or_path": inputs, "output_dir": output / "run", "cache_dir": output / "cache"}
    options |= {"train_file": inputs / "train.jsonl", "validation_file": inputs / "held_out.jsonl"}
    options |= {"per_device_train_batch_size": BATCH, "block_size": TOKENS, "learning_rate": RATE, "seed": SEED}
    options |= {"num_train_epochs": 1, "sample_tokens": 0, "mixed_precision": PRECISION}
    call = Step.__call__

    def ticking(*args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        tick()
        return output

    with mock.patch.object(Step, "__call__", ticking):
        if status := dpo.main([f"--{name}={value}" for name, value in options.items()]):
            sys.exit(status)
    return [json.loads(line)["loss"] for line in (output / "run" / "metrics.jsonl").read_text().splitlines()]


def trainer(inputs: Path, output: Path, tick: Tick, ours: bool = False, **settings: Any) -> list[float]:
    """It is given the pairs in the recipe's order, so the losses must agree."""
    import datasets
    import trl

    rows = [json.loads(line) for line in (inputs / "train.jsonl").read_text().splitlines()]
    rows = [rows[index] for index in np.random.default_rng([SEED, 0]).permutation(len(rows))]
    common: dict[str, Any] = {"num_train_epochs": 1}
    common |= {"per_device_train_batch_size": BATCH, "max_length": TOKENS, "learning_rate": RATE}
    common |= {"train_sampling_strategy": "sequential", "bf16": PRECISION == "bf16", "use_cpu": DEVICE == "cpu"}
    common |= {"logging_steps": 1, "save_strategy": "no", "report_to": []}
    run = (trainers if ours else trl).DPOTrainer(
        str(inputs),
        args=trl.DPOConfig(str(output), **common | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[whole_runs.Ticks(tick)],
    )
    run.train()
    return [line["loss"] for line in run.state.log_history if "loss" in line]


# TRL 1.20 has no padding-free DPO. With one pair in each micro-batch, only the shorter side is padded.
_TUNED: dict[str, Any] = {"gradient_checkpointing": False, "pad_to_multiple_of": None, "precompute_ref_log_probs": True}
_SINGLE: dict[str, Any] = _TUNED | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH}
CONTENDERS: dict[str, Callable[[Path, Path, Tick], list[float]]] = {
    "DPOTrainer, defaults": trainer,
    "DPOTrainer, tuned": functools.partial(trainer, **_TUNED),
    "DPOTrainer, tuned, one pair at a time": functools.partial(trainer, **_SINGLE),
    "DPOTrainer, tuned, one pair at a time, compiled": functools.partial(trainer, **_SINGLE, torch_compile=True),
    "our DPOTrainer, defaults": functools.partial(trainer, ours=True),
    "our DPOTrainer, tuned": functools.partial(trainer, ours=True, **_TUNED),
    "recipe": recipe,
    "recipe, checkpointing": functools.partial(recipe, gradient_checkpointing=True),
    "recipe, compiled": functools.partial(recipe, compile="on"),
}
BASELINE = "DPOTrainer, defaults"


def measure(contender: str, inputs: Path, output: Path) -> dict[str, Any]:
    family = transformers.AutoConfig.from_pretrained(inputs).model_type
    modules = [f"transformers.models.{family}.modeling_{family}", "transformers.optimization"]
    for module in modules + ["trl.trainer.dpo_trainer"] * ("DPOTrainer" in contender):  # Imports are not timed.
        importlib.import_module(module)
    measured: dict[str, Any] = {}

    def tick() -> None:
        measured["peak_bytes"] = whole_runs.peak_bytes()
        measured["seconds"] = time.perf_counter() - began

    began = time.perf_counter()
    losses = CONTENDERS[contender](inputs, output, tick)
    return measured | {"losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2")
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--pairs", type=int, default=3 * BATCH)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="default: all that do not ask for compilation")
    args = whole_runs.parse(parser, measure)
    chosen = [BASELINE, *(args.only or (name for name in CONTENDERS if not name.endswith("compiled")))]
    write = functools.partial(write_inputs, shape=args.shape, layers=args.layers, count=args.pairs)
    runs = whole_runs.run_all("benchmarks.dpo", chosen, args.repeats, write)
    rows = whole_runs.table(runs, BASELINE)
    expected, tolerance = runs[BASELINE][0]["losses"], 1e-4 if PRECISION == "no" else 3e-2
    for name, its in runs.items():
        rows[name]["agrees"] = "yes" if all(np.allclose(run["losses"], expected, 0, tolerance) for run in its) else "NO"
    print(report.table_of(rows, results.hardware(DEVICE)))
    workload = f"{args.shape}, {args.layers or 'all'} layers, {args.pairs} pairs"
    print(f"Written to {results.record(args.output, DEVICE, 'dpo', workload, runs)}")
    sys.exit(any(row["agrees"] != "yes" for row in rows.values()))


if __name__ == "__main__":
    main()
