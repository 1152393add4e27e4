import pytest
import torch
import transformers

from accel_ext import PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, plan_memory
from accel_ext.causal_lm.memory import LiveBytes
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
