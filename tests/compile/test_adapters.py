"""The step's own forward for LoRA layers gives peft's result in fewer passes, and steps aside where it might not."""

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel_ext.causal_lm import causal_lm_loss
from accel_ext.fast_paths import FastPath
from tests.support import EAGER, MODES, accelerator_on, assert_same, own_loss, plain_loop, tiny_lm, token_batches

RANK = 3


def adapted(family="llama", **settings):
    config = peft.LoraConfig(r=RANK, lora_alpha=7, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(tiny_lm(family), config)


def step_of(model, precision="no", loss_fn=causal_lm_loss, **options):
    accelerator = accelerator_on(mixed_precision=precision)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.02))
    return accelerator.make_step(loss_fn, model, optimizer, **options)


def hook_the_output(model):
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    layer.lora_B["default"].register_forward_hook(lambda module, inputs, output: output.tanh())


def add_a_second(model):
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("mode", "settings", "change"),
    [
        ("both", {}, None),
        ("eager", {"family": "gpt2", "use_rslora": True}, None),
        ("eager", {"lora_dropout": 0.3}, None),
        ("eager", {"use_dora": True}, None),
        ("eager", {}, hook_the_output),
        ("eager", {}, add_a_second),
    ],
)
def test_it_trains_as_peft_does(mode, settings, change):
    ours, theirs, batches = adapted(**settings), adapted(**settings), token_batches(5)
    for model in (ours, theirs) if change else ():
        torch.manual_seed(1)
        change(model)
    step = step_of(ours, **MODES[mode], check=False)
    torch.manual_seed(2)
    for batch in batches:
        step(batch)
    torch.manual_seed(2)
    plain_loop(own_loss, theirs, torch.optim.SGD(theirs.parameters(), 0.02), batches)
    assert_same(ours, theirs, 1e-5)


def test_a_loss_may_switch_the_adapters_off():
    def gain(model, batch):
        with model.disable_adapter(), torch.no_grad():
            reference = own_loss(model, batch)
        return (own_loss(model, batch) - reference).square()

    batch = token_batches(1)[0]
    torch.testing.assert_close(step_of(adapted(), loss_fn=gain, **EAGER)(batch).loss, gain(adapted(), batch).detach())


class WidePasses(TorchDispatchMode):
    """Counts the scalings, casts and additions of whole activations."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_a_pass = func.overloadpacket.__name__ in ("mul", "add", "_to_copy")
        self.count += is_a_pass and result.ndim == 3 and result.shape[-1] > RANK
        return result


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_each_layer_saves_three_passes_over_its_output(precision):
    counts = []
    for dropped in (frozenset(), frozenset({FastPath.FUSED_LORA})):
        step = step_of(adapted(), precision, **EAGER, check=False)
        step._guard.drop(dropped, "it is being counted", quietly=True)
        step(batch := token_batches(1)[0])
        with WidePasses() as passes:
            step(batch)
        counts.append(passes.count)
    assert counts[1] - counts[0] >= 3 * 14
