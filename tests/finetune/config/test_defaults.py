"""What the recipe chooses for a GPU, and that it never overrules a choice."""

import os
import subprocess
import sys

import pytest
import torch
from accelerate.utils import TorchDynamoPlugin

from accel_ext.finetune.config import defaults
from tests.finetune.support import ROOT

PROFILES = ROOT / "accelerate_configs"


def test_bf16_from_ampere_on_and_fp16_before():
    cards = [None, (6, 0), (7, 5), (8, 0), (8, 9), (12, 0)]
    assert [defaults.best_precision(card).name for card in cards] == ["no", "fp16", "fp16", "bf16", "bf16", "bf16"]


@pytest.mark.parametrize(
    ("launch", "chosen"),
    [
        ([], False),
        (["--config_file", str(ROOT / "recipes/launch.yaml")], False),
        (["--config_file", str(PROFILES / "cpu.yaml")], True),
        (["--mixed_precision", "no"], True),
        (["--mixed-precision=no", "--num_processes", "1"], True),
    ],
)
def test_the_launchers_own_default_is_not_taken_for_a_choice(launch, chosen, monkeypatch, tmp_path):
    command = ["python", "bin/accelerate", "launch", *launch, "clm.py", "--mixed_precision", "fp16"]
    monkeypatch.setattr(defaults, "_launch", lambda: (defaults.launcher_arguments(command), {}))
    monkeypatch.setattr(defaults, "default_config_file", tmp_path / "none.yaml")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert (defaults.choose_precision(defaults.Options()).why == "from the launcher") == chosen
    assert defaults.choose_precision(defaults.Options(mixed_precision="fp16")).name == "fp16"


def test_a_variable_set_by_hand_is_obeyed(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert defaults.choose_precision(defaults.Options()) == ("no", "from the launcher")


@pytest.mark.processes
def test_under_the_real_launcher(flags, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", ROOT / "recipes/launch.yaml"]
    environment = os.environ | {"HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [*launch, ROOT / "recipes/clm.py", *flags("out")]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "no (the default without" in done.stdout and "not captured (the default on cpu)" in done.stdout
    assert done.stdout.count("Compile: ") == 1
    assert all("update" in line for line in done.stderr.splitlines() if line.strip()), "more than the progress bar"


def test_what_the_launcher_was_told_is_obeyed(recipe, monkeypatch):
    command = ["accelerate", "launch", "--mixed_precision", "no", "--dynamo_backend", "no", "clm.py"]
    monkeypatch.setattr(defaults, "_launch", lambda: (defaults.launcher_arguments(command), {}))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    told = recipe(max_train_steps=1).out
    assert "no (from the launcher)" in told and "not compiled (compile=False)" in told


def test_a_sample_compiles_nothing(recipe, monkeypatch):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    monkeypatch.setattr(TorchDynamoPlugin, "to_kwargs", lambda self: {"backend": counting})
    assert "sample " in recipe(sample_tokens=4).out
    assert not graphs


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_no_flags_give_half_precision_compiled_and_captured(recipe, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    run = recipe(max_train_steps=8)
    assert f"mixed precision: {'bf16' if torch.cuda.get_device_capability() >= (8, 0) else 'fp16'}" in run.out
    assert run.results["step_stats"]["replays"] >= 4 and run.results["step_stats"]["compiles"] > 0
