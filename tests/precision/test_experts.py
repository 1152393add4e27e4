"""Fused experts run in the dtype of autocast, as linear layers do."""

import pytest
import torch

from accel_ext import PrecisionPolicy
from accel_ext._private import torch_ops
from accel_ext.causal_lm import causal_lm_loss
from tests.support import MODES, accelerator_on, own_loss, plain_loop, tiny_lm, token_batches


class GroupedProducts(torch_ops.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "grouped_mm" in str(func):
            self.dtypes.add(args[1].dtype)
        return func(*args, **(kwargs or {}))


def experts(family="mixtral"):
    return tiny_lm(family, num_local_experts=4, num_experts_per_tok=2)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(("kept", "dtype"), [((), torch.bfloat16), (("experts",), torch.float32)])
def test_the_products_are_in_half_unless_kept_in_fp32(family, kept, dtype):
    accelerator = accelerator_on("cpu", "bf16", precision_policy=PrecisionPolicy(keep_fp32=kept))
    model, batch = accelerator.prepare(experts(family)), token_batches(1)[0]
    with GroupedProducts() as products:
        own_loss(model, batch).backward()
    assert products.dtypes == {dtype}
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())
    with GroupedProducts() as products, accelerator.full_precision():
        own_loss(model, batch)
    assert products.dtypes == {torch.float32}


@pytest.mark.parametrize("mode", MODES)
def test_a_step_follows_the_loop_over_single_experts(mode, device):
    if device == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no grouped kernel for this GPU")
    reference, batches = experts().to(device), token_batches(5, device=device)
    reference.set_experts_implementation("eager")
    losses, norms = plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches, None, "bf16")
    accelerator, model = accelerator_on(device, "bf16"), experts()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, **MODES[mode])
    outputs = [step(batch) for batch in batches]
    assert [out.loss.item() for out in outputs] == pytest.approx(losses, rel=2e-3)
    assert [out.grad_norm.item() for out in outputs] == pytest.approx(norms, rel=2e-2)
    assert step.stats.replays == 3 * MODES[mode]["capture"] and "Graph break" not in step.explain()
