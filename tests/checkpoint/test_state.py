import gc
import json
import os
import random
import shutil
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
from accelerate.utils import GradScalerKwargs, ProjectConfiguration
from torch.utils.data import DataLoader

from accel_ext import CheckpointError
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.checkpoint import FORMAT_VERSION, latest_checkpoint, prune_checkpoints
from tests.support import (
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    regression_batches,
    reset_accelerate,
    stock_loop,
    tiny_lm,
    token_batches,
    weights,
)


def start(accelerator=None, **options):
    accelerator, model = accelerator or accelerator_on(**options), mlp(dropout=0.2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return accelerator, *accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9))


def train(run, count):
    accelerator, model, optimizer, schedule = run
    stock_loop(accelerator, mse, model, optimizer, regression_batches(count), schedule)
    return weights(model)


@pytest.mark.parametrize("stop", [3, 7, 10, 11], ids=["mid-window", "end of epoch", "second epoch", "between updates"])
@pytest.mark.parametrize("way", ["stock loop", "eager", "capture", "both"])
def test_resume_is_bit_exact_at_any_batch(way, stop, tmp_path):
    def run(resume):
        scaling = [GradScalerKwargs(init_scale=2.0**15, growth_interval=2)]
        accelerator, model, optimizer, schedule = start(
            mixed_precision="fp16", gradient_accumulation_steps=2, kwargs_handlers=scaling
        )
        rows = [{key: value[0] for key, value in batch.items()} for batch in regression_batches(21)]
        loader = accelerator.prepare(DataLoader(rows, batch_size=3, shuffle=True))
        if resume:
            torch.manual_seed(99)
            accelerator.load_state(tmp_path)
        if way != "stock loop":
            step = accelerator.make_step(mse, model, optimizer, schedule, **MODES[way])
        done = stop if resume else 0
        while done < 21:
            for batch in accelerator.skip_first_batches(loader):
                stock_loop(accelerator, mse, model, optimizer, [batch], schedule) if way == "stock loop" else step(
                    batch
                )
                done += 1
                if done == stop:
                    accelerator.save_state(tmp_path)
        return weights(model), accelerator.scaler.get_scale(), schedule.get_last_lr(), torch.rand(1)

    assert_same(run(resume=False), run(resume=True))


def test_weighted_windows_and_a_plain_schedule_resume(tmp_path, device):
    batches = token_batches(8, device=device)
    batches[0]["labels"][:, 4:] = -100

    def run(first):
        accelerator, model = (
            accelerator_on(device, "fp16", gradient_accumulation_steps=2),
            tiny_lm(tie_word_embeddings=True),
        )
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n))
        step = accelerator.make_step(causal_lm_loss, model, optimizer, schedule, **MODES["capture"])
        if first:
            accelerator.load_state(tmp_path)
        for index in range(first, 8):
            if index == 4 and not first:
                accelerator.save_state(tmp_path)
            step(batches[index])
        return model

    assert_same(run(0), run(4), 0 if device == "cpu" else 1e-4)


def test_checkpoints_pass_between_stock_and_us(tmp_path):
    for writer, reader in (("stock", "ours"), ("ours", "stock")):
        runs = {}
        for name in (writer, reader):
            reset_accelerate()
            run = start(accelerate.Accelerator(cpu=True) if name == "stock" else None)
            if name == writer:
                train(run, 3)
                run[0].save_state(tmp_path / writer)
            else:
                run[0].load_state(tmp_path / writer)
            runs[name] = train(run, 3)
        assert_same(runs["stock"], runs["ours"])


def test_format_1_still_opens():
    """`format_1` was written by `start()` and `train(run, 3)`, in fp16."""
    folder = Path(__file__).with_name("format_1")
    run = start(mixed_precision="fp16")
    run[0].load_state(folder)
    assert_same(run[1], safetensors.torch.load_file(folder / "model.safetensors"))
    train(run, 1)
    assert run[3].get_last_lr() == pytest.approx([0.01 * 0.9**4]) and run[2].state[run[1][0].weight]["step"] == 4


@pytest.mark.parametrize("writer", ["ours", "stock"])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_damage_to_any_file_is_named_and_nothing_is_loaded(tmp_path, damage, writer):
    run = start(accelerate.Accelerator(cpu=True) if writer == "stock" else None)
    train(run, 2)
    run[0].save_state(tmp_path / "good")
    for name in os.listdir(tmp_path / "good"):
        path = shutil.copytree(tmp_path / "good", tmp_path / f"bad {name}") / name
        path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-20])
        accelerator, model, *_ = start()
        with pytest.raises(CheckpointError, match=f": {name}"):
            accelerator.load_state(path.parent)
        assert_same(model, mlp())


def test_other_model_newer_format_and_other_process_count_are_refused(tmp_path):
    start()[0].save_state(tmp_path)
    accelerator, model = accelerator_on(), mlp(seed=1)
    model[4] = torch.nn.Linear(16, 5)
    accelerator.prepare(model)
    with pytest.raises(CheckpointError, match=r"another model.*4\.(weight|bias)"):
        accelerator.load_state(tmp_path)
    assert_same(model[0], mlp(seed=1)[0])
    manifest = json.loads((tmp_path / "accel_ext.json").read_text())
    for change, message in (({"format_version": FORMAT_VERSION + 1}, "Upgrade"), ({"num_processes": 2}, "2 process")):
        (tmp_path / "accel_ext.json").write_text(json.dumps(manifest | change))
        with pytest.raises(CheckpointError, match=message):
            start()[0].load_state(tmp_path)
    start()[0].load_state(tmp_path, allow_process_change=True)


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)

    def state_dict(self):
        return {"payload": self}

    def load_state_dict(self, state):
        pass


def test_loading_runs_no_pickled_code(tmp_path):
    accelerator = start()[0]
    accelerator.register_for_checkpointing(Touch(tmp_path / "ran"))
    accelerator.save_state(tmp_path / "checkpoint")
    with pytest.raises(CheckpointError, match="pickled"):
        accelerator.load_state(tmp_path / "checkpoint")
    assert not (tmp_path / "ran").exists()


def test_full_disk_loses_nothing(tmp_path):
    project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
    run = start(project_config=project)
    accelerator, saved = run[0], train(run, 1)
    accelerator.save_state()
    train(run, 1)

    def fill_disk(models, weights, folder):
        Path(folder, "scheduler.bin").symlink_to("/dev/full")

    with accelerator.register_save_state_pre_hook(fill_disk), pytest.raises(CheckpointError, match="disk"):
        accelerator.save_state()
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_0"]
    accelerator.load_state()
    assert_same(run[1], saved)
    accelerator.save_state()
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]


class Killed(BaseException):
    pass


def test_interrupted_overwrite_leaves_the_old_state_or_the_new(tmp_path, monkeypatch):
    outcomes = set()
    for moves_allowed in range(8):
        folder, run = tmp_path / str(moves_allowed), start()
        states = [train(run, 1)]
        run[0].save_state(folder)
        (folder / "notes.txt").write_text("mine")
        states.append(train(run, 1))
        budget = iter(range(moves_allowed))

        def limited(move, budget=budget):
            def call(self, target):
                if next(budget, None) is None:
                    raise Killed
                return move(self, target)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", limited(Path.rename))
            patch.setattr(Path, "replace", limited(Path.replace))
            try:
                run[0].save_state(folder)
            except Killed:
                outcomes.add("killed")
        accelerator, model, _, schedule = start()
        accelerator.load_state(folder)
        outcomes.add(schedule.scheduler.last_epoch)
        assert_same(model, states[schedule.scheduler.last_epoch - 1])
        assert (folder / "notes.txt").read_text() == "mine"
    assert outcomes == {1, 2, "killed"}


def test_latest_and_pruning_pass_over_damage(tmp_path):
    accelerator = start()[0]
    for number in random.Random(0).sample([2, 9, 10, 11], 4):
        accelerator.save_state(tmp_path / f"step_{number}")
    (tmp_path / "step_11" / "optimizer.bin").unlink()
    (tmp_path / "step_12").mkdir()
    with pytest.warns(UserWarning, match="step_11"):
        assert latest_checkpoint(tmp_path) == tmp_path / "step_10"
        prune_checkpoints(tmp_path, 2)
    assert sorted(os.listdir(tmp_path)) == ["step_10", "step_11", "step_12", "step_9"]
    assert latest_checkpoint(tmp_path / "nowhere") is None


def test_weights_that_share_a_storage_are_all_saved(tmp_path):
    def build(value):
        return torch.nn.ParameterList(torch.full((2, 3), value).unbind())

    accelerator = accelerator_on()
    accelerator.prepare(build(1.0))
    accelerator.save_state(tmp_path)
    assert len(safetensors.torch.load_file(tmp_path / "model.safetensors")) == 2
    accelerator = accelerator_on()
    model = accelerator.prepare(build(0.0))
    accelerator.load_state(tmp_path)
    assert_same(model, build(1.0))


@pytest.mark.parametrize("mode", ["eager", "compile"])
def test_save_pretrained_after_training_gives_the_same_logits(mode, tmp_path):
    accelerator, model, batch = accelerator_on(), tiny_lm(tie_word_embeddings=True), token_batches(1)[0]
    accelerator.make_step(
        causal_lm_loss, *accelerator.prepare(model, torch.optim.AdamW(model.parameters())), **MODES[mode]
    )(batch)
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(**batch).logits, model(**batch).logits)


def test_plain_schedule_outlives_its_step(tmp_path):
    def start_plain():
        accelerator, model = accelerator_on(), mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n))
        return (
            accelerator,
            lambda: accelerator.make_step(mse, model, optimizer, schedule)(regression_batches(1)[0]),
            schedule,
        )

    accelerator, run_one, _ = start_plain()
    run_one()
    gc.collect()
    accelerator.save_state(tmp_path)
    accelerator, run_one, schedule = start_plain()
    accelerator.load_state(tmp_path)
    run_one()
    assert schedule.get_last_lr() == pytest.approx([0.1 / 3])


def test_state_is_loaded_on_the_host_unless_the_caller_says_otherwise(tmp_path, monkeypatch):
    """Left to choose, stock Accelerate loads it all on to a GPU when there are several."""
    asked, accelerator = [], accelerator_on()
    accelerator.prepare(mlp())
    accelerator.save_state(tmp_path)
    monkeypatch.setattr("accelerate.Accelerator.load_state", lambda *_, **kwargs: asked.append(kwargs["map_location"]))
    accelerator.load_state(tmp_path)
    accelerator.load_state(tmp_path, map_location="on_device")
    assert asked == ["cpu", "on_device"]
