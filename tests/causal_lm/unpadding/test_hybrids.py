"""Hybrid models and multimodal wrappers lose their padding, and keep the result of the padded batch."""

import functools

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from accel_ext._private import hf_transformers
from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, token_logprobs, unpad
from accel_ext.causal_lm.attention import mixers
from benchmarks.workloads import WORKLOADS, variant
from tests.capture.test_masks import CAUSAL
from tests.causal_lm.test_loss import loss_and_gradients
from tests.causal_lm.unpadding.test_shared_prefixes import tree_batch
from tests.causal_lm.unpadding.test_unpad import (
    assert_same_loss,
    batch_of,
    inner_of,
    logprobs_from_logits,
    make_step,
)
from tests.finetune.export.test_export import SEEING
from tests.support import assert_same, own_loss, plain_loop, tiny_lm

HYBRIDS = ["lfm2", "qwen3_next", "qwen3_5", "falcon_h1", "jamba", "granitemoehybrid"]


def wrapper(family, **changes):
    torch.manual_seed(0)
    settings = SEEING[family] | {"text_config": SEEING[family]["text_config"] | changes}
    return transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **settings))


def model_of(family, **changes):
    if family in SEEING:
        return wrapper(family, **changes, **({"sliding_window": 6} if family == "gemma3" else {}))
    return tiny_lm(family, **CAUSAL[family] | {"initializer_range": 0.1} | changes)


@pytest.mark.parametrize("family", [*HYBRIDS, "gemma3"])
def test_the_padding_goes_and_shared_prefixes_run_once(family, device):
    model = model_of(family).to(device)
    assert "segment_offsets" in assert_same_loss(model, batch_of("right", device=device))
    assert "to_all" in assert_same_loss(model, tree_batch(1, device))


@pytest.mark.parametrize("seed", range(12))
def test_a_hybrid_with_any_mask_and_any_labels(seed):
    """Its convolution has a bias, so padding before or between real tokens counts, and those batches keep it."""
    generator, model = torch.Generator().manual_seed(seed), model_of("lfm2", conv_bias=True)
    torch.nn.init.normal_(model.model.layers[0].conv.in_proj.bias)
    batch = batch_of(["right", "right", "left", "no mask"][seed % 4], seed)
    chance = torch.rand(2, *batch["labels"].shape, generator=generator)
    batch["labels"] = torch.where(chance[0] < [0, 0.02][seed // 4 % 2], batch["input_ids"], batch["labels"])
    if seed % 4 == 1:
        batch["attention_mask"] *= chance[1] > 0.1
    if seed == 8:
        batch["attention_mask"][1], batch["labels"][1] = 0, -100
    inner = assert_same_loss(model, batch)
    assert seed not in (0, 3, 8) or "to_rows" in inner


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_of_two_passes_is_recomputed_on_its_own_rows(reentrant):
    config = peft.LoraConfig(target_modules=["in_proj", "out_proj"], init_lora_weights=False)
    model = model_of("lfm2")
    hf_transformers.checkpointing_switch(model)({"use_reentrant": reentrant})
    model = peft.get_peft_model(model, config)
    batches = [batch_of("right", lengths=lengths) for lengths in ([29, 5, 11], [11, 29, 5])]
    assert "to_rows" in inner_of(unpad(model, batches[0]))
    ours = loss_and_gradients(model, lambda: sum(token_logprobs(model, unpad(model, x)).mean() for x in batches))
    theirs = loss_and_gradients(model, lambda: sum(logprobs_from_logits(model, x).mean() for x in batches))
    assert_same(ours, theirs, 1e-5)


def test_a_model_with_a_mixer_that_was_not_found_keeps_its_rows(monkeypatch):
    find = mixers.find
    monkeypatch.setattr(mixers, "find", lambda model: find(model)[1:])
    model = model_of("lfm2", num_hidden_layers=3, layer_types=["conv", "conv", "full_attention"])
    assert len(assert_same_loss(model, batch_of("right"))["input_ids"]) == 4


def test_a_rule_that_a_model_lays_over_its_mask_is_kept(monkeypatch):
    """The first token is seen from outside the window, which the probe's few tokens hardly show."""
    module = transformers.models.mistral.modeling_mistral
    create = functools.partial(module.create_sliding_window_causal_mask, or_mask_function=lambda b, h, q, key: key == 0)
    monkeypatch.setattr(module, "create_sliding_window_causal_mask", create)
    assert_same_loss(tiny_lm("mistral", sliding_window=6, initializer_range=0.1), batch_of("right"))


def test_layers_may_have_heads_of_different_widths():
    shape = {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8}
    assert "segment_offsets" in assert_same_loss(tiny_lm("gemma4_text", sliding_window=6, **shape), batch_of("left"))


def test_token_types_are_left_out_only_where_they_say_nothing():
    model, batch = model_of("gemma3"), batch_of("left")
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    assert "segment_offsets" in assert_same_loss(model, batch)
    assert "token_type_ids" in assert_same_loss(tiny_lm("gpt2"), batch)
    batch["token_type_ids"][:, -8:-4] = 1  # These attend to each other in both directions.
    assert "token_type_ids" in assert_same_loss(model, batch)


def test_a_wrapper_with_images_gives_its_own_result():
    model, batch = model_of("gemma3"), batch_of("right")
    model.config.image_token_id = 2
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    batch["input_ids"][-1, 3:7] = 2
    batch |= {"pixel_values": torch.randn(1, 3, 16, 16), "token_type_ids": (batch["input_ids"] == 2).long()}
    assert assert_same_loss(model, batch)["input_ids"].shape == (4, 29)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "gemma3"])
def test_a_step_with_checkpointing_replays(family, device):
    reference, model = (model_of(family, initializer_range=0.02).to(device) for _ in range(2))
    batches = [batch_of("right", seed, device, [[29, 5, 11], [12, 30, 4], [40, 9, 9]][seed % 3]) for seed in range(8)]
    plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    enable_activation_checkpointing(model)
    step = make_step(model, "capture", device=device)
    for batch in batches:
        step(batch)
    assert_same(model, reference, 1e-5)
    assert step.stats.replays >= 4 and step.last_check.status == "passed"


@pytest.mark.parametrize("family", ["lfm2", "gemma3"])
def test_chat_batches_halve_the_products(family):
    batches = WORKLOADS[variant("qwen-0.5b-chat", device="cpu", tokens=256, updates=8)].batches()
    model = model_of(family, vocab_size=256, max_position_embeddings=256)
    unpad(model, batches[0])  # The probe is not part of a step.
    with FlopCounterMode(display=False) as ours:
        [causal_lm_loss(model, unpad(model, batch)).loss.backward() for batch in batches]
    with FlopCounterMode(display=False) as theirs:
        [own_loss(model, batch).backward() for batch in batches]
    assert ours.get_total_flops() <= 0.55 * theirs.get_total_flops()
