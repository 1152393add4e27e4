"""A crash, a signal or a full disk costs as little of a run as it can, and the run says what is left."""

import errno
import itertools
import json
import os
import shutil
import signal
import tempfile
import threading
import time
import types
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from accel_ext import Step
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.checkpoint import folders
from accel_ext.finetune import Training, checkpoints
from accel_ext.finetune.files import tensor_files
from accel_ext.finetune.run.signals import Stopped, StopRequest
from recipes import clm
from tests.finetune.adapters import loss_of
from tests.finetune.support import assert_same_run, put_on_the_hub


def at_call(number, action, function):
    """`function`, whose call of this number begins with `action()`."""
    calls = itertools.count(1)
    return lambda *args, **kwargs: (next(calls) == number and action(), function(*args, **kwargs))[1]


def throw(error):
    raise error


def test_checkpoints_are_written_by_the_clock_and_pruned(recipe, monkeypatch):
    unbroken, now, record = recipe("unbroken", max_train_steps=9), [0], Training.record
    assert unbroken.checkpoints == ["step_9"]

    def slowly(*args):
        now[0] += 31
        record(*args)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoints, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
        patch.setattr(Training, "record", at_call(8, lambda: 1 / 0, slowly))
        recipe(max_train_steps=9)
    assert sorted(path.name for path in unbroken.folder.with_name("out").glob("step_*")) == ["step_4", "step_6"]
    assert_same_run(recipe(max_train_steps=9, resume_from_checkpoint="latest"), unbroken)


def test_a_signal_gives_up_the_work_under_way_and_the_resumed_run_is_the_same(recipe, gpt2, monkeypatch):
    options = {"model_name_or_path": gpt2, "gradient_accumulation_steps": 3, "eval_steps": 2, "keep_best": True}
    options |= {"resume_from_checkpoint": "latest", "max_train_steps": 4, "per_device_train_batch_size": 1}
    armed, handler = [], signal.getsignal(signal.SIGTERM)

    def loss(model, batch):
        result = causal_lm_loss(model, batch)
        if armed:
            signal.raise_signal(armed.pop())
            pytest.fail("the forward pass went on")
        return result

    monkeypatch.setattr(clm, "causal_lm_loss", loss)
    unbroken = recipe("unbroken", **options)
    for method, call, action, number, step in (
        ("__call__", 6, armed.append, signal.SIGINT, 1),  # in an update's last forward pass
        ("evaluate", 1, signal.raise_signal, signal.SIGTERM, 2),
        ("__call__", 5, lambda number: os.kill(os.getpid(), number), signal.SIGTERM, 3),  # between two micro-batches
    ):
        with monkeypatch.context() as patch:
            patch.setattr(Step, method, at_call(call, lambda: action(number), getattr(Step, method)))  # noqa: B023
            stopped = recipe(fails=True, **options)
        assert (stopped.status, stopped.checkpoints[-1]) == (128 + number, f"step_{step}")
    assert signal.getsignal(signal.SIGTERM) == handler
    assert "--resume_from_checkpoint latest" in recipe(fails=True).error
    assert_same_run(recipe(**options), unbroken)


def test_a_signal_is_heard_inside_a_backward_pass_that_runs_no_python():
    weights = [torch.eye(400, requires_grad=True) for _ in range(50)]
    result = torch.ones(400, 400)
    for weight in weights:
        result = result @ weight

    def signal_once_it_has_begun():
        while weights[-1].grad is None:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Stopped), StopRequest(1, lambda: True, lambda: weights):
        threading.Thread(target=signal_once_it_has_begun).start()
        result.sum().backward()
    assert weights[0].grad is None


def test_a_lora_checkpoint_is_an_adapter_with_no_copy_of_the_base(short, llama):
    run = short(model_name_or_path=llama, lora_rank=2, add_tokens="<a>", checkpointing_steps=1, eval_steps=1)
    first = run.folder / "step_1"
    assert run.column("eval_loss")[0] == loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(first), first)
    assert [path.name for path in first.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert load_file(first / "adapter_model.safetensors").keys() == run.weights.keys()
    assert "holds the adapter to be trained" in short(fails=True, adapter=first, overwrite_output_dir=True).error


@pytest.mark.parametrize("version", [1, 2])
def test_a_lora_checkpoint_of_each_format_resumes(version, recipe, tmp_path, monkeypatch):
    """The release of each format ran these options for three updates, and `final.safetensors` was its export.

    The base has fused experts, which the first one's rules left out.
    """
    folder = Path(__file__).parents[1] / "formats"
    checkpoint, base = folder / f"{version}" / "step_1", put_on_the_hub(folder / "base", "a/b", tmp_path, monkeypatch)
    assert json.loads((checkpoint / "accel_ext.json").read_text())["format_version"] == version
    options = {"model_name_or_path": base, "validation_file": folder / "held_out.txt", "lora_rank": 1}
    run = recipe(resume_from_checkpoint=checkpoint, max_train_steps=3, train_file=folder / "text.txt", **options)
    torch.testing.assert_close(run.weights, load_file(folder / f"{version}" / "final.safetensors"))
    assert load_file(run.folder / "step_3" / "adapter_model.safetensors").keys() == run.weights.keys()


def test_a_checkpoint_needs_none_of_the_bases_files(short, llama, tmp_path, monkeypatch):
    base = shutil.copytree(llama, tmp_path / "base")
    monkeypatch.setattr(Training, "record", at_call(1, lambda: shutil.rmtree(base), Training.record))
    run = short(fails=True, model_name_or_path=base, lora_rank=2, add_tokens="<a>", max_train_steps=1)
    assert f"the trained weights are in {run.folder / 'step_1'}" in run.error
    assert (run.folder / "step_1" / "tokenizer.json").exists()


def test_a_resume_after_the_config_changed_names_the_keys(dpo, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    dpo(model_name_or_path=base, max_train_steps=1)
    config = json.loads((base / "config.json").read_text())
    config["rope_parameters"]["rope_theta"], config["transformers_version"] = 5.0, "6"
    del config["rms_norm_eps"]
    (base / "config.json").write_text(json.dumps(config | {"sliding_window": 4}))
    error = dpo(fails=True, model_name_or_path=base, resume_from_checkpoint="latest").error
    for words in (
        "rope_parameters.rope_theta in config.json was 10000.0, is 5.0",
        "rms_norm_eps in config.json was 1e-06, is absent",
        "sliding_window in config.json was absent, is 4",
    ):
        assert words in error and error.count("config.json") == 3


def test_latest_continues_the_run_that_went_back(recipe):
    recipe(checkpointing_steps=1)
    back = recipe(resume_from_checkpoint="step_1", max_train_steps=2)
    (aside,) = back.folder.glob("abandoned-*")
    assert sorted(path.name for path in aside.iterdir()) == ["step_2", "step_3", "step_4"] and str(aside) in back.out
    assert "after update 2" in recipe(resume_from_checkpoint="latest", max_train_steps=3).out


@pytest.fixture
def fill(monkeypatch, tmp_path):
    """`fill(folder)` leaves no room under it for checkpoints, and with `export`, none for that either."""
    (tmp_path / "spare").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spare"))

    def fill(full, export=False):
        def unless_full(function):
            error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return lambda place, *args: throw(error) if place.is_relative_to(full) else function(place, *args)

        monkeypatch.setattr(folders, "commit", unless_full(folders.commit))
        if export:
            monkeypatch.setattr(tensor_files, "write", unless_full(tensor_files.write))

    return fill


def test_on_a_full_disk_the_run_goes_to_another_one(fill, short, llama, tmp_path):
    options = {"model_name_or_path": llama, "lora_rank": 2}
    whole = short("whole", **options)
    fill(tmp_path / "out", export=True)
    error = short(fails=True, checkpointing_steps=1, **options).error
    (kept,) = tmp_path.glob("spare/*/step_1")
    assert f"(No space left on device); the trained weights are in {kept}; " in error
    assert_same_run(short("resumed", resume_from_checkpoint=kept, **options), whole)


def test_with_no_room_anywhere_the_error_claims_nothing(fill, short, llama, tmp_path):
    fill(tmp_path)
    assert "there is no checkpoint" in short("fits", model_name_or_path=llama).out  # The export is smaller.
    fill(tmp_path, export=True)
    run = short(fails=True, model_name_or_path=llama)
    assert run.error.endswith("No space left on device); there is no checkpoint, so the trained weights are lost")
    assert [path.name for path in run.folder.iterdir()] == ["metrics.jsonl"] and not any(tmp_path.glob("spare/clm-*"))


def test_a_full_disk_is_one_line_whichever_library_meets_it(recipe, monkeypatch):
    monkeypatch.setattr(clm, "fine_tune", lambda options: throw(Exception("No space left on device (os error 28)")))
    assert "the disk is full" in recipe(fails=True).error
