"""A run chooses what costs only time, and `--dry_run` names the cheapest of the other flags that fit."""

import re

import pytest
from transformers import AutoConfig

from tests.data.support import make_tokenizer
from tests.finetune.support import save_model


@pytest.fixture(autouse=True)
def same_allocator(monkeypatch):
    monkeypatch.setattr("accel_ext.finetune.run.budget.hold_to", lambda budget, device: None)


@pytest.fixture
def dry_run(recipe, tmp_path):
    """Of a model with 100 million weights, of which there are no files."""
    shape = {"hidden_size": 2048, "intermediate_size": 13312, "num_hidden_layers": 1, "num_attention_heads": 16}
    AutoConfig.for_model("llama", vocab_size=384, **shape).save_pretrained(tmp_path / "large")
    make_tokenizer().save_pretrained(tmp_path / "large")
    usual = {"model_name_or_path": tmp_path / "large", "dry_run": "true", "mixed_precision": "bf16", "block_size": 128}
    return lambda **options: recipe(**usual | options).out.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpu_memory": "1000MiB", "per_device_train_batch_size": 1}, "--moments int8"),
        ({"gpu_memory": "200MiB", "per_device_train_batch_size": 1}, "--lora_rank 16 --load_in_4bit"),
    ],
)
def test_the_flags_that_are_named_fit(options, expected, dry_run):
    size, named = re.fullmatch(
        r".*will not fit in .*. It would fit in (.*) GiB with: (.*)", dry_run(**options)
    ).groups()
    assert re.fullmatch(expected, named)
    advised = {name: value or "true" for name, value in re.findall(r"--(\w+) ?(\w*)", named)}
    assert re.fullmatch(f"This run needs {size} GiB, with .* masters.*, and fits.", dry_run(**options | advised))


def test_a_run_that_nothing_would_fit_is_told_so(dry_run):
    assert "even with every flag" in dry_run(gpu_memory="20MiB", per_device_train_batch_size=1, lora_rank=2)


def test_the_plan_is_for_each_of_the_cards_that_are_named(dry_run):
    options = {"gpu_memory": "1500MiB", "per_device_train_batch_size": 1, "master_weights": "fp32", "block_size": 16}
    assert "will not fit" in dry_run(**options)
    assert "on each of 8 cards" in dry_run(**options, num_gpus=8)


@pytest.fixture
def deep(tmp_path):
    return save_model(tmp_path / "deep", num_hidden_layers=6, intermediate_size=512)


@pytest.mark.parametrize(
    ("budget", "chosen"),
    [("28MiB", r"at most 256 tokens\."), ("11MiB", r"at most 128 tokens, [1-5] of 6 blocks checkpointed\.")],
)
def test_a_run_chooses_what_fits_its_budget_and_makes_the_same_updates(budget, chosen, recipe, deep):
    options = {"model_name_or_path": deep, "block_size": 128, "max_train_steps": 2}
    free, held = recipe("free", **options), recipe("held", gpu_memory=budget, **options)
    assert re.search(f"^budget .*{chosen}$", held.out, re.MULTILINE), held.out
    for name in ("loss", "grad_norm", "eval_loss"):
        assert held.column(name) == pytest.approx(free.column(name), rel=1e-5)


def test_pairs_are_cut_by_their_tokens_and_make_the_same_updates(dpo, deep):
    options = {"model_name_or_path": deep, "per_device_train_batch_size": 8, "max_train_steps": 2}
    free, held = dpo("free", **options), dpo("held", gpu_memory="16MiB", **options)
    assert "at most 256 tokens" in held.out and held.results["step_stats"]["uncaptured"] > 2
    for name in ("loss", "grad_norm", "margin", "eval_loss"):
        assert held.column(name) == pytest.approx(free.column(name), rel=1e-4, abs=1e-5)


def test_what_cannot_fit_is_refused_before_the_weights_load_and_the_users_flag_wins(recipe, deep, monkeypatch):
    monkeypatch.setattr("accel_ext.finetune.job.Job.load_model", None)
    options = {"model_name_or_path": deep, "block_size": 128, "gpu_memory": "11MiB", "gradient_checkpointing": "false"}
    assert re.search("needs .* will not fit .* with: --gradient_checkpointing$", recipe(fails=True, **options).error)
