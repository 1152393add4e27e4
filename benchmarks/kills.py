"""Kill the recipe at random moments, resume it each time, and compare the result with an unbroken run's.

    python benchmarks/kills.py --kills 20
    python benchmarks/kills.py --kills 20 --mixed_precision fp16 --capture on      # other flags go to the recipe

It trains a tiny GPT-2 with dropout and accumulation on the CPU. Every other SIGKILL is aimed at a save. Unix only.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import re
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

_RECIPE = str(Path(__file__).parents[1] / "recipes" / "clm.py")
_SAVE_EVERY = 3


def make_inputs(folder: Path) -> None:
    text = topics["assignment"]
    (folder / "text.txt").write_text(text, encoding="utf-8")
    tokenizer = GPT2Tokenizer().train_new_from_iterator([text], vocab_size=400, show_progress=False)
    tokenizer.save_pretrained(folder / "model")
    shape = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **shape)).save_pretrained(folder / "model")


def train(flags: list[str], log: Path) -> None:
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = [_RECIPE, *flags]
    runpy.run_path(_RECIPE, run_name="__main__")


def start(flags: list[str], log: Path) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["accel_ext.finetune", "transformers.models.gpt2.modeling_gpt2"])
    process = context.Process(target=train, args=(flags, log), daemon=True)
    process.start()
    return process


def wait_until(condition: Callable[[], bool], process: BaseProcess, log: Path) -> None:
    while not condition():
        if not process.is_alive():
            sys.exit(f"the run ended before it could be killed:\n{log.read_text()[-2000:]}")
        time.sleep(0.0005)


def unfinished_saves(folder: Path, since: float) -> list[str]:
    """A checkpoint is written under another name, and renamed when it is whole."""
    names = []
    for entry in os.scandir(folder):
        if "step_" in entry.name and not re.fullmatch(r"step_\d+", entry.name):
            with contextlib.suppress(FileNotFoundError):
                names += [entry.name] * (entry.stat().st_ctime >= since)
    return names


def kill_once(process: BaseProcess, folder: Path, after: int, in_save: bool, rng: random.Random, log: Path) -> bool:
    """Kill the run soon after it passes update `after`. Return whether that cut a save short."""
    since, metrics = time.time(), folder / "metrics.jsonl"

    def has_passed() -> bool:
        return metrics.exists() and metrics.stat().st_mtime > since and metrics.read_text().count("\n") >= after

    wait_until(has_passed, process, log)
    if in_save:
        wait_until(lambda: bool(unfinished_saves(folder, since)), process, log)
    time.sleep(rng.uniform(0, 0.01 if in_save else 0.08))
    process.kill()
    process.join()
    return bool(unfinished_saves(folder, since))


def outcome(folder: Path) -> tuple[dict[str, torch.Tensor], list[dict[str, float]]]:
    lines = [
        json.loads(line) | {"tokens_per_second": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]
    return load_file(next(folder.glob("*.safetensors"))), lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    arguments, extra = parser.parse_known_args()
    os.environ |= {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    rng, updates = random.Random(0), 10 * arguments.kills + 30
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        make_inputs(root)
        log, unbroken, broken = root / "log.txt", root / "unbroken", root / "broken"
        flags = [f"--model_name_or_path={root}/model", f"--train_file={root}/text.txt", f"--cache_dir={root}/cache"]
        flags += [f"--max_train_steps={updates}", f"--checkpointing_steps={_SAVE_EVERY}", "--save_total_limit=1"]
        flags += ["--per_device_train_batch_size=4", "--gradient_accumulation_steps=2", "--learning_rate=1e-3"]
        flags += ["--resume_from_checkpoint=latest", "--sample_tokens=0", *extra]

        moments, inside = sorted(rng.sample(range(1, updates - 30), arguments.kills)), 0
        for index, after in enumerate(moments):
            inside += kill_once(start([*flags, f"--output_dir={broken}"], log), broken, after, index % 2 == 0, rng, log)
        for folder in (broken, unbroken):
            process = start([*flags, f"--output_dir={folder}"], log)
            process.join()
            if process.exitcode:
                sys.exit(log.read_text()[-2000:])

        (weights, lines), (expected_weights, expected_lines) = outcome(broken), outcome(unbroken)
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
        if lines != expected_lines or [line["step"] for line in lines] != list(range(1, updates + 1)):
            sys.exit("metrics.jsonl differs from the unbroken run's")
        print(f"{arguments.kills} kills in {updates} updates, {inside} inside a save: weights and metrics identical")


if __name__ == "__main__":
    main()
