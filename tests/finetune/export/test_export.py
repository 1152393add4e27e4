"""The export is what was trained: it loads as the original did, has the trained loss, and stops."""

import copy
import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from accel_ext.finetune import Options, job
from accel_ext.finetune.model import adapting
from accel_ext.finetune.model.experts import frozen_experts
from accel_ext.finetune.run import optimizing, output, state
from tests.data.support import CHATML, exchange, make_tokenizer, write_jsonl
from tests.finetune.support import TEXT, blocks_of, mean_loss, save_model

TEXT_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT_SHAPE |= {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128, "initializer_range": 0.1}
TEXT_SHAPE |= {"vocab_size": 400, "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": None}
SEEING = {
    "gemma3": {
        "text_config": TEXT_SHAPE,
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": TEXT_SHAPE
        | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
    "llama4": {
        "text_config": TEXT_SHAPE | {"num_local_experts": 2, "intermediate_size_mlp": 32},
        "vision_config": {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"image_size": 16, "patch_size": 8}
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16),
    },
    "mllama": {
        "text_config": TEXT_SHAPE | {"cross_attention_layers": [1], "pad_token_id": 1},
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "attention_heads": 2}
        | {"image_size": 16, "patch_size": 8, "num_global_layers": 1, "vision_output_dim": 32}
        | {"intermediate_layers_indices": [0]},
    },
}


def save_seeing(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SEEING[family]))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def held_out_loss(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return mean_loss(model.eval(), blocks_of(TEXT.read_text("utf-8"), tokenizer, 64)[:2]).item()


@pytest.fixture
def base(tmp_path):
    """A model with no chat template, and the flags that teach it one reply."""
    folder = save_model(tmp_path / "base")
    make_tokenizer(None).save_pretrained(folder)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (tmp_path / "chatml.jinja").write_text(CHATML)
    data = write_jsonl(tmp_path / "yes.jsonl", [exchange(f"question {n}", "yes") for n in range(40)])
    return {"model_name_or_path": folder, "chat_template": tmp_path / "chatml.jinja", "train_file": data}


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4, "lora_modules_to_save": "lm_head", "merge_lora": "true"}])
def test_a_base_model_given_a_template_stops_at_the_end_of_its_turn(lora, base, recipe):
    done = recipe(max_train_steps=40, learning_rate=2e-2, sample_tokens=20, **base, **lora)
    tokenizer = transformers.AutoTokenizer.from_pretrained(done.folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(done.folder)
    prompt = tokenizer.apply_chat_template(
        exchange("question 3")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == done.results["sample_after"] == "yes<|end|>"
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<|end|>", "<|eos|>") and "note " not in done.out


def test_rows_train_only_for_a_model_that_has_not_learned_to_end_its_turn(base, recipe):
    taught = recipe("taught", max_train_steps=15, learning_rate=2e-2, **base)
    again = base | {"model_name_or_path": taught.folder, "lora_rank": 2, "max_train_steps": 1}
    assert all("lora_" in name for name in recipe("knows", **again).weights)
    first = recipe("first", **again | base)
    assert sorted(weight.shape for name, weight in first.weights.items() if "lora_" not in name) == [(1, 32)] * 2
    resumed = recipe(resume_from_checkpoint=first.folder / "step_1", **again | base)
    torch.testing.assert_close(resumed.weights, first.weights, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}, {"lora_rank": 2, "merge_lora": "true"}], ids=str)
@pytest.mark.parametrize("family", SEEING)
def test_a_multimodal_checkpoint_keeps_its_tower_and_its_processor(family, lora, recipe, tmp_path):
    seeing, folder = transformers.AutoModelForImageTextToText, save_seeing(tmp_path / family, family)
    (folder / "preprocessor_config.json").write_text('{"size": 16}')
    done = recipe(model_name_or_path=folder, validation_file=TEXT, weight_decay=0.1, max_eval_samples=2, **lora)

    assert json.loads((done.folder / "preprocessor_config.json").read_text()) == {"size": 16}
    assert done.results["eval_loss"] < done.results["initial_eval_loss"] - 0.01
    expected = pytest.approx(done.results["trained_eval_loss"], rel=1e-4)
    assert done.results["eval_loss"] == expected
    # transformers has no rule that renames an adapter's weights for these two families' language models.
    whole_only = lora == {"lora_rank": 2} and family in ("llama4", "mllama")
    for kind in [seeing] if whole_only else [seeing, transformers.AutoModelForCausalLM]:
        assert held_out_loss(kind.from_pretrained(done.folder), folder) == expected
    if lora == {"lora_rank": 2}:
        assert all("language_model" in name for name in done.weights)
        by_hand = peft.PeftModel.from_pretrained(seeing.from_pretrained(folder), done.folder)
        for adapted in (by_hand, peft.AutoPeftModelForCausalLM.from_pretrained(done.folder)):
            assert held_out_loss(adapted, done.folder) == pytest.approx(done.results["eval_loss"], rel=1e-4)
        assert ("load this adapter on" in done.out) == (family != "gemma3")
    else:
        before, after = load_file(folder / "model.safetensors"), done.weights
        tower = [name for name in before if re.search("vis|projector|cross_attn", name)]
        assert before.keys() == after.keys() and tower and all(torch.equal(before[n], after[n]) for n in tower)


@pytest.fixture
def gpt_oss(tmp_path):
    return save_model(tmp_path / "oss", "gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=8)


@pytest.mark.parametrize(("names", "count"), [((), 0), (("all-linear",), 4), (("q_proj", "down_proj"), 2)])
def test_fused_experts_get_no_adapter_only_if_other_layers_are_named(names, count, gpt_oss):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt_oss)
    assert len(frozen_experts(adapting.adapt(model, Options(lora_rank=2, lora_target_modules=names)))) == count


def test_fused_experts_that_get_no_adapter_are_told(gpt_oss, recipe):
    done = recipe(model_name_or_path=gpt_oss, lora_rank=2, lora_target_modules="down_proj", dry_run="true")
    assert "2 weights of fused experts get no adapter" in done.out


def test_all_linear_beside_another_name_still_means_all(recipe):
    usual, more = recipe("usual", lora_rank=2), recipe(lora_rank=2, lora_target_modules=["all-linear", "lm_head"])
    assert {name for name in more.weights if "lm_head" not in name} == usual.weights.keys() < more.weights.keys()


@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_weight_is_merged_into_its_own_layer_alone(layer, recipe, tmp_path):
    tied = save_model(tmp_path / "tied", tie_word_embeddings=True)
    lora = {"lora_rank": 2, "lora_target_modules": layer, "merge_lora": "true"}
    done = recipe(model_name_or_path=tied, validation_file=TEXT, max_eval_samples=2, learning_rate=2e-2, **lora)
    merged = transformers.AutoModelForCausalLM.from_pretrained(done.folder)
    assert held_out_loss(merged, done.folder) == pytest.approx(done.results["trained_eval_loss"], rel=1e-5)


def test_another_eos_token_leaves_the_exported_prompts_as_they_were_trained(recipe, chat_file):
    template = chat_file.with_name("eos.jinja")
    template.write_text(CHATML.replace("<|end|>", "{{ eos_token }}"))
    done = recipe(train_file=chat_file, chat_template=template, eos_token="<|end|>")
    exported, trained = transformers.AutoTokenizer.from_pretrained(done.folder), make_tokenizer(template.read_text())
    one, other = (
        t.apply_chat_template(exchange("a", "b", "c")["messages"], tokenize=False) for t in (exported, trained)
    )
    assert one == other and exported.eos_token == "<|end|>"


@pytest.mark.parametrize(
    ("names", "capture"), [(["all-linear", "experts"], "on"), (["gate_up_proj", "down_proj"], "off")]
)
def test_fused_experts_are_adapted_when_named(names, capture, gpt_oss, recipe):
    done = recipe(
        model_name_or_path=gpt_oss,
        validation_file=TEXT,
        max_eval_samples=2,
        lora_rank=2,
        lora_target_modules=names,
        capture=capture,
    )
    assert sum("experts" in name and "lora_B" in name and bool(w.any()) for name, w in done.weights.items()) == 4
    assert any("q_proj" in name for name in done.weights) == ("all-linear" in names)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(done.folder)
    assert held_out_loss(adapted, done.folder) == pytest.approx(done.results["eval_loss"], rel=1e-4)
    assert done.results["step_stats"]["replays"] == 2 * (capture == "on")


def test_weight_decay_spares_a_state_space_layers_constants():
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1))
    model.backbone.layers[0].mixer.x_proj.weight._no_weight_decay = True
    decayed = set(optimizing.make_optimizer(model, Options(weight_decay=0.1)).param_groups[0]["params"])
    spared = {name.partition("mixer.")[2] for name, p in model.named_parameters() if p not in decayed}
    assert spared == {"A_log", "D", "x_proj.weight", "conv1d.bias", "dt_proj.bias", ""}


def test_a_run_that_the_released_version_began_keeps_its_groups(recipe, tmp_path, monkeypatch):
    mamba = tmp_path / "mamba"
    config = transformers.MambaConfig(vocab_size=len(make_tokenizer()), hidden_size=8, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained(mamba)
    make_tokenizer().save_pretrained(mamba)
    flags = {"model_name_or_path": mamba, "weight_decay": 0.5, "checkpointing_steps": 1, "block_size": 16}
    with monkeypatch.context() as released:
        for module in (optimizing, state):
            released.setattr(module, "was_begun_by_0_1", lambda options: True)
        whole = recipe("whole", **flags)
    once = recipe("once", resume_from_checkpoint=whole.folder / "step_1", **flags)
    twice = recipe("twice", resume_from_checkpoint=once.folder / "step_3", **flags)
    torch.testing.assert_close(twice.weights, whole.weights, rtol=0, atol=0)
    assert not torch.equal(*(r.weights["backbone.layers.0.mixer.D"] for r in (recipe("new", **flags), whole)))


def test_such_a_run_is_exported_after_the_checkpoint_that_it_resumed_from_is_pruned(recipe, tmp_path, monkeypatch):
    flags = {"model_name_or_path": save_seeing(tmp_path / "gemma3", "gemma3"), "lora_rank": 2, "checkpointing_steps": 1}
    with monkeypatch.context() as released:
        for module in (adapting, optimizing, state):
            released.setattr(module, "was_begun_by_0_1", lambda options: True)
        begun = recipe(max_train_steps=1, **flags)
    done = recipe(resume_from_checkpoint=begun.folder / "step_1", save_total_limit=1, **flags)
    assert done.checkpoints == ["step_4"] and any("vision" in name for name in done.weights)


@pytest.mark.parametrize("moment", ["begin", "choose_output"])
def test_a_second_run_on_one_folder_is_refused(moment, recipe, monkeypatch):
    """It starts while the first one trains; or the first starts and ends while it loads its model."""
    owner = output.Output if moment == "begin" else job
    call, others = getattr(owner, moment), []

    def with_another_run(*args):
        result = call(*args)
        monkeypatch.setattr(owner, moment, call)
        with output.held_folders.pop_all():
            others.append(recipe(fails=moment == "begin", seed=1, overwrite_output_dir="true"))
        return result

    monkeypatch.setattr(owner, moment, with_another_run)
    first = recipe(fails=moment != "begin")
    assert "another run is writing here" in others[0].error if moment == "begin" else "finished run" in first.error
    assert first.results["steps"] == 4
