"""What the user changes or hooks into is followed at the next micro-batch, with no help from the check."""

import types
import warnings

import pytest
import torch
from torch import nn

from accel_ext.causal_lm import causal_lm_loss, unpad
from accel_ext.causal_lm.model import probe as probing
from tests.causal_lm.unpadding.test_unpad import assert_same_loss, batch_of, inner_of
from tests.plain.scenarios import Scenario, assert_plain_result
from tests.support import (
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    own_loss,
    plain_loop,
    regression_batches,
    tiny_lm,
)


@pytest.mark.parametrize(
    ("family", "action", "mode"),
    [
        ("gemma2", "softcap", "eager"),
        ("cohere", "logit scale", "both"),
        ("granite", "logit scale", "capture"),
        ("llama", "is_causal", "capture"),
        ("mistral", "window", "capture"),
        ("gpt2", "eps", "capture"),
        ("qwen2", "padding_idx", "capture"),
        ("llama", "NEFTune", "capture"),
        ("llama", "centring hook", "eager"),
        ("llama", "forward", "eager"),
        ("llama", "z-loss", "eager"),
        ("gpt2", "temperature hook", "capture"),
        ("llama", "autograd.grad", "compile"),
    ],
)
def test_a_change_in_mid_run(family, action, mode, device):
    step = assert_plain_result(Scenario(family, mode=mode, actions={4: action}, sizes=1, device=device))
    assert step.stats.replays == 4 * MODES[mode]["capture"]


def test_a_write_through_data_in_mid_window():
    assert_plain_result(Scenario(precision="fp16", actions={1: "write through data"}, calls=3, accumulation=3))


def test_padding_on_the_left_sees_the_row_when_attention_goes_both_ways():
    actions = {0: "is_causal", 1: "centring hook"}  # the hook carries the padding's states into the loss
    assert_plain_result(Scenario("mistral", kind="both sides, with positions", actions=actions, calls=2))


@pytest.mark.filterwarnings("error:causal_lm_loss falls back")
@pytest.mark.parametrize(("family", "name"), [("gemma2", "final_logit_softcapping"), ("cohere", "logit_scale")])
def test_with_no_step_each_setting_is_probed_once(family, name, monkeypatch):
    model, probes, probe = tiny_lm(family, initializer_range=0.3), [], probing.probe
    monkeypatch.setattr(probing, "probe", lambda *args: probes.append(None) or probe(*args))
    for value in (None, 0.2, 0.7, 0.2):
        value and setattr(model if family == "cohere" else model.config, name, value)
        model.train(not model.training).model.norm.weight.data.mul_(2)
        assert_same_loss(model, batch_of("right"))
    assert len(probes) == 3


def test_counters_on_the_model_cost_no_probe(monkeypatch):
    model, probes, probe = tiny_lm(), [], probing.probe
    monkeypatch.setattr(probing, "probe", lambda *args: probes.append(None) or probe(*args))
    model.model.norm = Gated(model.model.norm)
    for model.global_step in range(3):
        causal_lm_loss(model, batch_of("right"))
    assert len(probes) == 1


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate, self.calls = inner, torch.zeros(()), 0

    def forward(self, *args, **kwargs):
        self.calls += 1
        output = self.inner(*args, **kwargs)
        return output + self.gate * output.mean(dim=1, keepdim=True)


@pytest.mark.filterwarnings("ignore:causal_lm_loss falls back")
@pytest.mark.parametrize("where", ["in a module", "around the model"])
def test_code_of_the_users_that_does_nothing_at_first(where):
    def with_z_loss(**inputs):
        output = forward(**inputs)
        output.loss = output.get("loss", 0) + gate * output.logits.logsumexp(dim=-1).square().sum()
        return output

    model, forward = tiny_lm(), None
    if where == "in a module":
        model.model.norm = Gated(model.model.norm)
        gate = model.model.norm.gate
    else:
        forward, gate, model.forward = model.forward, torch.zeros(()), with_z_loss
    for value in (0.0, 1e-2):
        gate.fill_(value)
        assert_same_loss(model, batch_of("right"))


def test_only_a_hook_that_could_see_values_costs_the_unpadding():
    model, seen = tiny_lm(), []
    layer = model.model.layers[0].mlp

    def counts(module, inputs, output):
        seen.append(output.shape[0] * inputs[0].size(1))

    for hook, rows in ((counts, 1), (lambda module, inputs, output: seen.append(output), 4)):
        with layer.register_forward_hook(hook):
            assert len(inner_of(unpad(model, batch_of("right")))["input_ids"]) == rows
    assert not seen  # the probe does not run them
    model.enable_input_require_grads()
    assert len(inner_of(unpad(model, batch_of("right")))["input_ids"]) == 1


class Noisy(nn.Embedding):
    def forward(self, ids):
        output = super().forward(ids)
        return output + 1e-4 * torch.randn_like(output) / ids.shape[1] if self.training else output


def test_a_module_that_draws_by_the_shape_gets_the_padded_batch():
    def model():
        result = tiny_lm()
        result.model.embed_tokens = Noisy(128, 32)
        result.model.__class__ = type("AllOfItsOwn", (type(result.model),), {})
        return result

    accelerator, ours, batches = accelerator_on(), model(), [batch_of("right")] * 2
    step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(ours, torch.optim.SGD(ours.parameters(), 0.1)))
    found = [step(batch).loss.item() for batch in batches], torch.rand(1)
    plain = model()
    assert_same(
        found, (plain_loop(own_loss, plain, torch.optim.SGD(plain.parameters(), 0.1), batches)[0], torch.rand(1)), 1e-6
    )
    assert "draws random numbers by the shape" in step.explain()


SETTINGS = {"factor": 1.0}


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(inner=types.SimpleNamespace(power=1), table={"shift": 0.0})
        self.factors, self._private, self.offset, self.function = [1.0, 1.0], 1.0, torch.zeros(4), torch.tanh

    def forward(self, x):
        x = self.function(x) ** self.config.inner.power * self.factors[1] * self._private * self.factor()
        return x + self.config.table["shift"] + self.offset + getattr(self, "late", 0)

    def factor(self):
        return SETTINGS["factor"]


class Negated(Configured):
    def forward(self, x):
        return -super().forward(x)


EDITS = {
    "a nested config": lambda m, _: setattr(m.config.inner, "power", 3),
    "a dict in a config": lambda m, _: m.config.table.update(shift=1.0),
    "a list, in place": lambda m, _: m.factors.__setitem__(1, 2.0),
    "a private number": lambda m, _: setattr(m, "_private", 2.0),
    "a plain tensor": lambda m, _: setattr(m, "offset", torch.ones(4)),
    "a function": lambda m, _: setattr(m, "function", torch.sin),
    "a first buffer": lambda m, _: m.register_buffer("late", torch.ones(4)),
    "the class": lambda m, _: setattr(m, "__class__", Negated),
    "a global": lambda _, patch: patch.setitem(SETTINGS, "factor", 2.0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_plain_value_of_a_module_is_followed_under_capture(edit):
    def train(captured):
        model = nn.Sequential(mlp(), Configured())
        optimizer, accelerator = torch.optim.SGD(model.parameters(), 0.1), accelerator_on()
        step = captured and accelerator.make_step(mse, *accelerator.prepare(model, optimizer), **MODES["capture"])
        with pytest.MonkeyPatch.context() as patch:
            for index, batch in enumerate(regression_batches(8)):
                index == 4 and EDITS[edit](model[1], patch)
                step(batch) if captured else plain_loop(mse, model, optimizer, [batch])
        assert not captured or step.stats.replays == 4
        return model

    assert_same(train(True), train(False), 1e-6)


def start_by_the_profile(loss_fn):
    accelerator, model = accelerator_on(dynamo_backend="cudagraphs"), mlp()
    return model, accelerator.make_step(loss_fn, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1)))


def test_a_hook_keeps_running_unless_capture_is_asked_for():
    (model, step), norms = start_by_the_profile(mse), []
    with model[0].register_forward_hook(lambda module, inputs, output: norms.append(output.norm().detach())):
        for batch in regression_batches(5):
            step(batch)
        assert len(norms) == 5 and "capture=True opts in" in step.explain()
    for batch in regression_batches(4):
        step(batch)
    assert step.stats.replays == 2


def test_a_counter_keeps_counting_unless_capture_is_asked_for():
    count = 0

    def loss_fn(model, batch):
        nonlocal count
        count += 1
        return mse(model, batch) * (count < 12)

    step = start_by_the_profile(loss_fn)[1]
    with warnings.catch_warnings(action="ignore"):
        assert [step(batch).loss for batch in regression_batches(12)][-1] == 0 and "`count`" in step.explain()


class TwoOutputs(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.main, self.side = nn.Linear(8, 8), nn.Linear(8, 8)
        self.shift = nn.Parameter(torch.ones(8)) if writes else None

    def forward(self, x):
        if self.shift is not None:
            x += self.shift
        return x + self.main(x), self.side(x).tanh()


class UsesOneSide(nn.Module):
    def __init__(self, writes=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([TwoOutputs(False), TwoOutputs(writes)])

    def forward(self, x):
        return (self.blocks[1](self.blocks[0](x)[0])[1])[:, :4]


@pytest.mark.parametrize(("mode", "writes"), [("compile", True), ("both", False)])
def test_a_weight_behind_an_unused_output_of_a_compiled_block_is_not_decayed(mode, writes):
    accelerator, ours, plain, batches = (
        accelerator_on(),
        UsesOneSide(writes),
        UsesOneSide(writes),
        regression_batches(5),
    )
    first, second = (torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1) for model in (ours, plain))
    step = accelerator.make_step(mse, *accelerator.prepare(ours, first), **MODES[mode])
    for batch in batches:
        step(batch)
    plain_loop(mse, plain, second, batches)
    assert_same(ours, plain, 1e-6)
    assert_same(ours.blocks[1].main, UsesOneSide().blocks[1].main)
