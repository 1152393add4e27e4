"""Four processes under the profile for hybrid sharding, against one."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from accel_ext import Accelerator
from accel_ext.causal_lm import causal_lm_loss
from tests.support import assert_same, own_loss, plain_loop, tiny_lm, token_batches


def main(folder):
    accelerator, batches = Accelerator(gradient_accumulation_steps=2), token_batches(2, rows=8)
    reference, model = tiny_lm(vocab_size=131), tiny_lm(vocab_size=131)
    _, norms = plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches, clip=1.0)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    with mock.patch("accel_ext.precision.layout.has_room_for_whole_gradients", return_value=False):
        step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0)
    for batch, norm in zip(batches, norms, strict=True):
        for row in batch["input_ids"][accelerator.process_index :: 4, None]:
            output = step({"input_ids": row, "labels": row})
        assert output.grad_norm.item() == pytest.approx(norm, rel=1e-5)
        accelerator.save_state(folder / "checkpoint")
        accelerator.load_state(folder / "checkpoint")
    assert step.last_check.status == "passed"
    assert_same({name: value.full_tensor() for name, value in model.state_dict().items()}, reference, 1e-5)
    norm = model.model.norm.weight
    facts = [accelerator.num_processes, norm.numel() // norm.to_local().numel()]
    (folder / f"facts_{accelerator.process_index}.json").write_text(json.dumps(facts))
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
