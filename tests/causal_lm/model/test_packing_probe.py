"""A model is packed only if each example then gets the gradient that it has alone."""

import pytest
import torch
import transformers

from accel_ext.causal_lm import causal_lm_loss, supports_packing
from tests.support import accelerator_on, assert_same, tiny_lm, token_batches


def packed(lengths):
    ids = token_batches(1, 1, sum(lengths))[0]["input_ids"]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def assert_equals_its_examples_alone(model, lengths):
    batch = packed(lengths)
    result = causal_lm_loss(model, batch)
    ours = torch.autograd.grad(result.loss * result.weight, model.get_input_embeddings().weight)
    alone = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in batch["input_ids"].split(lengths, dim=1))
    assert_same(ours, torch.autograd.grad(alone, model.get_input_embeddings().weight), 1e-4)


def test_llama_4_packs_only_rows_that_fit_in_one_chunk():
    model = tiny_lm("llama4_text", attention_chunk_size=16, num_local_experts=2, intermediate_size_mlp=64)
    assert supports_packing(model, 16) and not supports_packing(model, 17) and not supports_packing(model)
    assert_equals_its_examples_alone(model, [5, 11])
    with pytest.raises(ValueError, match="one document per row"):
        causal_lm_loss(model, packed([11, 13]))


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_window_longer_than_the_probe_still_packs(family):
    model = tiny_lm(family, sliding_window=12)
    assert supports_packing(model) and model.config.sliding_window == 12
    assert_equals_its_examples_alone(model, [17, 23])
    assert supports_packing(accelerator_on("cpu", "bf16").prepare(tiny_lm(family, sliding_window=12)))


def test_a_model_that_takes_positions_from_the_row_is_not_packed():
    class IgnoresPositions(transformers.GPT2LMHeadModel):
        def forward(self, *args, position_ids=None, **kwargs):
            return super().forward(*args, **kwargs)

    model = tiny_lm("gpt2")
    model.__class__ = IgnoresPositions
    assert supports_packing(tiny_lm("gpt2")) and not supports_packing(model)
