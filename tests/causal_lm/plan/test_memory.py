import json
import platform
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from accel_ext import PrecisionError, PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, plan_memory
from accel_ext.causal_lm.plan.memory import LiveBytes
from accel_ext.optim.buffers.moments import Int8Moments
from tests.quantised import quantised_lm
from tests.support import accelerator_on, tiny_config, token_batches

GIB = 2**30


def test_plan_is_within_a_tenth_of_a_real_run():
    config = tiny_config("gpt2", n_embd=256, n_layer=4, vocab_size=2048)
    plan = plan_memory(config, batch_size=4, block_size=64, mixed_precision="bf16", device="cpu")
    for row in plan.rows:
        accelerator = accelerator_on("cpu", "bf16", precision_policy=PrecisionPolicy(master_weights=row.layout))
        with LiveBytes() as live:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            if row.checkpointing:
                enable_activation_checkpointing(model)
            step = accelerator.make_step(
                causal_lm_loss, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
            )
            for batch in token_batches(2, 4, 64):
                step(batch)
        assert row.total == pytest.approx(live.peak, rel=0.1)


def test_plan_for_2_7b_on_a_40_gb_card():
    config = transformers.GPT2Config(
        n_layer=32, n_embd=2560, n_head=20, vocab_size=28896, bos_token_id=0, eos_token_id=0
    )
    plan = plan_memory(config, batch_size=1, block_size=1024, mixed_precision="fp16", capacity=int(39.39 * GIB))
    assert [(row.layout, plan.fits(row)) for row in plan.rows] == [("fp32", False)] * 2 + [("compact", True)] * 2
    assert plan.rows[-1].total < 27 * GIB
    assert "--master_weights compact" in plan.advice() and "fp32" not in plan.advice()
    assert all(word in str(plan) for word in ("weights", "masters", "gradients", "moments", "activations"))
    small = planned(
        config, block_size=1024, mixed_precision="fp16", moments="int8", layouts=["compact"], checkpointing=[True]
    )
    assert small.total < 21 * GIB and (small.total - small.activations) / (small.weights / 2) < 8.3
    assert small.moments == pytest.approx(small.weights * Int8Moments.bytes_per_element)


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


def planned(config, **options):
    options = {"batch_size": 1, "block_size": 8, "layouts": ["fp32"], "checkpointing": [False]} | options
    return plan_memory(config, **options).rows[0]


@pytest.mark.parametrize("double", [True, False])
def test_the_weights_of_a_4_bit_model_are_those_that_transformers_loads(double):
    model = lora(quantised_lm("gpt2", torch.bfloat16, sizes={"n_embd": 128}, bnb_4bit_use_double_quant=double))
    stored = {value.data_ptr(): value.nbytes for value in model.state_dict().values()}
    saved = type(model.config).from_dict(model.config.to_dict())  # as a quantised checkpoint has it
    row = planned(saved, mixed_precision="bf16", adapt=lora)
    assert row.weights == pytest.approx(sum(stored.values()), rel=0.01)
    del saved.quantization_config
    assert (planned(saved, mixed_precision="bf16", adapt=lora, load_in_4bit=True) == row) == double


def test_the_plan_counts_a_weight_while_it_is_dequantised():
    config = tiny_config(intermediate_size=4096, num_hidden_layers=1)
    assert planned(config, adapt=lora, load_in_4bit=True).largest_tensor == 4096 * 32 * 4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_leaving_out_repeated_blocks_changes_no_byte(checkpointing, monkeypatch):
    config, ran = tiny_config("gpt2", n_layer=7, resid_pdrop=0.1), set()

    def watched(model):
        for index, block in enumerate(model.transformer.h):
            block.mlp.register_forward_pre_hook(lambda *_, index=index: ran.add(index))
        return model

    quick = planned(config, checkpointing=[checkpointing], adapt=watched)
    assert ran == {0, 1, 5, 6}
    monkeypatch.setattr("accel_ext.causal_lm.plan.memory.skip_repeated_blocks", lambda model, live: None)
    assert planned(config, checkpointing=[checkpointing], adapt=watched) == quick and len(ran) == 7


def test_advice_repeats_the_flags_that_the_plan_assumed():
    options = {"batch_size": 1, "block_size": 8, "layouts": ["fp32"], "checkpointing": [False], "capacity": GIB}
    assert "--moments int8" in plan_memory(tiny_config(num_hidden_layers=1), moments="int8", **options).advice()


def test_what_cannot_be_planned_is_refused_or_noted():
    config = tiny_config(num_hidden_layers=1)
    with pytest.raises(PrecisionError, match="Full fine-tuning"):
        planned(config, load_in_4bit=True)
    with pytest.raises(ValueError, match="moments"):
        planned(config, moments="int4")
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    with pytest.raises(ValueError, match="already quantised"):
        planned(config, adapt=lora, load_in_4bit=True)
    assert "counted unquantised" in str(plan_memory(config, batch_size=1, block_size=8, layouts=["fp32"]))


@pytest.mark.processes
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads the resident size on Linux")
def test_plan_against_the_resident_size_or_the_allocator(device):
    """In a process of its own, as it changes how malloc works."""
    sizes = "--width 384 --layers 3 --tokens 32" if device == "cpu" else "--width 2048 --layers 6 --tokens 1024"
    command = [sys.executable, "-m", "benchmarks.plan_check", "--device", device, *sizes.split()]
    command += ["--only", "int8|stay in fp32"] if device == "cpu" else []
    output = subprocess.run(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, check=True).stdout
    cases = [json.loads(line) for line in output.splitlines()]
    assert len(cases) >= 2
    for case in cases:
        assert case["planned MiB"] == pytest.approx(case["measured MiB"], rel=0.15), case["case"]
