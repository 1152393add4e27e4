"""New tokens are one token in the data, train in every kind of run, and come out of the export in stock libraries."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from accel_ext.finetune.model import models, new_rows
from accel_ext.finetune.run import state
from tests.data.support import CHATML, exchange, make_tokenizer, write_jsonl
from tests.finetune.support import assert_same_run, save_model
from tests.support import tiny_lm

TOKENS, REPLY, OLD = ["<think>", "</think>"], "<think>a</think>!", 384
LORA = {"lora_rank": 8}


@pytest.fixture
def thinking(recipe, tmp_path):
    data = write_jsonl(tmp_path / "think.jsonl", [exchange(f"question {n}", REPLY) for n in range(20)])
    usual = {"train_file": data, "add_tokens": TOKENS, "per_device_train_batch_size": 1, "packing": "off"}
    return lambda *name, **options: recipe(*name, **usual | options)


def save_base(folder, spare=0, **changes):
    save_model(folder, **{"eos_token_id": 2} | changes)
    if spare:
        model = AutoModelForCausalLM.from_pretrained(folder)
        model.resize_token_embeddings(OLD + spare, mean_resizing=False)
        model.save_pretrained(folder)
    return folder


def load(folder):
    kind = peft.AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    return kind.from_pretrained(folder)


def answer(folder, model):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        exchange("question 3")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    settings = GenerationConfig.from_pretrained(folder, max_new_tokens=12)
    written = model.generate(**prompt, generation_config=settings)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.convert_ids_to_tokens(written), tokenizer.decode(written, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({"spare": 8}, LORA),
        ({"tie_word_embeddings": True}, LORA),
        ({"tie_word_embeddings": True}, LORA | {"merge_lora": "true"}),
        ({"model_type": "gpt2"}, LORA | {"lora_modules_to_save": "lm_head"}),
        ({"model_type": "phi"}, LORA),  # Its head has a bias.
        ({"tie_word_embeddings": True}, {"freeze": "embed_tokens"}),
        ({"model_type": "phi"}, {"freeze": "lm_head.weight"}),
    ],
    ids=str,
)
def test_the_export_writes_the_new_tokens(shape, options, thinking, tmp_path):
    base = save_base(tmp_path / "base", **shape)
    done = thinking(
        model_name_or_path=base, max_train_steps=25, learning_rate=1e-2, lr_scheduler_type="constant", **options
    )
    model, before = load(done.folder), AutoModelForCausalLM.from_pretrained(base)
    tokens, text = answer(done.folder, model)
    assert (tokens[0], tokens[-1], text) == ("<think>", "<|end|>", REPLY) and "</think>" in tokens
    assert "spelled out" not in done.out and "seem never" not in done.out
    assert ("resize_token_embeddings(386)" in done.out) == (
        len(model.lm_head.weight) == 386 and hasattr(model, "peft_config")
    )

    model = model.merge_and_unload() if isinstance(model, peft.PeftModel) else model
    assert (model.get_input_embeddings().weight is model.lm_head.weight) == before.config.tie_word_embeddings
    assert len(model.lm_head.weight) == OLD + shape.get("spare", 2)
    kept = torch.equal(model.lm_head.weight[3:OLD], before.lm_head.weight[3:OLD])  # LoRA also trains the end of a turn.
    assert kept == (bool(options) and "lora_modules_to_save" not in options)
    if options == LORA:
        rows = [weight.shape for name, weight in done.weights.items() if "lora_" not in name]
        assert rows == [(3, 32)] * (1 if "tie_word_embeddings" in shape else 2)


@pytest.mark.parametrize("spare", [0, 8])
def test_a_new_token_starts_at_the_mean_of_its_old_spelling(spare, thinking, tmp_path):
    base = save_base(tmp_path / "base", spare)
    before, done = load_file(base / "model.safetensors"), thinking(model_name_or_path=base, learning_rate=0)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        expected = torch.stack([before[name][make_tokenizer().encode(token)].mean(dim=0) for token in TOKENS])
        torch.testing.assert_close(done.weights[name][OLD : OLD + 2], expected)


@pytest.mark.parametrize("options", [LORA | {"mixed_precision": "bf16"}, {"freeze": "*"}], ids=str)
def test_a_run_with_new_rows_is_captured_and_resumes_exactly(options, thinking, tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    options = options | {"model_name_or_path": base, "checkpointing_steps": 3, "max_train_steps": 6}
    whole = thinking("whole", capture="on", **options)
    assert whole.results["step_stats"]["replays"] and whole.results["eval_loss"] < whole.results["initial_eval_loss"]
    assert_same_run(thinking(resume_from_checkpoint=whole.folder / "step_3", **options), whole)


def test_the_token_cache_knows_the_tokens_and_a_mistyped_one_is_told(thinking):
    for tokens in (None, TOKENS, ["<think>", "<\\think>"]):
        done = thinking(add_tokens=tokens, max_train_steps=1, overwrite_output_dir="true")
        trained = len(make_with(tokens).encode(f"{REPLY}<|end|>"))
        assert f"{19 * trained} of them the assistant's" in done.out and "(cached)" not in done.out
    assert "1 of --add_tokens ('<\\think>') are in none of the labels" in done.out


def make_with(tokens, special=False):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": tokens}) if special else tokenizer.add_tokens(tokens or [])
    return tokenizer


@pytest.mark.parametrize("special", [False, True])
def test_tokens_that_a_tokenizer_already_has_are_trained_or_told(special, thinking, tmp_path):
    make_with(TOKENS, special).save_pretrained(tmp_path / "tokenizer")
    options = LORA | {"tokenizer_name": tmp_path / "tokenizer"}
    done, named = thinking(add_tokens=None, **options), thinking("named", **options)
    assert ("(<think>, </think>) are spelled out" in done.out and "--add_tokens" in done.out) == special
    assert named.column("loss") == thinking("plain", **LORA).column("loss")
    assert (done.column("loss") == named.column("loss")) != special
    assert AutoTokenizer.from_pretrained(named.folder).decode([OLD], skip_special_tokens=True) == "<think>"


def test_a_released_lora_run_with_such_a_tokenizer_resumes_with_no_new_rows(thinking, tmp_path, monkeypatch):
    make_with(TOKENS).save_pretrained(tmp_path / "tokenizer")
    options = LORA | {"tokenizer_name": tmp_path / "tokenizer", "add_tokens": None, "checkpointing_steps": 2}
    options |= {"model_name_or_path": save_base(tmp_path / "base", spare=8)}
    with monkeypatch.context() as released:
        for module in (models, state):
            released.setattr(module, "was_begun_by_0_1", lambda options: True)
        released.setattr("accel_ext.finetune.job.untrained_tokens", lambda *_: [])
        whole = thinking("whole", **options)
    assert all("lora_" in name for name in whole.weights)
    assert_same_run(thinking(resume_from_checkpoint=whole.folder / "step_2", **options), whole)


def test_a_templates_new_tokens_are_special_and_end_the_turn(thinking, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(CHATML.replace("<|start|>", "<in>").replace("<|end|>", "<out>"))
    data = write_jsonl(
        tmp_path / "a.jsonl", [exchange(f"question {n}" + " <out>" * (n == 9), "yes") for n in range(20)]
    )
    options = {"train_file": data, "chat_template": template, "add_tokens": ["<in>", "<out>"], "merge_lora": "true"}
    done = thinking(max_train_steps=20, learning_rate=2e-2, **LORA, **options)
    tokens, text = answer(done.folder, load(done.folder))
    assert (tokens[-1], text) == ("<out>", "yes") and "1 document in which special tokens (<out>)" in done.out


def test_naming_a_token_that_the_model_has_trains_its_row(thinking, llama):
    done = thinking(add_tokens="<|start|>", merge_lora="true", **LORA)
    changed = (done.weights["lm_head.weight"] != load_file(llama / "model.safetensors")["lm_head.weight"]).any(dim=1)
    assert changed.nonzero().tolist() == [[1], [2]] and "seem never" not in done.out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"add_tokens": " "}, "expected a token"),
        ({"add_tokens": "café"}, "would decode that token as"),
        ({"lora_target_modules": "lm_head"}, "leave it out of --lora_target_modules"),
    ],
)
def test_what_cannot_work_is_refused(options, words, thinking, gpt2):
    assert words in thinking(fails=True, model_name_or_path=gpt2, **LORA, **options).error


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi"])
def test_our_layer_has_the_logits_and_the_gradients_of_pefts(family):
    results = []
    for ours in (False, True):
        rows = {"embed_tokens": [9, 4], "lm_head": [9, 4]}
        config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=rows)
        model = peft.get_peft_model(tiny_lm(family), config)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trained:
            weight.data += torch.randn_like(weight)
        if ours:
            new_rows.use_our_layers(model)
            assert isinstance(model.get_output_embeddings().token_adapter, new_rows.RowsLayer)
        ids = torch.tensor([[3, 4, 9, 4, 20]])
        output = model(input_ids=ids, labels=ids)
        results.append([output.logits, *torch.autograd.grad(output.loss, trained)])
    torch.testing.assert_close(*results)
