"""Mixtures, several held-out files, and the flags that transformers' and TRL's scripts have."""

import json
import math
import shlex

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from accel_ext.finetune import RecipeError, parse_as, parse_options
from accel_ext.finetune.dpo import DPOOptions
from tests.data.support import CLEAN_TEXT, chats, make_tokenizer, write_jsonl
from tests.finetune.preferences import pairs
from tests.finetune.support import TEXT, assert_same_run, blocks_of, mean_loss


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_of_chat_and_text_resumes_exactly(recipe, chat_file, tmp_path, streaming):
    options = {"train_file": [chat_file, TEXT], "train_weights": [2, 0.5], "streaming": streaming, "packing": "on"}
    whole = recipe("whole", **options, checkpointing_steps=2)
    assert_same_run(recipe("resumed", **options, resume_from_checkpoint=tmp_path / "whole" / "step_2"), whole)
    assert "weight 0.5, " in whole.out and {"eval_chat_loss", "eval_clean_loss", "perplexity"} <= whole.results.keys()
    changed = options | {"train_weights": [1, 1], "resume_from_checkpoint": "latest"}
    assert "--train_weights was" in recipe("whole", fails=True, **changed).error


def test_each_held_out_file_has_its_own_loss(recipe, chat_file, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", chats(50)[40:])
    run = recipe(train_file=chat_file, validation_file=[TEXT, other], max_train_steps=1)
    expected = mean_loss(AutoModelForCausalLM.from_pretrained(run.folder), blocks_of(CLEAN_TEXT, make_tokenizer(), 64))
    assert run.results["eval_clean_loss"] == pytest.approx(expected.item(), rel=1e-5)
    low, high = sorted(run.results[f"eval_{name}_loss"] for name in ("clean", "other"))
    assert low < run.results["eval_loss"] < high and "eval_other_loss" in run.metrics[-1]


def test_a_folder_of_many_files_has_one_loss(recipe, chat_file, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for index, chat in enumerate(chats(50)[40:]):
        write_jsonl(folder / f"{index}.jsonl", [chat])
    run = recipe(train_file=chat_file, validation_file=folder, max_train_steps=1)
    assert [name for name in run.results if name.startswith("eval_")] == ["eval_loss"]


def test_dpo_mixes_and_scores_every_pair_that_it_meets(dpo, tmp_path):
    files = [write_jsonl(tmp_path / f"{start}.jsonl", pairs(8, start=start)) for start in (100, 200, 300, 400)]
    run = dpo(
        train_file=files[:2],
        train_weights=[1, 0.25],
        validation_file=files[2:],
        max_train_steps=7,
        neftune_noise_alpha=1,
    )
    assert all(math.isfinite(loss) for loss in run.column("loss")) and not any(run.column("skipped"))
    assert run.results["initial_eval_300_loss"] == pytest.approx(math.log(2))


def test_a_share_of_0_trains_on_everything_and_claims_no_held_out_loss(recipe):
    run = recipe(validation_split_percentage=0, max_train_steps=None, num_train_epochs=0.3)
    assert "28 to train on, 0 held out" in run.out and run.results["steps"] == math.ceil(0.3 * 7)
    assert "train_sample_loss" in run.results and not any("eval" in name for name in run.results)


def test_slices_of_a_data_set(recipe, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_jsonl(folder / "train.jsonl", chats(30))
    options = {"train_file": None, "dataset_name": folder, "packing": "off", "dry_run": True}
    assert (
        "10 to train on, 4 held out"
        in recipe(**options, dataset_train_split="train[:10]", dataset_test_split="train[-4:]").out
    )
    assert "--dataset_test_split dev" in recipe(**options, dataset_test_split="dev", fails=True).error


def test_the_optimizers_flags_give_torchs_update_and_the_schedule_its_shape(short, llama):
    options = {"adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 1e-3, "max_grad_norm": 0, "max_train_steps": 5}
    schedule = {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": '{"num_decay_steps": 2}',
        "warmup_ratio": 0.2,
    }
    run = short(model_name_or_path=llama, attn_implementation="eager", **options, **schedule)
    assert run.column("learning_rate") == pytest.approx([0, 3e-3, 3e-3, 3e-3, 1.5e-3])
    model = AutoModelForCausalLM.from_pretrained(llama)
    optimizer = torch.optim.AdamW(model.parameters(), 1, (0.5, 0.6), 1e-3, weight_decay=0)
    rows = blocks_of((run.folder.parent / "words.txt").read_text(), make_tokenizer(), 128)
    for optimizer.param_groups[0]["lr"] in run.column("learning_rate"):
        mean_loss(model, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=1e-5)


def test_neftune_changes_training_alone_and_the_adapters_flags_reach_peft(recipe):
    options = {"lora_rank": 2, "use_dora": True, "use_rslora": True, "max_train_steps": 1}
    plain, noisy = recipe("plain", **options), recipe("noisy", neftune_noise_alpha=15, **options)
    assert (
        noisy.column("loss") != plain.column("loss")
        and noisy.results["initial_eval_loss"] == plain.results["initial_eval_loss"]
    )
    config = json.loads((noisy.folder / "adapter_config.json").read_text())
    assert config["use_dora"] and config["use_rslora"]


def test_config_overrides_reach_the_export(recipe):
    run = recipe(config_overrides="rms_norm_eps=0.01", max_train_steps=0)
    assert AutoConfig.from_pretrained(run.folder).rms_norm_eps == 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"train_weights": [1, 2]},
        {"config_overrides": "nothing=1"},
        {"attn_implementation": "quick"},
        {"lr_scheduler_kwargs": '{"steps": 1}'},
        {"lr_scheduler_kwargs": "[1]"},
        {"adam_beta2": 1},
        {"use_dora": True},
        {"hub_model_id": "a/b"},
        {"dataset_train_split": "train"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_value_is_named_before_any_weights_load(options, recipe, monkeypatch):
    monkeypatch.setattr("accel_ext.finetune.job.Job.load_model", None)
    assert f"--{next(iter(options))}" in recipe(fails=True, **options).error


USUAL = "--model_name_or_path a/b --dataset_name a/c --learning_rate 2.0e-5 --num_train_epochs 1 --output_dir out"
USUAL += " --per_device_train_batch_size 2 --gradient_accumulation_steps 8 --gradient_checkpointing --eval_steps 100"


def test_trls_command_lines_run_or_are_told_our_names():
    options = parse_options(shlex.split(f"{USUAL} --packing --eos_token '<|im_end|>' --push_to_hub"))
    assert (options.packing, options.push_to_hub, options.gradient_checkpointing) == ("on", True, True)
    theirs = (
        "--eval_strategy steps --use_peft --lora_r 32 --max_steps 1000 --logging_steps 25 --no_remove_unused_columns"
    )
    with pytest.raises(RecipeError) as refused:
        parse_as(DPOOptions, shlex.split(f"{USUAL} {theirs}"))
    assert len(refused.value.found) == 6 and all("is not supported; " in line for line in refused.value.found)
