"""A model from `from_pretrained` keeps its bridges, its kernels and its graphs through `train()` and `eval()`."""

import copy
import functools
from types import MethodType

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from accel_ext import PrecisionPolicy, trainers
from accel_ext.capture.watch.modules import ModuleWatch
from accel_ext.causal_lm import causal_lm_loss
from tests.support import CAPTURE, MODES, accelerator_on, own_loss, tiny_lm, token_batches
from tests.trainers.support import on, trainer_of

pytestmark = pytest.mark.skipif(not transformers.utils.is_kernels_available(), reason="needs `kernels`")


class Doubling(nn.Module):
    """A stand-in for a norm's kernel. Its result shows that it ran, and it refuses mixed dtypes as real ones may."""

    can_torch_compile = True

    def forward(self, hidden_states):
        assert hidden_states.dtype == self.weight.dtype
        return 2 * type(self).forward(self, hidden_states)


class Uncompilable(nn.Module):
    def forward(self, hidden_states):
        torch._dynamo.graph_break()
        return 2 * type(self).forward(self, hidden_states)


class Unused(nn.Module):
    def forward(self, hidden_states):
        raise AssertionError("this kernel must not run")


class NoRotation(nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return q, k


class Local:
    """In place of a repository on the Hub."""

    def __init__(self, layer):
        self.layer, self.layer_name = layer, layer.__name__

    def load(self):
        return self.layer


@pytest.fixture
def load(tmp_path):
    """Loads a saved model with stand-in kernels for CPU, which are given by layer name."""
    import kernels

    def load(dtype=torch.float32, **layers):
        for name, layer in layers.items():
            modes = {kernels.Mode.TRAINING: Local(layer)}
            modes |= {kernels.Mode.INFERENCE: Local(Unused)} if name == "RMSNorm" else {}
            kernels.register_kernel_mapping({name: {"cpu": modes}})
        tiny_lm().save_pretrained(tmp_path / "model")
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=dtype, use_kernels=True)

    with kernels.use_kernel_mapping({}):
        yield load


def with_doubled_norms():
    model = tiny_lm()
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.register_forward_hook(lambda module, args, output: 2 * output)
    return model


def step_of(model, mode, precision="no"):
    accelerator = accelerator_on("cpu", precision)
    trainable = [p for p in model.parameters() if p.requires_grad]
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(trainable, 0.1))
    return accelerator.make_step(causal_lm_loss, model.train(), optimizer, **mode)


@pytest.mark.parametrize("layers", [{}, {"RMSNorm": Doubling}])
def test_a_module_stays_in_fp32_through_train_and_eval(load, layers):
    accelerator = accelerator_on("cpu", "bf16", precision_policy=PrecisionPolicy(keep_fp32=("mlp",)))
    model = accelerator.prepare(nn.Sequential(load(torch.bfloat16, **layers)))
    for switch in (model.train, model.eval, model.train):
        assert switch()[0].model.layers[0].mlp.act_fn(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.float32


def test_the_training_kernel_takes_the_calls_that_it_can(load):
    model = accelerator_on("cpu", "bf16").prepare(load(torch.bfloat16, RMSNorm=Doubling).requires_grad_(False))
    x, plain = torch.randn(3, 32), tiny_lm().model.norm.bfloat16()
    for each in (model.train(), copy.deepcopy(model).eval()):
        assert torch.equal(each.model.norm(x.bfloat16()), 2 * plain(x.bfloat16()))
        assert torch.equal(each.model.norm(x), plain(x))
    assert not ModuleWatch([model]).users_forwards()  # or batches would keep their padding
    norm = model.model.norm
    norm.forward = functools.wraps(norm.forward)(lambda x: x)
    assert list(ModuleWatch([model]).users_forwards()) == [norm]


def test_a_forward_of_the_users_own_is_kept(load):
    model = load(RMSNorm=Doubling)
    model.model.norm.forward = MethodType(lambda self, x: -x, model.model.norm)
    assert accelerator_on().prepare(model).train().eval().model.norm(torch.ones(())) == -1


def test_rotary_embeddings_and_whole_blocks_run_their_own_code(load, monkeypatch, caplog):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "kernel_layer_name", "Block", raising=False)
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "kernel_layer_name", "has no kernel", raising=False)
    model, batch = load(rotary_pos_emb=NoRotation, Block=Unused), token_batches(1)[0]
    caplog.clear()
    assert own_loss(accelerator_on().prepare(model).train(), batch) == own_loss(tiny_lm(), batch)
    assert "No kernel mapping" not in caplog.text


def test_other_functions_keep_their_kernels(load, monkeypatch):
    function, batch = modeling_llama.apply_rotary_pos_emb, token_batches(1)[0]
    monkeypatch.setattr(type(function), "kernel_layer_name", "scan")
    monkeypatch.setitem(vars(function), "forward", function.forward)  # `kernels` 0.16 sets it for every model
    plain, model = own_loss(tiny_lm(), batch), load(scan=NoRotation).train()
    expected = own_loss(model, batch)
    assert own_loss(accelerator_on().prepare(model).eval(), batch) == expected != plain


def test_a_layer_that_came_with_its_kernel_always_runs_it(load):
    class Negating(nn.Module):
        def forward(self, x):
            return -x

    class NegatingLayout(nn.Sequential):
        kernel_layer_name = "Negating"

    model = load(Negating=Negating)
    model.model.norm = NegatingLayout(nn.Identity())
    assert accelerator_on().prepare(model).eval().model.norm(torch.ones(())) == -1


@pytest.mark.parametrize("layers", [{}, {"RMSNorm": Doubling}])
def test_replays_go_on_after_an_evaluation(load, layers):
    model, batch = load(torch.bfloat16, **layers).train(), token_batches(1)[0]
    model.model.embed_tokens.requires_grad_(False)  # with mixed dtypes, the norms have bridges
    step = step_of(model, CAPTURE, "bf16")
    for _ in range(5):
        step(batch)
    before = copy.copy(step.stats)
    model.eval()
    step.evaluate(batch)
    model.train()
    step(batch)
    assert (step.stats.captures, step.stats.replays) == (before.captures, before.replays + 1) and before.replays


@pytest.mark.parametrize(("kernel", "oracle"), [(Doubling, with_doubled_norms), (Uncompilable, tiny_lm)])
def test_a_compiled_step_takes_only_kernels_that_compile(load, kernel, oracle):
    """The stand-ins give another result than the layer, which the check would not let pass."""
    step, batch = step_of(load(RMSNorm=kernel), MODES["compile"] | {"check": False}), token_batches(1)[0]
    assert step(batch).loss.item() == pytest.approx(own_loss(oracle(), batch).item(), abs=1e-5)
    assert step.stats.compiles and not step._compiler.graph_breaks and step._compiler.failure is None


def test_a_trainer_keeps_the_policy_when_it_evaluates(load, tmp_path):
    rows = [{"input_ids": list(range(3, 19)), "labels": list(range(3, 19))}] * 8
    args = {"bf16": True, "max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    policy, model = PrecisionPolicy(keep_fp32=("norm",)), functools.partial(load, torch.bfloat16, RMSNorm=Doubling)
    trainer = trainer_of(trainers.Trainer, tmp_path, model, args, eval_dataset=rows, precision_policy=policy)
    norm, ones, seen = trainer.model.model.norm, torch.ones(32, dtype=torch.bfloat16), []
    trainer.add_callback(on("on_evaluate", lambda _: seen.append(torch.allclose(norm(ones), 2 * norm.weight))))
    trainer.train()
    assert seen == [True, True] and norm(ones).dtype == torch.bfloat16
