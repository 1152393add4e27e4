"""A compiled step joins the layers that share an input, and writes their gradients straight to the buffers."""

from collections import Counter

import peft
import pytest
import safetensors.torch
import torch
from torch import nn

from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing
from accel_ext.compile import linear_pass
from accel_ext.optim.buffers import flat
from accel_ext.optim.buffers.products import add_product
from accel_ext.step.context import Promises, promising
from tests.support import MODES, accelerator_on, assert_same, own_loss, plain_loop, tiny_lm, token_batches


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3)


def step_for(model, mode="compile", loss=causal_lm_loss, device="cpu", **options):
    accelerator = accelerator_on(device, **options)
    return accelerator.make_step(loss, *accelerator.prepare(model, sgd(model)), **MODES[mode])


def lora(**options):
    config = peft.LoraConfig(r=2, lora_alpha=0.5, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(tiny_lm(), config)


def recomputed():
    enable_activation_checkpointing(model := tiny_lm("qwen2", tie_word_embeddings=True, pad_token_id=5))
    return model


def operators(step, batch):
    """By name, and by the shape of their first argument. The profiler sees into compiled graphs."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step(batch)
    return Counter((event.name[6:], tuple((event.input_shapes or [[]])[0])) for event in profile.events())


def products(counts):
    return sum(count for (name, _), count in counts.items() if name in ("mm", "addmm", "addmm_"))


@pytest.mark.parametrize(
    ("make", "mode", "accumulation", "saved"),
    [(tiny_lm, "both", 1, 17), (lora, "compile", 1, 18), (recomputed, "compile", 2, 6)],
    ids=["llama", "LoRA", "recomputed"],
)
def test_fewer_products_give_a_plain_loops_weights(make, mode, accumulation, saved, device, monkeypatch, tmp_path):
    monkeypatch.setattr(linear_pass, "_SMALL", 600)  # so that only adapters are joined by copying
    monkeypatch.setattr(flat, "_BUCKET_LIMITS", (17_000, 17_000))  # one ends inside the second block's Q, K and V
    model, reference, batches = make(), make().to(device), token_batches(6, tokens=12, device=device)
    keys, step = (
        list(model.state_dict()),
        step_for(model, mode, device=device, gradient_accumulation_steps=accumulation),
    )
    for batch in batches:
        step(batch)
    plain_loop(own_loss, reference, sgd(reference), batches, accumulation=accumulation)
    assert_same(model, reference, 1e-5)
    assert list(model.state_dict()) == keys
    safetensors.torch.save_file({k: v for k, v in model.state_dict().items() if "lm_head" not in k}, tmp_path / "file")

    if device == "cpu":
        ours, eager = operators(step, batches[0]), step_for(make(), "eager")
        eager(batches[0])
        assert products(operators(eager, batches[0])) - products(ours) >= saved
        matrices = {tuple(p.shape) for p in model.parameters() if p.ndim == 2 and p.requires_grad}
        assert not [key for key in ours if key[0] == "add_" and key[1] in matrices]


def test_adapted_blocks_share_one_whole_graph(device):
    """DoRA does all that LoRA does. The first block of a frozen base is the only one whose input needs no gradient."""
    model, reference, batches = lora(use_dora=True), lora(use_dora=True).to(device), token_batches(3, device=device)
    step = step_for(model, device=device)
    for batch in batches:
        step(batch)
    plain_loop(own_loss, reference, sgd(reference), batches)
    assert_same(model, reference, 1e-5)
    assert "Graph break" not in step.explain() and "Recompile" not in step.explain()


def test_nothing_is_cleared_that_a_product_overwrites_and_an_overflow_does_not_last(device):
    model, batches = tiny_lm(tie_word_embeddings=True), token_batches(3, device=device)
    step = step_for(model, device=device, mixed_precision="fp16")
    step._accelerator.scaler.update(new_scale=2.0**40)
    assert step(batches[0]).skipped
    step._accelerator.scaler.update(new_scale=128.0)
    assert not step(batches[1]).skipped
    assert not [shape for name, shape in operators(step, batches[2]) if name == "zero_" and len(shape) == 2]


class Block(nn.Module):
    """Its layers are used in all the ways that a rewrite could get wrong."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.rare, self.tied = (nn.Linear(16, 16) for _ in range(5))
        self.frozen = nn.ModuleList(nn.Linear(16, 16).requires_grad_(False) for _ in range(2))

    def forward(self, x, rare):
        y = x * 0.5
        before = self.frozen[0](y)
        y += 1
        first, second = self.a(x).view(-1), self.b(x).relu_()
        result = first.view_as(x) + self.c(x) + self.a(second) + self.tied(x) * self.tied.weight.mean()
        result = result + before * self.frozen[1](y)
        return result + self.rare(x) if rare else result


def test_odd_uses_of_layers_and_edits_between_steps(monkeypatch):
    monkeypatch.setattr("accel_ext.step.direct_gradients.has_users_class", lambda module: False)

    def make():
        torch.manual_seed(0)
        return nn.ModuleList([Block(), Block()])

    @promising(Promises(compiles_itself=True, never_differentiates=True, is_finite_without_weight=True))
    def loss(model, batch):
        # Outside the blocks, now and then, autograd's own gradient reaches a weight that also has a sink.
        extra = model[0].c.weight.square().mean() if batch["rare"] else 0
        return model[1](model[0](batch["x"], batch["rare"]), False).square().mean() * 0.1 + extra

    model, reference = make(), make()
    step, optimizer = step_for(model, loss=loss), sgd(reference)
    for index, rare in enumerate([True, False, False, True, True, True]):
        batch = {"x": torch.randn(3, 16), "rare": rare}
        for each in (model, reference) if index == 5 else ():
            each[1].b.weight.register_hook(torch.neg)
        step(batch)
        plain_loop(loss, reference, optimizer, [batch])
        assert_same(model, reference, 1e-6)
    assert "straight to their buffers" in step.explain()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_products_go_into_an_fp32_buffer(dtype, device):
    left, right = torch.randn(2, 64, 64, device=device).to(dtype)
    total, exact = torch.full((64, 64), torch.nan, device=device), left.t().double() @ right.double()
    add_product(total, left.t(), right, overwrite=True)
    add_product(total, left.t(), right)
    is_rounded = device == "cpu" or torch.cuda.get_device_capability()[0] < 8
    torch.testing.assert_close(total.double(), 2 * exact, rtol=torch.finfo(dtype).eps * is_rounded, atol=1e-3)


class Pair(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.a, self.b = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, x):
        with torch.no_grad():
            detached = x.to(torch.float32, copy=True)
        return self.a(x) * self.b(detached)


def test_neither_an_early_evaluation_nor_an_error_nor_a_nan_spoils_later_updates(monkeypatch):
    """RMSprop runs its own update, on buffers that are clipped in place. Its weights do not fill their rows."""
    monkeypatch.setattr("accel_ext.step.direct_gradients.has_users_class", lambda module: False)

    def make():
        torch.manual_seed(0)
        model = nn.Sequential(Pair(), Pair())
        return model, torch.optim.RMSprop(model.parameters(), eps=0.1)

    @promising(Promises(compiles_itself=True, never_differentiates=True, is_finite_without_weight=True))
    def loss(model, batch):
        return model(batch["x"]).square().sum()

    accelerator, (reference, optimizer) = accelerator_on(), make()
    model, prepared = accelerator.prepare(*make())
    step = accelerator.make_step(loss, model, prepared, max_grad_norm=1.0, **MODES["compile"])
    batches = [{"x": x.clone()} for x in torch.randn(3, 4, 5)]
    with torch.inference_mode():
        step.evaluate(batches[0])
    step(batches[0])
    assert step({"x": batches[0]["x"] * torch.nan}).skipped
    assert not step(batches[1]).skipped
    with pytest.raises(KeyError):
        step({})
    step(batches[2])
    plain_loop(loss, reference, optimizer, batches, clip=1.0)
    assert_same(model, reference, 1e-6)


def test_large_weights_are_not_copied_to_join_them(monkeypatch):
    monkeypatch.setattr(linear_pass, "_SMALL", 0)
    model = nn.Sequential(Pair(16), Pair(16))
    step = step_for(model, loss=promising(Promises(compiles_itself=True))(lambda model, x: model(x).sum()))
    step(torch.ones(3, 16))
    assert flat.is_followed_by(model[0].a.weight, model[0].b.weight)
    assert "share one product" not in step.explain()
