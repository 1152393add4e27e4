import dataclasses
import functools
import math
import re
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from accel_ext import Step
from accel_ext._private import torch_dynamo
from accel_ext.finetune import Options, parse_as
from accel_ext.finetune.dpo import DPOOptions
from recipes import dpo as script
from tests.data.support import CHATML, make_tokenizer, write_jsonl
from tests.finetune.preferences import HELD_OUT, TRAIN, as_messages, pairs, plain_loss, reply_logprob
from tests.finetune.support import ROOT, TEXT, Run, assert_same_run, save_model
from tests.support import reset_accelerate

LN2 = pytest.approx(math.log(2), abs=1e-6)
TRLS_NAMES = {
    "loss": "loss",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
}


def reference_lines(run):
    return re.search(r"reference +(.*)\n +(.*)", run.out).groups()


def train_with_trl(folder, tokenizer, train, held_out, output, **settings):
    import datasets
    import trl

    reset_accelerate()
    usual = {"learning_rate": 3e-3, "max_steps": 3, "per_device_train_batch_size": len(train), "logging_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
    trainer = trl.DPOTrainer(
        AutoModelForCausalLM.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder),
        args=trl.DPOConfig(str(output), **usual | plain | settings),
        train_dataset=datasets.Dataset.from_list(train),
        eval_dataset=datasets.Dataset.from_list(held_out),
        processing_class=tokenizer,
    )
    trainer.train()
    return trainer.state.log_history[:3], trainer.evaluate()


@pytest.mark.parametrize(
    ("chat", "ours", "theirs"),
    [
        (
            True,
            {"beta": 0.3, "label_smoothing": 0.1, "loss_type": "robust", "sft_weight": 0.2, "capture": "on"},
            {"beta": 0.3, "label_smoothing": 0.1, "loss_type": ["robust", "sft"], "loss_weights": [1.0, 0.2]},
        ),
        (False, {}, {}),
        # TRL's sigmoid loss ignores label_smoothing. On batches of one pair, its aot loss is the smoothed one.
        (
            False,
            {"label_smoothing": 0.2},
            {"label_smoothing": 0.2, "loss_type": ["aot"], "gradient_accumulation_steps": 11}
            | {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1},
        ),
    ],
    ids=["messages, robust, supervised", "strings", "smoothed"],
)
def test_training_matches_trl(dpo, gpt2, llama, tmp_path, monkeypatch, chat, ours, theirs):
    """Each update holds every pair, so their order does not matter. We deal them out as 4 + 4 + 3."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    pytest.importorskip("trl")
    # TRL also trains on what a template writes after the end of a turn, so this one writes nothing there.
    tokenizer = make_tokenizer(CHATML.replace("<|end|>\n", "<|end|>") if chat else None)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    train, held_out = ([as_messages(row) if chat else row for row in rows] for rows in (TRAIN, HELD_OUT))
    model = llama if ours else gpt2  # GPT-2 has dropout, which both must turn off
    run = dpo(
        model_name_or_path=model,
        tokenizer_name=tmp_path / "tokenizer",
        train_file=write_jsonl(tmp_path / "train.jsonl", train),
        validation_file=write_jsonl(tmp_path / "test.jsonl", held_out),
        gradient_accumulation_steps=3,
        max_train_steps=3,
        **ours,
    )
    history, final = train_with_trl(model, tokenizer, train, held_out, tmp_path / "trl", **theirs)
    assert run.column("margin")[-1] > 0.1
    assert run.column("grad_norm") == pytest.approx([line["grad_norm"] for line in history], rel=1e-3)
    for name, its in TRLS_NAMES.items():
        first = name == "accuracy"  # at a margin of zero, TRL's rounding decides it
        assert run.column(name)[first:] == pytest.approx([line[its] for line in history[first:]], abs=1e-4), name
        assert run.results[f"eval_{name}"] == pytest.approx(final[f"eval_{its}"], abs=1e-4), name


@pytest.mark.parametrize(
    "options",
    [
        {"mixed_precision": "bf16", "master_weights": "compact", "eval_precision": "fp32", "moments": "int8"},
        {"mixed_precision": "fp16", "lora_rank": 2, "gradient_accumulation_steps": 2, "capture": "on"},
    ],
    ids=["compact", "fp16 lora"],
)
def test_an_unchanged_model_has_no_reward_in_half_precision(dpo, options, monkeypatch):
    """With no learning, every update of the first epoch is like the first."""
    seen = {"evaluate": [], "__call__": []}

    def noting(name, method):
        return lambda step, batch, *a, **k: (
            seen[name].append(batch["input_ids"].tolist()) or method(step, batch, *a, **k)
        )

    for name in seen:
        monkeypatch.setattr(Step, name, noting(name, getattr(Step, name)))
    run = dpo(learning_rate=0, max_train_steps=None, num_train_epochs=1, **options)
    # Products this small round alike in any batch, which larger ones do not.
    assert len(seen["__call__"]) == 3 and seen["evaluate"][:3] == seen["__call__"]
    assert set(run.column("chosen_reward") + run.column("rejected_reward")) == {0}
    assert [*run.column("loss"), run.results["initial_eval_loss"]] == [LN2] * (len(run.metrics) + 1)
    assert run.results["initial_eval_chosen_reward"] == 0


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_default_step_is_captured_and_starts_with_no_reward(flags, tmp_path):
    file = write_jsonl(tmp_path / "pairs.jsonl", pairs(80))
    assert script.main(flags("out", train_file=file, block_size=128, learning_rate=0, max_train_steps=19)) == 0
    run = Run(tmp_path / "out")
    assert set(run.column("chosen_reward") + run.column("rejected_reward")) == {0}
    assert run.results["initial_eval_loss"] == LN2
    assert run.results["step_stats"]["compiles"] > 0 and run.results["step_stats"]["replays"] > 0


def test_the_reference_runs_the_compiled_steps_own_graphs(dpo, monkeypatch):
    """Inductor may round two graphs of one block differently, and so there must be only one."""
    graphs, compile_graph = [], torch_dynamo.compile_graph

    def noting(graph, *args):
        graphs.append((torch.is_grad_enabled(), "self_attn" in graph.code))
        return compile_graph(graph, *args)

    monkeypatch.setattr(torch_dynamo, "compile_graph", noting)
    half = {"mixed_precision": "bf16", "gradient_checkpointing": True, "max_train_steps": 6, "lora_rank": 2}
    half |= {"lora_target_modules": "v_proj"}
    eager, fast = dpo("eager", **half), dpo("fast", compile="on", capture="on", **half)
    assert graphs.count((True, True)) == 1 and fast.results["step_stats"]["replays"] > 0
    assert fast.column("chosen_reward")[0] == fast.column("rejected_reward")[0] == 0
    assert fast.column("loss") == pytest.approx(eager.column("loss"), abs=2e-3)


@pytest.mark.draws
def test_the_export_is_the_model_that_was_evaluated(dpo, llama):
    run = dpo(max_train_steps=9, lora_rank=2, sample_tokens=2, keep_best=True)
    assert run.column("accuracy")[-1] == 1 and (run.folder / "loss.png").exists()
    assert "perplexity" not in run.out + str(run.results) and "held-out loss 0.6931, accuracy" in run.out
    assert run.metrics[run.results["exported_step"] - 1]["eval_accuracy"] == run.results["eval_accuracy"]
    base = functools.partial(AutoModelForCausalLM.from_pretrained, llama)
    expected = plain_loss(PeftModel.from_pretrained(base(), run.folder), base(), make_tokenizer(), HELD_OUT)
    assert run.results["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_with_an_adapter_the_reference_is_that_adapter_as_loaded(dpo, llama, tmp_path):
    base = functools.partial(AutoModelForCausalLM.from_pretrained, llama)
    config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.5, init_lora_weights=False)
    (start := get_peft_model(base(), config)).save_pretrained(tmp_path / "adapter")
    dpo("without", lora_rank=2, max_train_steps=3)  # its cached values must not be taken
    run = dpo(adapter=tmp_path / "adapter", max_train_steps=3)
    assert [run.column("loss")[0], run.results["initial_eval_loss"]] == [LN2] * 2
    trained = PeftModel.from_pretrained(base(), run.folder)
    expected, from_base = (plain_loss(trained, model, make_tokenizer(), HELD_OUT) for model in (start, base()))
    assert run.results["eval_loss"] == pytest.approx(expected, abs=1e-5) != from_base
    assert trained.peft_config["default"].lora_dropout == 0.5


def test_qlora_with_new_tokens_has_its_own_reference_and_resumes(dpo, tmp_path):
    pytest.importorskip("bitsandbytes")
    file = write_jsonl(tmp_path / "new.jsonl", [row | {"chosen": "<yes>" + row["chosen"]} for row in TRAIN])
    model = save_model(tmp_path / "model", hidden_size=64)
    run = functools.partial(dpo, model_name_or_path=model, train_file=file, lora_rank=2, add_tokens="<yes>")
    run("plain", max_train_steps=1)
    unbroken = run("unbroken", load_in_4bit=True, checkpointing_steps=2)
    assert reference_lines(unbroken) == ("11 training pairs scored", "5 held-out pairs scored")
    assert [unbroken.column("loss")[0], unbroken.results["initial_eval_loss"]] == [LN2] * 2
    assert unbroken.column("margin")[-1] > 0.01
    resumed = run("resumed", load_in_4bit=True, resume_from_checkpoint=unbroken.folder / "step_2")
    assert reference_lines(resumed)[0] == "11 training pairs (cached)"
    assert_same_run(unbroken, resumed)


@pytest.mark.parametrize("family", ["llama", "opt", "mamba"])
def test_dropout_is_off_in_training_and_kept_in_the_export(dpo, tmp_path, family):
    """Llama and OPT keep their rates as plain numbers. Mamba's examples cannot be joined."""
    rates = {
        "llama": {"attention_dropout": 0.5},
        "opt": {"dropout": 0.5, "layerdrop": 0.5, "ffn_dim": 64, "word_embed_proj_dim": 32},
        "mamba": {"state_size": 4},
    }[family]
    run = dpo(model_name_or_path=save_model(tmp_path / "model", family, **rates), max_train_steps=1)
    assert run.column("loss") == [LN2] and run.column("chosen_reward") == [0]
    assert rates.items() <= AutoModelForCausalLM.from_pretrained(run.folder).config.to_dict().items()


def test_the_cache_is_reused_extended_and_tied_to_what_it_depends_on(dpo, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    run = functools.partial(dpo, model_name_or_path=model, overwrite_output_dir=True, max_train_steps=3)
    scored = ("11 training pairs scored", "5 held-out pairs scored")
    assert reference_lines(run(max_train_steps=2)) == ("8 training pairs scored", scored[1])
    extended = run("extended")
    assert reference_lines(extended) == ("11 training pairs scored (8 of them cached)", "5 held-out pairs (cached)")
    assert reference_lines(run(beta=0.5, learning_rate=1e-5))[0] == "11 training pairs (cached)"

    train, held_out = sorted((tmp_path / "cache").glob("reference-*"), key=lambda path: -path.stat().st_size)
    train.write_bytes(train.read_bytes()[:-4] + bytes(4))  # its first batch is still right
    held_out.write_bytes(b"")
    mended = run("mended")
    assert reference_lines(mended) == scored
    assert_same_run(extended, mended)

    assert reference_lines(run(overwrite_cache=True)) == scored
    assert reference_lines(run(mixed_precision="bf16")) == scored
    other_end = write_jsonl(tmp_path / "other.jsonl", [TRAIN[0] | {"chosen": " yes"}, *TRAIN[1:]])
    assert reference_lines(run(train_file=other_end)) == scored
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][0] += 1  # no pair has this token, so no trial batch could tell
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert reference_lines(run()) == scored


def test_cached_values_that_this_machine_does_not_reproduce_are_replaced(dpo, monkeypatch):
    dpo("first", max_train_steps=2)
    monkeypatch.setattr(torch.nn.functional, "silu", torch.nn.functional.gelu)
    run = dpo("second", max_train_steps=2, learning_rate=0)
    assert reference_lines(run)[0] == "8 training pairs scored" and run.column("loss") == [LN2] * 2


def test_a_resumed_run_uses_the_starting_models_values_even_without_the_cache(dpo, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    run = functools.partial(dpo, model_name_or_path=model, mixed_precision="bf16", max_train_steps=5, sft_weight=0.1)
    unbroken = run("unbroken", checkpointing_steps=2)
    shutil.rmtree(tmp_path / "cache")
    resume = functools.partial(run, resume_from_checkpoint=unbroken.folder / "step_2")
    resumed = resume("resumed")
    assert reference_lines(resumed)[0] == "11 training pairs scored"
    assert_same_run(unbroken, resumed)
    own = {"step_stats": None, "check": None}
    assert resumed.results | own == unbroken.results | own

    refused = resume("other", fails=True, beta=0.2)
    assert "--beta was 0.1, is 0.2" in refused.error and "reference" not in refused.out
    shutil.copy(unbroken.folder / "model.safetensors", model)
    assert "the starting weights" in resume("other", fails=True).error


def test_a_side_of_several_examples_is_scored_as_their_sum(dpo, llama, tmp_path):
    """This template hides earlier replies, so each reply of a side needs an example of its own."""
    hides = "{{ '-' if m.role == 'assistant' and not loop.last else m.content }}"
    (tmp_path / "template.jinja").write_text(CHATML.replace("{{ m.content }}", hides))
    turns = [{"role": role, "content": text} for role, text in [("assistant", "a"), ("user", "b"), ("assistant", "c")]]
    file = write_jsonl(tmp_path / "long.jsonl", [{"prompt": "q", "chosen": turns, "rejected": "d"}])
    run = dpo(train_file=file, validation_file=file, chat_template=tmp_path / "template.jinja", max_train_steps=1)
    asked = [("q", "a"), ("q<|end|>\n<|start|>assistant\n-<|end|>\n<|start|>user\nb", "c")]
    now, before = (
        sum(reply_logprob(AutoModelForCausalLM.from_pretrained(folder), make_tokenizer(), *turn) for turn in asked)
        for folder in (run.folder, llama)
    )
    assert run.results["eval_chosen_reward"] == pytest.approx(0.1 * (now - before), abs=1e-5)


def test_a_dry_run_shows_both_sides_and_plans_for_both(dpo, recipe, tmp_path):
    rows = [{"prompt": "Why?", "chosen": "So.", "rejected": "No."}, {"prompt": "Why?", "chosen": "A", "rejected": "A"}]
    file = write_jsonl(tmp_path / "two.jsonl", rows)
    run = dpo(train_file=file, dry_run=True, gpu_memory="24GiB", per_device_train_batch_size=4096)
    assert re.search(
        r"chosen .*Why\?.*\[\[So\.<\|end\|>\]\].*rejected .*Why\?.*\[\[No\.<\|end\|>\]\]", run.out, re.DOTALL
    )
    assert "left out 1 pair whose two sides are equal" in run.out and "4096 x 256 tokens" in run.out
    assert not run.folder.exists() and not list((tmp_path / "cache").glob("reference-*"))
    twice = recipe(train_file=file, dry_run=True, gpu_memory="24GiB", per_device_train_batch_size=8192, block_size=128)
    assert (
        run.out.partition("Memory plan")[2].splitlines()[1:] == twice.out.partition("Memory plan")[2].splitlines()[1:]
    )
    assert "use recipes/dpo.py" in twice.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"streaming": True}, "--streaming does not apply"),
        ({"packing": "on"}, "--packing on does not apply"),
        ({"lora_rank": 2, "lora_dropout": 0.1}, "dropout off"),
        ({"text_column": "chosen"}, "--columns chosen=NAME"),
        ({"train_file": None, "validation_file": None}, "pass preference pairs"),
        ({"train_file": TEXT}, "is plain text"),
        ({"beta": 0}, "above 0"),
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"max_length": 64}, "pass --block_size"),
        ({"betta": 1}, "did you mean --beta"),
    ],
)
def test_what_cannot_apply_is_refused(dpo, options, message):
    assert message in dpo(fails=True, **options).error


def test_its_own_flags_are_read_from_a_config_and_documented(tmp_path):
    (tmp_path / "dpo.yaml").write_text("beta: 0.5\ntrain_file: pairs.jsonl\n")
    options = parse_as(DPOOptions, ["--config", str(tmp_path / "dpo.yaml")])
    assert (options.beta, options.learning_rate) == (0.5, 1e-6)
    own = {item.name for item in dataclasses.fields(DPOOptions)} - {item.name for item in dataclasses.fields(Options)}
    assert own and all(f"`--{name}`" in (ROOT / "docs" / "dpo.md").read_text() for name in own)
