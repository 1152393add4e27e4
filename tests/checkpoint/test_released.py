"""Checkpoints that version 0.1.0 wrote resume to the very bits that it reached itself.

Running this file with that version on the path writes them again.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from accel_ext import PrecisionPolicy, WeightedLoss
from tests.support import MODES, accelerator_on, assert_same

FOLDER = Path(__file__).with_name("released")
LAYOUTS = {"compact": "fp16", "fp32": "bf16"}
SAVED_AFTER = 7  # in the middle of a window


def loss_fn(model, batch):
    """It has no matrix product, whose rounding would depend on the processor."""
    noise = torch.rand(model.weight.shape)
    return WeightedLoss((model.weight.float() * batch["x"] - noise).square().mean(), batch["weight"])


class ExactRoots(TorchDispatchMode):
    """torch takes square roots from MKL, whose last bit depends on the processor. NumPy's are correctly rounded."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.sqrt.default:
            return torch.tensor(np.sqrt(args[0].numpy()))
        return func(*args, **(kwargs or {}))


def start(layout, mode):
    policy = PrecisionPolicy(master_weights=layout)
    accelerator = accelerator_on("cpu", LAYOUTS[layout], gradient_accumulation_steps=2, precision_policy=policy)
    model = torch.nn.Linear(16, 4, bias=False)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01, betas=(0.5, 0.75)))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer.optimizer, 0.9)
    return accelerator, model, accelerator.make_step(loss_fn, model, optimizer, schedule, **MODES[mode])


def train(step, calls):
    with ExactRoots():
        for call in calls:
            step({"x": torch.arange(16.0) / (8 + call), "weight": torch.tensor(1.0 + call % 3)})


@pytest.mark.parametrize("mode", ["eager", "capture"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_resumes_bit_for_bit(layout, mode):
    accelerator, model, step = start(layout, mode)
    accelerator.load_state(FOLDER / layout)
    train(step, range(SAVED_AFTER, 16))
    assert_same(accelerator.get_state_dict(model), load_file(FOLDER / f"{layout}.safetensors"))


if __name__ == "__main__":
    for layout in LAYOUTS:
        torch.manual_seed(0)
        accelerator, model, step = start(layout, "eager")
        train(step, range(SAVED_AFTER))
        accelerator.save_state(FOLDER / layout)
        train(step, range(SAVED_AFTER, 16))
        save_file(accelerator.get_state_dict(model), FOLDER / f"{layout}.safetensors")
