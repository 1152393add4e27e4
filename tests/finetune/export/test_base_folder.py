"""The export is the base's own folder with only what was trained replaced, and has the loss that the run reports."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from accel_ext.finetune import Training
from accel_ext.finetune.model import models
from tests.data.support import CHATML, exchange, make_tokenizer, write_jsonl
from tests.finetune.adapters import loss_of, save_adapter
from tests.finetune.preferences import HELD_OUT, plain_loss
from tests.finetune.support import save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def edit_json(path, *removed, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in removed}))


def rewrite(path, change):
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path, {"format": "pt"})


def tensors_in(folder):
    return {(path.name, name): x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def in_fp32(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def published(tmp_path_factory, llama):
    """As transformers 4 left a model: in bf16 and in shards, with tensors and files that transformers never loads."""
    folder = tmp_path_factory.mktemp("published")
    AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="40KB")
    make_tokenizer().save_pretrained(folder)
    edit_json(folder / "config.json", "dtype", "rope_parameters", torch_dtype="bfloat16", rope_theta=100, mtp_layers=1)
    edit_json(
        folder / "tokenizer_config.json", "backend", tokenizer_class="PreTrainedTokenizerFast", chat_template=CHATML
    )
    (folder / "chat_template.jinja").unlink()
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|eos|>"}')
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shard = index["weight_map"]["mtp.weight"] = index["weight_map"]["lm_head.weight"]
    rewrite(folder / shard, lambda tensors: tensors | {"mtp.weight": torch.randn(3, 5)})
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "onnx").mkdir()
    for name in ("tokenizer.model", "LICENSE", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json"):
        (folder / name).write_text(name)
    return folder


def test_only_the_trained_tensors_differ_and_the_masters_are_kept(published, short):
    options = {"model_name_or_path": published, "freeze": "layers.0", "learning_rate": 3e-4}
    done = short(**options)
    for path in published.iterdir():
        if path.name in ("onnx", "pytorch_model.bin"):  # These would be the untrained model.
            assert not (done.folder / path.name).exists()
        elif "safetensors" not in path.name:
            assert (done.folder / path.name).read_bytes() == path.read_bytes(), path.name
    before, after = tensors_in(published), tensors_in(done.folder)
    assert {key: x.dtype for key, x in before.items()} == {key: x.dtype for key, x in after.items()}
    for key in before:
        assert "norm" in key[1] or torch.equal(before[key], after[key]) == key[1].startswith(("mtp", "model.layers.0."))
    assert done.results["eval_loss"] == loss_of(in_fp32(done.folder), published) != done.results["trained_eval_loss"]
    assert f"held-out loss {done.results['eval_loss']:.4f}" in done.out.rpartition("after ")[2]

    again = short("fp32", resume_from_checkpoint=done.folder / "step_2", save_dtype="fp32", **options)
    assert done.results["trained_eval_loss"] == loss_of(AutoModelForCausalLM.from_pretrained(again.folder), published)
    config = json.loads((published / "config.json").read_text())
    assert json.loads((again.folder / "config.json").read_text()) == config | {"torch_dtype": "float32"}


def test_changes_too_small_for_the_bases_dtype_are_not_rounded_away(published, short):
    done = short(model_name_or_path=published, learning_rate=3e-5)
    before, trained, exported = (done.results[f"{name}eval_loss"] for name in ("initial_", "trained_", ""))
    assert exported == loss_of(in_fp32(done.folder), published) and "rounded stochastically" in done.out
    assert before - exported == pytest.approx(before - trained, rel=0.2)
    assert {x.dtype for (_, name), x in tensors_in(done.folder).items() if "mtp" not in name} == {torch.bfloat16}


def test_a_merged_dpo_run_changes_only_the_keys_that_it_must(published, dpo):
    done = dpo(model_name_or_path=published, lora_rank=2, merge_lora="true", add_tokens="<a>", max_train_steps=2)
    reference, tokenizer = in_fp32(published), AutoTokenizer.from_pretrained(done.folder)
    reference.resize_token_embeddings(385, mean_resizing=False)
    for layer in (reference.model.embed_tokens, reference.lm_head):
        layer.weight.data[384] = layer.weight.data[make_tokenizer().encode("<a>")].mean(dim=0)
    expected = plain_loss(in_fp32(done.folder), reference, tokenizer, HELD_OUT)
    assert done.results["eval_loss"] == pytest.approx(expected, abs=1e-5) != done.results["trained_eval_loss"]

    def changed(name):
        before, after = (json.loads((folder / name).read_text()) for folder in (published, done.folder))
        return {key: after.get(key) for key in before.keys() | after.keys() if before.get(key) != after.get(key)}

    assert changed("config.json") == {"vocab_size": 385, "eos_token_id": 2}
    assert changed("special_tokens_map.json") == {"eos_token": "<|end|>"} and tokenizer.encode("<a>") == [384]
    assert changed("tokenizer_config.json").keys() == {"eos_token", "added_tokens_decoder"}
    assert changed("generation_config.json") == {"eos_token_id": [2, 0], "pad_token_id": 0}


def test_experts_are_adapted_by_default_and_return_to_their_own_keys(short, tmp_path):
    """transformers stacks Mixtral's experts as it loads them. There are enough to sort differently as text."""
    base = save_model(tmp_path / "base", "mixtral", num_local_experts=11, num_hidden_layers=1, intermediate_size=16)
    options = {"lora_rank": 2, "lora_dropout": 0.1, "merge_lora": "true", "learning_rate": 2e-2}
    done = short(model_name_or_path=base, **options)
    before, after = load_file(base / "model.safetensors"), done.weights
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and {name[-9:-7] for name in changed if "experts" in name} == {
        "w1",
        "w2",
        "w3",
    }
    assert done.results["trained_eval_loss"] == loss_of(in_fp32(done.folder), base) and "no adapter" not in done.out
    assert done.results["trained_eval_loss"] == loss_of(in_fp32(done.folder / "step_2"), base)
    assert done.column("loss")[1] != pytest.approx(done.column("eval_loss")[0], rel=1e-4), "dropout was off"


@pytest.mark.parametrize("targets", ["c_attn", "lm_head"])
def test_a_pickled_base_with_bare_names_is_merged(targets, short, gpt2, tmp_path):
    base = shutil.copytree(gpt2, tmp_path / "base")
    weights = {name.removeprefix("transformer."): x for name, x in load_file(gpt2 / "model.safetensors").items()}
    torch.save(weights, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    done = short(model_name_or_path=base, lora_rank=2, lora_target_modules=targets, merge_lora="true")
    assert done.results["trained_eval_loss"] == loss_of(in_fp32(done.folder), base)
    assert (done.weights.keys() == weights.keys()) == (targets == "c_attn") and not any(done.folder.glob("*.bin"))


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "eos_token": "<s>"}], ids=["model", "adapter"])
def test_a_legacy_tokenizer_gives_the_ids_of_training(options, short, tmp_path):
    base = save_model(tmp_path / "base")
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    transformers.LlamaTokenizer(dict(map(reversed, enumerate(pieces))), legacy=True).save_pretrained(base)
    edit_json(base / "tokenizer_config.json", legacy=True)
    done = short(model_name_or_path=base, max_train_steps=1, **options)
    assert [AutoTokenizer.from_pretrained(folder).encode("</s>a") for folder in (base, done.folder)] == [
        [2, 3, 101]
    ] * 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda name, x: (name.replace("q_proj.", "q_proj.base_layer."), x), "lack 2 of the model's 21 weights"),
        (lambda name, x: (f"_orig_mod.{name}", x), "and have _orig_mod.lm_head.weight"),
        (lambda name, x: (name, x[:8] if "v_proj" in name else x), "as [8, 32], and its config makes it [16, 32]"),
    ],
    ids=["some", "all", "shape"],
)
def test_missing_weights_are_refused_before_training(change, words, short, dpo, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    rewrite(base / "model.safetensors", lambda tensors: dict(change(*item) for item in tensors.items()))
    for run, dry_run in ((short, "true"), (dpo, "false")):
        refused = run(fails=True, model_name_or_path=base, dry_run=dry_run)
        assert words in refused.error and not refused.folder.exists()


def test_an_adapter_is_merged_with_no_data_and_no_training(recipe, short, llama, tmp_path, monkeypatch):
    config = {"rows": 386, "modules_to_save": ["norm"], "trainable_token_indices": [384, 385], "use_dora": True}
    adapter, own_loss = save_adapter(llama, tmp_path / "adapter", **config)
    evaluated = short("evaluated", adapter=adapter, merge_lora="true", max_train_steps=0)
    assert evaluated.results["eval_loss"] == own_loss and not evaluated.checkpoints

    monkeypatch.setattr(models, "load_model", lambda *_: pytest.fail("the model was loaded"))
    alone = {"adapter": adapter, "train_file": None, "max_train_steps": None}
    done = recipe(merge_lora="true", **alone)
    torch.testing.assert_close(done.weights, evaluated.weights, rtol=0, atol=0)
    for flags in ({}, {"merge_lora": "true", "max_train_steps": 5}, {"merge_lora": "true", "num_train_epochs": 1}):
        assert "needs data to train on" in recipe("refused", fails=True, **alone | flags).error


@pytest.mark.parametrize("eos", [0, 2], ids=["another stop", "its own stop"])
def test_lora_teaches_an_untrained_end_of_turn_and_the_cards_code_stops(eos, recipe, tmp_path):
    base = save_model(tmp_path / "base", eos_token_id=eos)
    rewrite(
        base / "model.safetensors",
        lambda x: x | {"lm_head.weight": x["lm_head.weight"].index_fill(0, torch.tensor(2), 0)},
    )
    data = write_jsonl(tmp_path / "yes.jsonl", [exchange(f"question {n}", "yes") for n in range(20)])
    options = {"train_file": data, "lora_rank": 8, "packing": "off", "per_device_train_batch_size": 1}
    done = recipe(
        model_name_or_path=base, learning_rate=1e-2, max_train_steps=25, lr_scheduler_type="constant", **options
    )
    assert "has not learned <|end|>" in done.out and "seem never" not in done.out

    exec(re.search(r"```python\n(.*?)```", (done.folder / "README.md").read_text(), re.DOTALL)[1], loaded := {})
    prompt = loaded["tokenizer"].apply_chat_template(
        exchange("question 3")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    written = loaded["model"].generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    assert loaded["tokenizer"].decode(written) == "yes<|end|>"
    assert GenerationConfig.from_pretrained(done.folder).eos_token_id == ([2, 0] if eos == 0 else 2)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "merge_lora": "true"}], ids=["full", "merged"])
def test_a_base_that_changes_during_the_run_is_an_error_that_loses_nothing(
    options, short, llama, tmp_path, monkeypatch
):
    base, record = shutil.copytree(llama, tmp_path / "base"), Training.record
    weights, options = base / "model.safetensors", options | {"model_name_or_path": base}
    original = weights.read_bytes()

    def run_while_writing(content, *name, **flags):
        with monkeypatch.context() as patch:
            patch.setattr(Training, "record", lambda *args: weights.write_bytes(content) and record(*args))
            return short(*name, **options, **flags)

    whole = run_while_writing(original, "whole")  # The same bytes are no change.
    error = run_while_writing(original[:-20_000] + bytes(20_000), fails=True, checkpointing_steps="off").error
    assert f"{weights} has changed" in error and f"the trained weights are in {tmp_path / 'out' / 'step_2'}" in error
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"metrics.jsonl", "step_2"}
    assert "the checksum of the base's weights" in short(fails=True, resume_from_checkpoint="latest", **options).error
    resumed = short(resume_from_checkpoint="latest", **options | {"model_name_or_path": llama})
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_a_weight_too_large_for_fp16_is_saved_in_fp32(short, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    rewrite(base / "model.safetensors", lambda tensors: tensors | {"unused": torch.tensor([1e6])})
    with pytest.warns(match="unused is too large"):
        done = short(model_name_or_path=base, save_dtype="fp16", max_train_steps=1)
    assert {x.dtype for x in done.weights.values()} == {torch.float32} and "model (fp32)" in done.out
