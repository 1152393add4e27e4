"""Models that are given an attention mask are captured, with the built-in loss or with their own."""

import pytest
import torch
import transformers

from accel_ext.causal_lm import causal_lm_loss
from tests.causal_lm.unpadding.test_unpad import CARRY_STATE, batch_of, make_step
from tests.finetune.export.test_export import SEEING
from tests.support import VOCABULARY, assert_same, tiny_lm

_SSM = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1}
CAUSAL = {
    **CARRY_STATE,
    "stablelm": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
        "mamba_d_state": 4,
        **_EXPERTS,
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 2, **_SSM},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, **_EXPERTS}
    | {"linear_value_head_dim": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
OTHERS = {
    "falcon": lambda: transformers.FalconForCausalLM(transformers.FalconConfig(**_SMALL)),
    "gemma3": lambda: transformers.AutoModelForCausalLM.from_config(transformers.Gemma3Config(**SEEING["gemma3"])),
}
OWN_LOSS = {
    "llama": tiny_lm,
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**_SMALL, intermediate_size=32)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=32, num_layers=1, decoder_start_token_id=0
        )
    ),
}


def assert_captures(make, loss_fn, device, modes=("eager", "capture")):
    results = []
    for mode in modes:
        torch.manual_seed(0)
        step = make_step(model := make().train(), mode, loss_fn, device)
        batches = [batch_of("right", seed, device, [29, 5 + seed, 11]) for seed in range(5)]
        results.append(([step(batch).loss for batch in batches], model.state_dict()))
    assert step.stats.replays == 3
    assert_same(*results, 0 if device == "cpu" else 1e-4)


@pytest.mark.parametrize("family", [*CAUSAL, *OTHERS])
def test_with_the_built_in_loss(family, sizes_of_graphs):
    assert_captures(OTHERS.get(family, lambda: tiny_lm(family, **CAUSAL[family])), causal_lm_loss, "cpu")


@pytest.mark.parametrize(
    ("family", "modes"),
    [*((family, ("eager", "capture")) for family in OWN_LOSS), *((f, ("compile", "both")) for f in ("llama", "bert"))],
)
def test_with_the_models_own_loss(family, modes, device):
    is_tracing = transformers.masking_utils.is_tracing
    assert_captures(OWN_LOSS[family], lambda model, batch: model(**batch).loss, device, modes)
    assert transformers.masking_utils.is_tracing is is_tracing
