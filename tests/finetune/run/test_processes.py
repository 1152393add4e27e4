import itertools
import json
import runpy
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.data.support import CLEAN_TEXT, make_tokenizer, write_jsonl
from tests.distributed.launching import finish, start
from tests.finetune.preferences import pairs
from tests.finetune.support import ROOT, TEXT, Run, assert_same_run, blocks_of, mean_loss, save_model

pytestmark = pytest.mark.processes

# Twelve held-out rows in batches of 2 x 5, and an epoch that ends in a short window with a short batch.
UNEVEN = {
    "validation_file": TEXT,
    "max_eval_samples": 12,
    "per_device_eval_batch_size": 5,
    "per_device_train_batch_size": 5,
    "gradient_accumulation_steps": 2,
    "num_warmup_steps": 2,
    "max_train_steps": 6,
    "sample_tokens": 3,
}
NEW_ROWS = {"lora_rank": 2, "add_tokens": "e t"}


@pytest.fixture
def on_two_ranks(flags, tmp_path):
    def on_two_ranks(*jobs, sharded):
        """Each job is a folder name and options. With the option `signal`, rank 1 alone gets SIGTERM in update 3."""
        jobs, own = [*jobs, *((name, options | {"fsdp": True}) for name, options in sharded)], ("fsdp", "signal")
        listed = [
            {key: key in options for key in own} | {"flags": flags(name, **UNEVEN | options | dict.fromkeys(own))}
            for name, options in jobs
        ]
        (tmp_path / "jobs.json").write_text(json.dumps(listed))
        status, output = finish(start("cpu_2proc", "tests.finetune.worker", tmp_path / "jobs.json"))
        assert status == 0 and "could not be evaluated" not in output, output
        return {name: Run(tmp_path / name) for name, _ in jobs}

    return on_two_ranks


def assert_equals_one_process(runs, recipe, **options):
    one = recipe(f"one {runs[0].folder.name}", **UNEVEN | options | {"per_device_train_batch_size": 10})
    for run in runs:
        assert run.column("learning_rate") == one.column("learning_rate")
        for name in ("loss", "grad_norm", "eval_loss"):
            assert run.column(name) == pytest.approx(one.column(name), rel=1e-5)
        assert run.results["initial_eval_loss"] == pytest.approx(one.results["initial_eval_loss"], rel=1e-6)
        assert run.results["sample_after"] == one.results["sample_after"]


def assert_close_run(found, expected):
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-5)
    assert found.column("loss") == pytest.approx(expected.column("loss"), rel=1e-5)


@pytest.fixture
def preferences(tmp_path):
    """Options that run the DPO recipe. Both files end in a batch of one pair, so the second rank has nothing left."""
    files = {
        "train_file": write_jsonl(tmp_path / "train.jsonl", pairs(31)),
        "validation_file": write_jsonl(tmp_path / "test.jsonl", pairs(11, start=40)),
    }
    return files | {"block_size": 128, "beta": 0.2, "sft_weight": 0.1, "max_train_steps": 3}


def assert_dpo_equals_one_process(runs, dpo, preferences):
    one = dpo("dpo_one", **UNEVEN | preferences | {"per_device_train_batch_size": 20, "gradient_accumulation_steps": 1})
    assert one.column("margin")[-1] > 0.01
    for run in runs:
        for name in ("loss", "grad_norm", "margin", "chosen_reward", "eval_loss", "eval_margin"):
            assert run.column(name) == pytest.approx(one.column(name), rel=1e-5, abs=1e-5), name
        assert run.results["eval_accuracy"] == pytest.approx(one.results["eval_accuracy"])


def test_two_ranks_equal_one_process_and_stop_and_resume_together(
    on_two_ranks, recipe, llama, gpt2, dpo, preferences, grpo, rewarded, flags, tmp_path
):
    """DDP and FSDP2 share one launch, since starting the processes is the slow part."""
    dropout = {"model_name_or_path": gpt2, "capture": "on", "keep_best": True, "resume_from_checkpoint": "latest"}
    qlora = NEW_ROWS | {"load_in_4bit": True, "max_train_steps": 2}
    half = preferences | {"mixed_precision": "bf16", "capture": "on", "checkpointing_steps": 2}
    lora = {"lora_rank": 2, "keep_best": True, "resume_from_checkpoint": "latest"}
    tied = save_model(tmp_path / "tied", tie_word_embeddings=True)
    rows = NEW_ROWS | {"model_name_or_path": tied, "max_train_steps": 2}
    experts = save_model(tmp_path / "moe", "mixtral", num_local_experts=3, intermediate_size=16)
    moe = {"model_name_or_path": experts, "lora_rank": 2, "load_in_4bit": True, "max_train_steps": 2}
    small = {"mixed_precision": "bf16", "master_weights": "compact", "moments": "int8", "checkpointing_steps": 4}
    # Three groups over two processes, so that one group is on both.
    rewarded |= {"per_device_train_batch_size": 3, "validation_file": None, "sample_tokens": 0, "max_train_steps": 3}
    runs = on_two_ranks(
        ("two", {"checkpointing_steps": 4}),
        ("unbroken", dropout),
        ("broken", dropout | {"signal": True}),
        ("broken", dropout),
        ("qlora", qlora),
        ("dpo", preferences),
        ("grpo", rewarded),
        ("dpo_half", half),
        ("dpo_resumed", half | {"resume_from_checkpoint": tmp_path / "dpo_half" / "step_2"}),
        sharded=[
            ("sharded", {"checkpointing_steps": 4}),
            ("resumed", {"resume_from_checkpoint": tmp_path / "sharded" / "step_4"}),
            ("lora", lora | {"signal": True}),
            ("lora", lora),
            ("half", {"lora_rank": 2, "mixed_precision": "bf16"}),
            ("rows", rows),
            ("carried on", {"adapter": tmp_path / "rows", "model_name_or_path": None, "max_train_steps": 1}),
            ("dpo_sharded", preferences),
            ("qlora_sharded", qlora | {"checkpointing_steps": 1}),
            ("moe_sharded", moe),
            ("grpo_sharded", rewarded),
            ("small", small),
            ("small_resumed", small | {"resume_from_checkpoint": tmp_path / "small" / "step_4"}),
        ],
    )
    one = grpo("grpo_one", **UNEVEN | rewarded | {"per_device_train_batch_size": 6})
    for run, name in itertools.product((runs["grpo"], runs["grpo_sharded"]), ("reward", "grad_norm", "eval_reward")):
        assert run.column(name) == pytest.approx(one.column(name), rel=1e-5), name
    assert_dpo_equals_one_process([runs["dpo"], runs["dpo_sharded"]], dpo, preferences)
    assert_equals_one_process([runs["two"], runs["sharded"]], recipe)
    assert_equals_one_process([runs["qlora"], runs["qlora_sharded"]], recipe, **qlora)
    assert_equals_one_process([runs["moe_sharded"]], recipe, **moe)
    assert runs["sharded"].results["check"]["status"] == runs["dpo_sharded"].results["check"]["status"] == "passed"
    assert_equals_one_process([runs["rows"]], recipe, **rows)
    assert runs["dpo_half"].column("chosen_reward")[0] == runs["dpo_half"].column("rejected_reward")[0] == 0
    for one, other in (
        ("dpo_half", "dpo_resumed"),
        ("unbroken", "broken"),
        ("sharded", "resumed"),
        ("small", "small_resumed"),
    ):
        assert_same_run(runs[one], runs[other])
    assert runs["broken"].checkpoints == runs["lora"].checkpoints == ["step_2", "step_6"]
    assert "rows in an update" in recipe("broken", fails=True, **UNEVEN | dropout).error
    for name, options, saved in (("sharded", {}, "step_4"), ("qlora_sharded", qlora, "step_1")):
        alone = {"per_device_train_batch_size": 10, "resume_from_checkpoint": tmp_path / name / saved}
        assert_close_run(recipe(f"{name} on one", **UNEVEN | options | alone), runs[name])
    on_four = {"gradient_accumulation_steps": 1, "resume_from_checkpoint": tmp_path / "sharded" / "step_4"}
    launch = start("cpu_fsdp2", "recipes.clm", *flags("four", **UNEVEN | on_four), flags=["--num_processes", "4"])
    status, output = finish(launch)
    assert status == 0 and "Processes: 4; FSDP2" in output, output
    assert_close_run(Run(tmp_path / "four"), runs["sharded"])

    assert runs["carried on"].results["initial_eval_loss"] == pytest.approx(runs["rows"].results["eval_loss"], rel=1e-6)
    assert not (tmp_path / "sharded" / "step_4" / "model.safetensors").exists(), "it was not sharded"
    (shards,) = torch.load(tmp_path / "lora" / "step_2" / "accel_ext_rank_1.pt")["outline"]["models"]
    assert shards and all("lora_" in name for name in shards)
    held_out = blocks_of(CLEAN_TEXT, make_tokenizer(), 64)[:12]
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), tmp_path / "lora")
    for model, name in ((AutoModelForCausalLM.from_pretrained(tmp_path / "sharded"), "sharded"), (adapted, "lora")):
        expected = pytest.approx(mean_loss(model, held_out).item(), rel=1e-5)
        assert runs[name].results["eval_loss"] == expected == runs[name].results["trained_eval_loss"]
    assert runs["half"].column("loss") == pytest.approx(runs["lora"].column("loss"), rel=2**-8)


def test_the_script_itself_exits_non_zero_with_one_line(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["clm.py", *flags("out", train_file="missing.txt")])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / "recipes" / "clm.py"), run_name="__main__")
    assert (ended.value.code, capsys.readouterr().err) == (
        1,
        "error: missing.txt: no such file or folder; check the path\n",
    )


def test_runs_killed_at_random_end_with_the_unbroken_runs_weights():
    command = [sys.executable, ROOT / "benchmarks" / "kills.py", "--kills", "4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 kills" in done.stdout and "identical" in done.stdout
