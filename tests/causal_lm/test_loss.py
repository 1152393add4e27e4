import copy
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn

from accel_ext.causal_lm import causal_lm_loss, supports_packing
from accel_ext.causal_lm.plan.memory import LiveBytes
from tests.support import CAPTURE, MODES, VOCABULARY, accelerator_on, assert_same, tiny_lm, token_batches

FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "phi": {},
    "gemma2": {"sliding_window": 5, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.1},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}
pytestmark = pytest.mark.filterwarnings("error:causal_lm_loss falls back")


def model_of(family, device="cpu", **overrides):
    model = tiny_lm(family, **FAMILIES[family] | overrides).to(device)
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        nn.init.normal_(model.get_output_embeddings().bias)
    return model


def batch_of(kind, device="cpu"):
    batch = token_batches(1, 3, 13, device)[0]
    batch["labels"][0, 3:6] = -100
    if kind != "plain":
        batch["attention_mask"] = mask = torch.ones_like(batch["labels"])
        mask[1, :4] = mask[2, -3:] = 0
        batch["labels"][mask == 0] = -100
    if kind == "padded with positions":
        batch["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    return batch


def loss_and_gradients(model, compute):
    model.zero_grad()
    torch.manual_seed(0)
    loss = compute()
    (3 * loss).backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_equals_own_loss(model, batch):
    theirs = loss_and_gradients(model, lambda: model(**batch, use_cache=False).loss)
    assert_same(loss_and_gradients(model, lambda: causal_lm_loss(model, batch).loss), theirs, 1e-5)


@pytest.mark.parametrize("kind", ["plain", "padded", "padded with positions"])
@pytest.mark.parametrize("family", FAMILIES)
def test_equals_the_models_own_loss(family, kind, device):
    model, batch = model_of(family, device), batch_of(kind, device)
    assert_equals_own_loss(model, batch)
    with torch.no_grad():
        result, labels = causal_lm_loss(model, batch), batch["labels"][:, 1:]
        correct = (model(**batch).logits[:, :-1].argmax(-1) == labels).sum()
    assert (result.weight, result.metrics["correct"]) == ((labels != -100).sum(), correct)
    assert result.metrics["accuracy"] == correct / result.weight


@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["q_proj", "lm_head"]}],
    ids=["blocks", "saved head", "adapter on the head"],
)
def test_lora(options, device):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | options)
    assert_equals_own_loss(peft.get_peft_model(model_of("qwen2", device), config), batch_of("plain", device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_an_odd_vocabulary_and_a_loss_scale(dtype, device):
    """Gradients made before the scale reached them would be flushed to zero here."""
    model, batch = (
        tiny_lm("gpt2", vocab_size=8191, tie_word_embeddings=False).to(device),
        token_batches(1, 32, 64, device)[0],
    )
    exact = loss_and_gradients(model, lambda: model(**batch).loss * 1024)[1]["lm_head.weight"]
    with torch.autocast(device, dtype):
        ours = loss_and_gradients(model, lambda: causal_lm_loss(model, batch).loss * 1024)[1]["lm_head.weight"]
    assert (ours - exact)[VOCABULARY:].norm() < 0.01 * exact[VOCABULARY:].norm()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("adapter", [False, True])
def test_never_holds_all_the_logits(training, adapter):
    model, batch = tiny_lm(vocab_size=8192), token_batches(1, 8, 64)[0]
    if adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["lm_head"]))
    with LiveBytes() as live, torch.set_grad_enabled(training):
        loss = causal_lm_loss(model, batch).loss
        if training:
            loss.backward()
    assert live.largest <= 8 * 64 * 8192 * 4 / 4


def packed(device):
    documents = [token_batches(1, 1, length, device, seed=length)[0] for length in (9, 3, 12)]
    batch = {key: torch.cat([document[key] for document in documents], dim=1) for key in ("input_ids", "labels")}
    batch["position_ids"] = torch.cat([torch.arange(n, device=device) for n in (9, 3, 12)])[None]
    batch["labels"][batch["position_ids"] == 0] = -100
    return documents, batch


@pytest.mark.parametrize(
    ("family", "mode"),
    [*((family, "capture") for family in FAMILIES if family != "mixtral"), *(("mistral", mode) for mode in MODES)],
)
def test_packed_documents_equal_the_same_run_alone(family, mode, device):
    model, (documents, batch) = model_of(family, device), packed(device)
    assert supports_packing(model)
    expected = sum(model(**d).loss.item() * (d["labels"].numel() - 1) for d in documents) / 21
    with_mask = {**batch, "attention_mask": torch.ones_like(batch["labels"])}
    assert causal_lm_loss(model, with_mask).loss.item() == pytest.approx(expected, rel=1e-6)
    accelerator = accelerator_on(device)
    step = accelerator.make_step(
        causal_lm_loss, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0)), **MODES[mode]
    )
    assert [step(batch).loss.item() for _ in range(4)] == pytest.approx([expected] * 4, rel=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "gpt_neox"])
def test_capture_keeps_the_fast_attention_kernel(family, device):
    accelerator, model = accelerator_on(device, "bf16"), model_of(family)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    step, batch = accelerator.make_step(causal_lm_loss, model, optimizer, **CAPTURE), batch_of("plain", device)
    step(batch), step(batch)
    calls = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.scaled_dot_product_attention:
                calls.append((kwargs["attn_mask"], kwargs["is_causal"]))
            return func(*args, **(kwargs or {}))

    with Spy():
        step(batch)
    assert step.stats.replays == 1 and calls == [(None, True)] * 2
    assert model.config._attn_implementation == "sdpa"


def test_tokenizer_output_can_be_the_batch():
    accelerator, model, batch = accelerator_on(), tiny_lm(), transformers.BatchEncoding(batch_of("padded"))
    expected = model(**batch).loss.item()
    step = accelerator.make_step(
        causal_lm_loss, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0)), **CAPTURE
    )
    assert [step(batch).loss.item() for _ in range(4)] == pytest.approx([expected] * 4)


class Sharpened(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids, **kwargs).last_hidden_state)
        logits = logits + 0.001 * logits**3
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def test_unknown_model_falls_back_and_says_so_once():
    model = Sharpened(copy.deepcopy(tiny_lm().config))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kind in ("plain", "padded"):
            assert_equals_own_loss(model, batch_of(kind))
    assert sum("falls back" in str(warning.message) for warning in caught) == 1


def test_plain_module_that_returns_logits():
    model, batch = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)), batch_of("plain")
    expected = nn.functional.cross_entropy(model(batch["input_ids"])[:, :-1].transpose(1, 2), batch["labels"][:, 1:])
    with pytest.warns(UserWarning, match="falls back"):
        assert_same(causal_lm_loss(model, batch).loss, expected, 1e-6)
    with pytest.warns(UserWarning), pytest.raises(TypeError, match="attention_mask"):
        causal_lm_loss(copy.deepcopy(model), batch_of("padded"))


@pytest.mark.filterwarnings("ignore:causal_lm_loss falls back")
def test_model_that_cannot_separate_documents_refuses_packing():
    model = transformers.BloomForCausalLM(
        transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=2)
    )
    assert not supports_packing(model)
    assert_equals_own_loss(model, batch_of("padded"))
    with pytest.raises(ValueError, match="one document per row"):
        causal_lm_loss(model, packed("cpu")[1])


def test_bad_batch_is_named():
    batch = batch_of("plain")
    with pytest.raises(ValueError, match="input_ids and labels"):
        causal_lm_loss(tiny_lm(), {"input_ids": batch["input_ids"]})
    with pytest.raises(ValueError, match="unshifted"):
        causal_lm_loss(tiny_lm(), {**batch, "labels": batch["labels"][:, 1:]})
