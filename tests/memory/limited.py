"""A window whose second micro-batch does not fit in what the process may allocate."""

import resource
import sys
import warnings

import psutil
import pytest
import torch

from accel_ext.causal_lm import causal_lm_loss
from accel_ext.finetune.run.budget import hold_to
from tests.support import EAGER, accelerator_on, assert_same, tiny_lm, token_batches

MIB = 2**20


def train(device, room):
    accelerator = accelerator_on(device, gradient_accumulation_steps=2)
    model = tiny_lm(num_hidden_layers=8, intermediate_size=2048, attention_dropout=0.1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, **EAGER)
    step(token_batches(1, device=device)[0])
    if room and device == "cuda":
        hold_to(torch.cuda.memory_reserved() + room, accelerator.device)
    elif room:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, resource.RLIM_INFINITY))
    assert step(token_batches(1, 32, 64, device)[0]).updated  # It keeps 64 MiB in each block.
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    return model


if __name__ == "__main__":
    torch.set_num_threads(1)
    hold_to(1 << 50, torch.device(sys.argv[1]))
    with warnings.catch_warnings(action="error"):
        expected = train(sys.argv[1], None)
    with pytest.warns(UserWarning, match="memory ran out") as told:
        found = train(sys.argv[1], 200 * MIB)
    assert ["4 of 8" in str(told[0].message), "8 of 8" in str(told[1].message)] == [True, True]
    assert_same(found, expected, 1e-5)
