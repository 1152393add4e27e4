"""A checkpoint of adapters on a quantised base holds no copy of the base."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from accel_ext import CheckpointError, PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss
from tests.quantised import quantised_lm, trainable, with_lora
from tests.support import CAPTURE, EAGER, accelerator_on, assert_same, token_batches

pytest.importorskip("bitsandbytes")


def start(model, precision="bf16", layout="fp32", mode=EAGER, device="cpu"):
    policy = PrecisionPolicy(master_weights=layout)
    accelerator = accelerator_on(device, precision, gradient_accumulation_steps=2, precision_policy=policy)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trainable(model).values(), 1e-2))
    return accelerator, accelerator.make_step(causal_lm_loss, model, optimizer, **mode)


@pytest.mark.parametrize(
    ("layout", "safe", "settings"),
    [
        ("fp32", True, {"family": "gpt2"}),
        ("compact", False, {"bnb_4bit_quant_storage": torch.bfloat16, "bnb_4bit_use_double_quant": False}),
        ("fp32", True, {"load_in_8bit": True, "llm_int8_threshold": 0.0}),
    ],
)
def test_it_holds_the_adapters_alone_and_resumes_exactly(layout, safe, settings, device, tmp_path):
    first, second = (with_lora(quantised_lm(device=device, **settings), lora_dropout=0.1) for _ in range(2))
    batches = token_batches(6, device=device)
    accelerator, step = start(first, layout=layout, mode=CAPTURE, device=device)
    for batch in batches[:3]:
        step(batch)
    accelerator.save_state(tmp_path / "saved", safe_serialization=safe)
    expected = [step(batch).loss.item() for batch in batches[3:]], accelerator.get_state_dict(first)
    saved = (
        load_file(tmp_path / "saved/model.safetensors") if safe else torch.load(tmp_path / "saved/pytorch_model.bin")
    )
    assert saved.keys() == trainable(first).keys() < expected[1].keys()
    assert {value.dtype for value in saved.values()} == {torch.float32}
    accelerator, step = start(second, layout=layout, device=device)
    accelerator.load_state(tmp_path / "saved")
    found = [step(batch).loss.item() for batch in batches[3:]], accelerator.get_state_dict(second)
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if device == "cpu" else 1e-2, equal_nan=True)  # codes


def test_another_base_is_refused_and_the_same_in_another_precision_is_not(tmp_path):
    accelerator, step = start(first := with_lora(quantised_lm()))
    for batch in token_batches(2):
        step(batch)
    accelerator.save_state(tmp_path / "saved")
    for settings in ({"seed": 1}, {"bnb_4bit_quant_type": "fp4"}, {"bnb_4bit_use_double_quant": False}):
        accelerator, _ = start(model := with_lora(quantised_lm(**settings)))
        untouched = {name: value.clone() for name, value in trainable(model).items()}
        with pytest.raises(CheckpointError, match="quantised base, and this model's is another"):
            accelerator.load_state(tmp_path / "saved")
        assert_same(trainable(model), untouched)
    accelerator, _ = start(model := with_lora(quantised_lm()), precision="no")
    accelerator.load_state(tmp_path / "saved")
    assert_same(trainable(model), trainable(first))


def test_a_frozen_adapter_and_a_trained_head_are_saved(tmp_path):
    def build(seed):
        model = with_lora(quantised_lm(), modules_to_save=["lm_head"])
        torch.manual_seed(seed)
        model.add_adapter("reference", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
        model.set_adapter("default")
        return model

    accelerator, step = start(first := build(0))
    for batch in token_batches(2):
        step(batch)
    accelerator.save_state(tmp_path / "saved")
    accelerator, _ = start(second := build(1))
    accelerator.load_state(tmp_path / "saved")
    assert_same(first, second)
    assert not any("original_module" in name for name in load_file(tmp_path / "saved/model.safetensors"))
