"""Attention keeps away from the kernels that hold every score, or that are known to be wrong."""

import pytest
import torch
import torch.nn.functional as F

from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, plan_memory
from accel_ext.causal_lm.attention import masks
from accel_ext.causal_lm.plan.memory import LiveBytes
from tests.support import MODES, accelerator_on, assert_same, own_loss, plain_loop, tiny_config, tiny_lm, token_batches

on_a_gpu = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture
def no_grouped_kernel(monkeypatch):
    """The CPU takes the path of a T4. Gives the number of key heads in each call."""
    heads, sdpa = [], F.scaled_dot_product_attention
    monkeypatch.setattr(masks, "takes_groups", lambda *_: False)

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is sdpa and not torch.compiler.is_compiling():
                heads.append(args[1].shape[1])
            return func(*args, **(kwargs or {}))

    with Calls():
        yield heads


def test_only_half_precision_from_ampere_on_has_a_grouped_kernel(monkeypatch):
    monkeypatch.setattr(masks, "_EFFICIENT_TAKES_GROUPS", False)
    assert masks.takes_groups(None, torch.float32) and masks.takes_groups((8, 0), torch.float16)
    assert not masks.takes_groups((7, 5), torch.float16) and not masks.takes_groups((9, 0), torch.float32)


@pytest.mark.parametrize("mode", ["eager", "compile"])
def test_repeated_keys_train_the_same(mode, no_grouped_kernel):
    reference, model, batches = tiny_lm(), tiny_lm(), token_batches(4)
    plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    assert set(no_grouped_kernel) == {2}
    enable_activation_checkpointing(model)
    accelerator = accelerator_on()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, **MODES[mode])
    for batch in batches[:-1]:
        step(batch)
    with torch.profiler.profile(record_shapes=True) as profile:  # which sees into compiled code too
        step(batches[-1])
    calls = (event for event in profile.events() if event.name == "aten::_scaled_dot_product_flash_attention_for_cpu")
    assert {event.input_shapes[1][1] for event in calls} == {4}
    assert_same(model, reference, 1e-5)


@pytest.mark.parametrize("mode", ["eager", "both"])
def test_a_sliding_window_needs_no_mask(mode, device, monkeypatch):
    options = {"sliding_window": 5, "head_dim": 16, "initializer_range": 0.2}
    reference, model = tiny_lm("mistral", **options).to(device), tiny_lm("mistral", **options)
    batches = token_batches(4, 3, 16, device)
    plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    accelerator = accelerator_on(device)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, **MODES[mode])
    step(batches[0])
    monkeypatch.setattr(masks, "sdpa_mask", None)  # The probe and the check have built theirs.
    for batch in batches[1:]:
        step(batch)
    assert_same(model, reference, 1e-5)


def test_without_a_step_a_recomputed_block_runs_the_kernels_of_its_first_pass(no_grouped_kernel):
    reference, model, batch = tiny_lm(), tiny_lm(), token_batches(1)[0]
    enable_activation_checkpointing(model)
    own_loss(reference, batch).backward()
    causal_lm_loss(model, batch).loss.backward()
    assert_same(*([p.grad for p in m.parameters()] for m in (model, reference)), 1e-5)


def test_the_plan_for_a_gpu_counts_repeated_keys_in_fp32(monkeypatch):
    monkeypatch.setattr(masks, "_EFFICIENT_TAKES_GROUPS", False)

    def activations(key_heads):
        config = tiny_config(num_key_value_heads=key_heads, num_hidden_layers=8)
        return plan_memory(config, batch_size=8, block_size=64, capacity=2**30).rows[0].activations

    assert activations(2) == pytest.approx(activations(4), rel=0.02)


@pytest.mark.parametrize("precision", [pytest.param(name, marks=on_a_gpu) for name in ("no", "fp16")])
def test_grouped_attention_holds_no_scores_on_a_gpu(precision):
    accelerator = accelerator_on("cuda", precision)
    model = accelerator.prepare(tiny_lm(max_position_embeddings=2048))
    with LiveBytes() as live:
        causal_lm_loss(model, token_batches(1, 1, 2048, "cuda")[0]).loss.backward()
    assert live.largest < 2048 * 2048


@pytest.mark.parametrize("tokens", [pytest.param(tokens, marks=on_a_gpu) for tokens in (64, 192, 320)])
def test_a_mask_at_64_modulo_128_gives_finite_gradients(tokens):
    model = accelerator_on("cuda", "fp16").prepare(tiny_lm(head_dim=64, max_position_embeddings=512))
    batch = token_batches(1, 4, tokens, "cuda")[0]
    batch["attention_mask"] = (torch.arange(tokens, device="cuda") < tokens - 9).long().repeat(4, 1)
    causal_lm_loss(model, batch).loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
