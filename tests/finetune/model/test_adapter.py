"""`--adapter` starts from exactly the model that stock peft loads, and exports one that stock peft loads."""

import json

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from accel_ext.finetune import RecipeError, parse_options
from tests.finetune.adapters import loss_of, save_adapter
from tests.finetune.export.test_export import save_seeing
from tests.finetune.support import ROOT, assert_same_run, put_on_the_hub, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BOTH = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_export(run, base):
    if not (run.folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(run.folder)
    model = AutoModelForCausalLM.from_pretrained(base)
    if "needs embeddings of" in run.out:
        model.resize_token_embeddings(int(run.out.split("needs embeddings of ")[1].split()[0]))
    return peft.PeftModel.from_pretrained(model, run.folder)


KINDS = {
    "patterns": ("llama", {"use_rslora": True, "rank_pattern": {"down_proj": 6}, "alpha_pattern": {"q_proj": 1}}),
    "dora in a bin file": ("llama", {"use_dora": True, "saving": {"safe_serialization": False}, "task_type": None}),
    "pissa": ("llama", {"init_lora_weights": "pissa", "layers_to_transform": [1]}),
    "biases": ("gpt2", {"target_modules": r".*\.c_(attn|fc)", "bias": "all", "fan_in_fan_out": True}),
    "token rows": ("tied", {"rows": 386, "trainable_token_indices": [384, 385]}),
    "token rows alone": (
        "llama",
        {"rows": 386, "trainable_token_indices": {name: [385, 384] for name in BOTH}}
        | {"saving": {"save_embedding_layers": False}},
    ),
    "grown and saved": ("llama", {"rows": 392, "modules_to_save": [*BOTH, "norm"]}),
    "grown and frozen": ("tied", {"rows": 386}),
    "on the embeddings": ("llama", {"rows": 386, "target_modules": [*BOTH, "v_proj"]}),
    "a saved tied head": ("tied", {"modules_to_save": ["lm_head"]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_adapter_is_carried_on_and_merged(kind, short, tmp_path, request):
    base = request.getfixturevalue(KINDS[kind][0])
    adapter, own_loss = save_adapter(base, tmp_path / "adapter", **KINDS[kind][1])
    trained = short("trained", adapter=adapter)
    assert trained.results["initial_eval_loss"] == own_loss
    assert trained.results["eval_loss"] < trained.results["initial_eval_loss"] - 0.01
    done = short(adapter=adapter, merge_lora="true", resume_from_checkpoint=trained.folder / "step_2")
    for run in (trained, done):
        assert (
            run.results["trained_eval_loss"] == loss_of(load_export(run, base), run.folder) == run.results["eval_loss"]
        )
    assert ("\n\n" in AutoTokenizer.from_pretrained(done.folder).chat_template) == ("rows" in KINDS[kind][1])


@pytest.mark.parametrize("kind", ["token rows", "grown and saved", "grown and frozen"])
def test_tokens_are_added_to_an_adapter_that_has_some(kind, short, tmp_path, request):
    base = request.getfixturevalue(KINDS[kind][0])
    adapter, own_loss = save_adapter(base, tmp_path / "adapter", **KINDS[kind][1])
    done = short(adapter=adapter, add_tokens=["<b>", "<c>"])
    assert done.results["initial_eval_loss"] == pytest.approx(own_loss.expected, rel=2e-3)  # one more logit
    assert done.results["eval_loss"] == loss_of(load_export(done, base), done.folder)
    assert AutoTokenizer.from_pretrained(done.folder).encode("<b><c>") == [385, 386] and "('<c>') are in no" in done.out


def test_our_own_adapter_is_carried_on_from_the_hub_and_resumed(short, llama, tmp_path, monkeypatch):
    first = short("first", model_name_or_path=llama, lora_rank=2, lora_dropout=0.1, add_tokens="<a>", freeze="lora_A")
    put_on_the_hub(first.folder, "someone/adapter", tmp_path / "hub", monkeypatch)
    flags = {"adapter": "someone/adapter", "max_train_steps": 4, "checkpointing_steps": 2}
    whole = short("whole", lora_rank=2, lora_target_modules="all-linear", **flags)
    assert whole.results["initial_eval_loss"] == pytest.approx(first.results["eval_loss"], rel=1e-6)
    again = {"resume_from_checkpoint": whole.folder / "step_2", "lora_target_modules": "all-linear"}
    assert_same_run(short("resumed", **flags, **again), whole)
    assert "--adapter was" in short("other", fails=True, **flags | again | {"adapter": first.folder}).error
    assert "Memory plan" in short("dry", dry_run="true", **flags).out


@pytest.mark.parametrize("family", ["gemma3", "llama4"])
def test_an_adapter_of_a_multimodal_model_keeps_its_layers_in_the_tower(family, short, tmp_path):
    base = save_seeing(tmp_path / family, family)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    model.save_pretrained(tmp_path / "adapter")
    done = short(adapter=tmp_path / "adapter")
    before = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert done.results["initial_eval_loss"] == loss_of(model, base)
    assert all(torch.equal(done.weights[name], weight) == ("vision" in name) for name, weight in before.items())
    assert "no processor files" in done.out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 16}, "q_proj.lora_A.weight is [3, 32], and the model needs [3, 16]"),
        ({"num_hidden_layers": 3}, "the adapter has no model.layers.2."),
        ({"num_hidden_layers": 1}, "the model has no place for model.layers.1."),
        ({"model_type": "gpt2"}, "not found in the base model"),
    ],
)
def test_an_adapter_of_another_shape_is_refused(changes, words, short, llama, tmp_path):
    adapter, _ = save_adapter(llama, tmp_path / "adapter")
    run = short(fails=True, adapter=adapter, model_name_or_path=save_model(tmp_path / "other", **changes))
    assert f"was made for another model, {llama}," in run.error and words in run.error and not run.folder.exists()


def test_the_base_is_known_by_its_weights_and_may_move(short, tmp_path):
    base = save_model(tmp_path / "base")
    adapter, own_loss = save_adapter(base, tmp_path / "adapter")
    peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    flags = {"adapter": adapter, "tokenizer_name": base}
    error = short(fails=True, model_name_or_path=tmp_path / "merged", **flags).error
    assert "made for another model" in error and "down_proj.weight differs" in error
    assert "note " not in short("copy", model_name_or_path=tmp_path / "half", **flags).out

    base.rename(tmp_path / "moved")
    assert "by default is the base that the adapter names" in short(fails=True, adapter=adapter).error
    done = short(adapter=adapter, model_name_or_path=tmp_path / "moved")
    assert done.results["initial_eval_loss"] == own_loss and "are not here to compare" in done.out
    assert done.results["eval_loss"] == loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(done.folder), done.folder)


def test_two_hub_names_must_be_of_one_model(llama, tmp_path, monkeypatch):
    from accel_ext.finetune.model.adapter_base import check_base

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    adapter, _ = save_adapter(llama, tmp_path / "adapter")
    edit_config(adapter, base_model_name_or_path="mirror/Tiny-1B-bnb-4bit")
    assert check_base(parse_options(["--adapter", str(adapter), "--model_name_or_path", "maker/tiny-1b"])) is None
    with pytest.raises(RecipeError, match="made for another model"):
        check_base(parse_options(["--adapter", str(adapter), "--model_name_or_path", "maker/tiny-1b-instruct"]))


def test_flags_and_files_that_cannot_be_carried_on(short, llama, tmp_path):
    adapter, _ = save_adapter(llama, tmp_path / "adapter", lora_dropout=0.1)
    for flags, words in (
        ({"lora_rank": 4}, "--lora_rank 4 contradicts the adapter, which has 3"),
        ({"lora_alpha": 6}, "--lora_alpha 6 contradicts"),
        ({"lora_dropout": 0}, "--lora_dropout 0 contradicts"),
        ({"lora_target_modules": "q_proj"}, "contradicts the adapter, which has model.layers.0.mlp.down_proj"),
        ({"lora_modules_to_save": "lm_head"}, "contradicts the adapter, which lacks lm_head"),
        ({"output_dir": adapter, "overwrite_output_dir": "true"}, "holds the adapter to be trained"),
        ({"adapter": llama}, "holds no adapter_config.json"),
        ({"adapter": tmp_path / "nowhere"}, "neither a folder nor a Hub repository"),
    ):
        assert words in short(fails=True, **{"adapter": adapter} | flags).error
    options = parse_options(["--config", "lora_chat", "--adapter", str(adapter)], ROOT / "recipes" / "configs")
    assert (options.lora_rank, options.lora_alpha) == (3, 5)

    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "cannot load the adapter" in short(fails=True, adapter=adapter).error
    edit_config(adapter, task_type="SEQ_CLS")
    assert "whose task is SEQ_CLS" in short(fails=True, adapter=adapter).error
    peft.IA3Config().save_pretrained(adapter)
    assert "LoRA adapters only" in short(fails=True, adapter=adapter).error
