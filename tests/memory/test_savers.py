import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from accel_ext import trainers
from accel_ext.causal_lm import causal_lm_loss, plan_memory, save_memory
from accel_ext.causal_lm.plan.memory import LiveBytes
from accel_ext.finetune.run import budget
from accel_ext.memory import offload, tiles
from tests.quantised import with_lora
from tests.support import MODES, accelerator_on, assert_same, own_loss, plain_loop, tiny_config, tiny_lm, token_batches
from tests.trainers.support import trainer_of

ALL = {"tile": 5, "offload": True}


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)


def padded(count, device="cpu"):
    batches = token_batches(count, rows=3, device=device)
    for batch in batches:
        batch["attention_mask"] = (torch.arange(16) < torch.tensor([[16], [9], [4]])).long().to(device)
        batch["labels"].masked_fill_(batch["attention_mask"] == 0, -100)[:, :2] = -100
    return batches


@pytest.mark.parametrize(
    ("family", "lora", "mode", "savers"),
    [
        ("llama", False, "both", {"checkpointed_blocks": 1}),
        ("llama", False, "eager", {"checkpointed_blocks": 0, "tile": 5}),
        ("llama", True, "both", ALL),
        ("gpt2", False, "capture", ALL),
        ("gemma2", True, "eager", ALL),
        ("mixtral", False, "eager", ALL),
    ],
)
def test_savers_change_no_gradient(family, lora, mode, savers, device):
    reference, model = ((with_lora(tiny_lm(family)) if lora else tiny_lm(family)).to(device) for _ in range(2))
    plain_loop(own_loss, reference, sgd(reference), padded(1, device))
    save_memory(model, **savers)
    accelerator = accelerator_on(device)
    step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, sgd(model)), **MODES[mode])
    step(padded(1, device)[0])
    assert_same(model, reference, 1e-5)
    assert step.last_check.status == "passed" and step.explain().count("Memory: ") == sum(
        map(bool, savers.values())
    ) + (savers is ALL)


def test_a_trainer_uses_them(tmp_path):
    def train(savers):
        trainer = trainer_of(trainers.Trainer, tmp_path)
        if savers:
            save_memory(trainer.model, **savers)
        trainer.train()
        return trainer

    ours = train(ALL)
    assert_same(ours.model, train(None).model, 1e-5)
    assert "tiles of 5" in ours.step.explain() and ours.step.last_check.status == "passed"


@pytest.mark.filterwarnings("ignore:.*the step goes on without")
@pytest.mark.parametrize(
    ("module", "name", "path"), [(tiles, "_in_tiles", "tiles"), (offload, "_parked", "main memory")]
)
def test_the_check_drops_one_that_is_wrong(module, name, path, monkeypatch):
    right = getattr(module, name)
    wrong = (lambda *args: right(*args).roll(1, 1)) if module is tiles else (lambda tensor: right(tensor.roll(1, 1)))
    monkeypatch.setattr(module, name, wrong)
    reference, model, accelerator = tiny_lm(), tiny_lm(), accelerator_on()
    plain_loop(own_loss, reference, sgd(reference), token_batches(1))
    save_memory(model, **ALL)
    step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, sgd(model)))
    step(token_batches(1)[0])
    assert path in step.last_check.dropped[0]
    assert_same(model, reference, 1e-5)


def test_each_saver_lowers_the_plan_and_tiles_lower_a_real_peak():
    config = tiny_config(num_hidden_layers=6, intermediate_size=512, max_position_embeddings=512)
    ladder = [(0, None, False), (3, None, False), (6, None, False), (6, 32, False), (6, 32, True)]
    rows = [
        plan_memory(config, batch_size=1, block_size=512, layouts=["fp32"], checkpointing=[n], tile=t, offload=o).rows[
            0
        ]
        for n, t, o in ladder
    ]
    sizes = [row.activations for row in rows]
    assert sizes == sorted(set(sizes), reverse=True) and rows[-1].host == 6 * 512 * 32 * 4

    def peak(tile):
        model, accelerator = (
            tiny_lm(**{k: getattr(config, k) for k in ("num_hidden_layers", "intermediate_size")}),
            accelerator_on(),
        )
        save_memory(model, tile=tile)
        step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, sgd(model)), check=False)
        step(batch := token_batches(1, 1, 512)[0])
        with LiveBytes() as live:
            step(batch)
        return live.peak

    assert peak(32) == pytest.approx(sizes[3], rel=0.15) and peak(None) > 2 * peak(32)


def test_bad_numbers_are_refused():
    for savers in ({"checkpointed_blocks": 3}, {"tile": 0}):
        with pytest.raises(ValueError, match="the 2 blocks"):
            save_memory(tiny_lm(), **savers)


@pytest.mark.processes
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it limits the process's memory on Linux")
def test_a_step_survives_a_real_limit_on_allocation(device):
    command = [sys.executable, "-m", "tests.memory.limited", device]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_budget_holds_on_a_device_with_no_index():
    budget.hold_to(2**30, torch.device("cuda"))
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**31, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
