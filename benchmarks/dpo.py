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
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers

from accel_ext import Step, trainers
from recipes import dpo

from . import results
from .workloads import _CHAT_LENGTHS, SHAPES, WORKLOADS

BATCH, TOKENS, RATE, SEED, WORDS = 8, 512, 1e-5, 42, 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISION = "bf16" if DEVICE == "cuda" else "no"
Tick = Callable[[], None]  # called after each update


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

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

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
        callbacks=[Ticks()],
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
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        measured["peak_bytes"] = torch.cuda.max_memory_reserved() if DEVICE == "cuda" else resident
        measured["seconds"] = time.perf_counter() - began

    began = time.perf_counter()
    losses = CONTENDERS[contender](inputs, output, tick)
    return measured | {"losses": losses}


def run_once(contender: str, inputs: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as output:
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HF_DATASETS_CACHE", "TMPDIR"), output)
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.dpo", "--measure", contender, str(inputs), output],
            env=os.environ | caches | {"HF_HUB_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def table(runs: dict[str, list[dict[str, Any]]], pairs: int) -> dict[str, dict[str, str]]:
    """Medians over the repeats. A contender agrees if each of its losses is near the baseline's."""
    speeds = {name: pairs / median(run["seconds"] for run in its) for name, its in runs.items()}
    best = max(speed for name, speed in speeds.items() if name.startswith("DPOTrainer"))
    expected, tolerance = runs[BASELINE][0]["losses"], 1e-4 if PRECISION == "no" else 3e-2
    return {
        name: {
            "pairs/s": f"{speeds[name]:.2f}",
            "range": "{:.2f} to {:.2f}".format(*(pairs / end(run["seconds"] for run in its) for end in (max, min))),
            "x defaults": f"{speeds[name] / speeds[BASELINE]:.2f}",
            "x best DPOTrainer": f"{speeds[name] / best:.2f}",
            "peak GiB": f"{median(run['peak_bytes'] for run in its) / 2**30:.2f}",
            "agrees": "yes" if all(np.allclose(run["losses"], expected, 0, tolerance) for run in its) else "NO",
        }
        for name, its in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2")
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--pairs", type=int, default=3 * BATCH)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="default: all that do not ask for compilation")
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return print("\n" + json.dumps(measure(args.measure[0], *map(Path, args.measure[1:]))))
    chosen = [BASELINE, *(args.only or (name for name in CONTENDERS if not name.endswith("compiled")))]
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in chosen}
    with tempfile.TemporaryDirectory() as inputs:
        write_inputs(Path(inputs), args.shape, args.layers, args.pairs)
        for name in [*runs] * args.repeats:
            runs[name].append(run_once(name, Path(inputs)))
            print(f"{name}: {runs[name][-1]}", file=sys.stderr)
    rows = table(runs, args.pairs)
    workload = f"{args.shape}, {args.layers or 'all'} layers, {args.pairs} pairs"
    path = results.record(args.output, DEVICE, "dpo", workload, runs)
    header = ["contender", *rows[BASELINE]]
    for cells in (header, ["---"] * len(header), *([name, *row.values()] for name, row in rows.items())):
        print(f"| {' | '.join(cells)} |")
    print(f"Written to {path}")
    sys.exit(any(row["agrees"] != "yes" for row in rows.values()))


if __name__ == "__main__":
    main()
