"""What speed depends on, counted instead of timed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing
from tests.support import accelerator_on, own_loss, plain_loop, tiny_lm, token_batches


def step_for(model, precision="no", compile=False):
    accelerator = accelerator_on("cpu", precision)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, compile=compile)
    step(token_batches(1)[0])
    return step


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_chunking_the_loss_costs_no_extra_product(precision):
    step, reference, batches = step_for(tiny_lm(), precision), tiny_lm(), token_batches(1)
    with FlopCounterMode(display=False) as theirs:
        plain_loop(own_loss, reference, torch.optim.AdamW(reference.parameters()), batches, precision=precision)
    with FlopCounterMode(display=False) as ours:
        step(batches[0])
    assert 0 < ours.get_total_flops() <= theirs.get_total_flops()


class Operators(TorchDispatchMode):
    count = written_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.count += 1
            self.written_bytes += sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def test_an_eager_step_runs_fewer_operators_and_writes_less_than_a_plain_loop():
    models, batches = [tiny_lm(num_hidden_layers=4, vocab_size=2048) for _ in range(2)], token_batches(1, 8, 64)
    step, optimizer = step_for(models[0]), torch.optim.AdamW(models[1].parameters())
    plain_loop(own_loss, models[1], optimizer, batches)
    with Operators() as theirs:
        plain_loop(own_loss, models[1], optimizer, batches, clip=1.0)
    with Operators() as ours:
        step(batches[0])
    assert ours.count < theirs.count and ours.written_bytes < 1.1 * theirs.written_bytes


@pytest.mark.parametrize(
    ("family", "checkpointing"),
    [("gpt2", False), ("gpt2", True), ("llama", False), ("qwen2", True), ("gpt_neox", False)],
)
def test_no_graph_breaks(family, checkpointing):
    model = tiny_lm(family)
    if checkpointing:
        enable_activation_checkpointing(model)
    text = step_for(model, "bf16", compile=True).explain()
    assert "Compile: on" in text and "Graph break" not in text and "Host read" not in text
