import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from accel_ext import Step
from accel_ext.finetune.grpo import rollouts
from tests.finetune import rewards


def named(*functions):
    return [f"{rewards.__file__}:{name}" for name in functions]


def completions(run):
    return [json.loads(line) for line in (run.folder / "completions.jsonl").read_text().splitlines()]


@pytest.mark.draws
def test_the_reward_rises_and_the_user_can_see_it(grpo):
    run = grpo(
        reward=named("low_tokens", "seldom"),
        max_train_steps=24,
        per_device_train_batch_size=32,
        learning_rate=1e-2,
        max_eval_samples=3,
        validation_split_percentage=15,
    )
    assert run.results["eval_reward"] > run.results["initial_eval_reward"] + 0.2 and "held-out reward" in run.out
    keys = {
        "reward",
        "rewards/low_tokens/mean",
        "rewards/seldom/mean",
        "completions/mean_length",
        "completions/clipped_ratio",
        "asked",
    }
    assert all(keys <= line.keys() for line in run.metrics) and (run.folder / "loss.png").stat().st_size
    assert {(line["split"], line["step"]) for line in completions(run)} >= {
        ("held-out", 0),
        ("train", 1),
        ("held-out", 24),
    }
    assert run.results["check"]["status"] == "passed" and "eval_loss" not in run.results
    assert "`eval_reward`" in (run.folder / "README.md").read_text()


def test_the_first_gradient_is_the_oracles_and_groups_with_no_advantage_do_not_run(grpo, llama, monkeypatch):
    seen, rows, roll, call = [], [], rollouts.Roller.roll, Step.__call__

    def flattened(*arguments):
        seen.append(found := roll(*arguments))
        found.rewards[:4] = 1.0
        return found

    monkeypatch.setattr(rollouts.Roller, "roll", flattened)
    monkeypatch.setattr(
        Step, "__call__", lambda step, batch, **o: rows.append(len(batch["labels"])) or call(step, batch, **o)
    )
    run = grpo(max_train_steps=1, per_device_train_batch_size=3, gradient_accumulation_steps=4, temperature=0.9)
    model, samples, total = AutoModelForCausalLM.from_pretrained(llama), seen[0], 0
    groups = torch.tensor(samples.rewards).view(3, 4)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    for row, ids, advantage in zip(samples.prompts, samples.completions, advantages, strict=True):
        logits = model(torch.tensor([row.ids + ids[:-1]])).logits[0, len(row.ids) - 1 :] / 0.9
        total -= advantage * logits.log_softmax(dim=1)[range(len(ids)), ids].sum()
    (total / sum(map(len, samples.completions))).backward()
    assert run.column("grad_norm") == [
        pytest.approx(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item(), rel=1e-5)
    ]
    assert sum(rows) == int((advantages != 0).sum()) <= 8


@pytest.mark.parametrize(
    "options",
    [{"beta": 0.5}, {"beta": 0.5, "lora_rank": 2, "load_in_4bit": True, "capture": "on"}],
    ids=["all weights", "QLoRA"],
)
def test_a_resumed_run_has_the_unbroken_runs_samples_and_weights(grpo, tmp_path, options):
    whole = grpo("whole", checkpointing_steps=2, **options)
    weights, samples, losses = whole.weights, completions(whole), whole.column("loss")
    resumed = grpo("whole", resume_from_checkpoint=tmp_path / "whole" / "step_2", **options)
    torch.testing.assert_close(resumed.weights, weights, rtol=0, atol=0)
    assert completions(resumed) == samples and resumed.column("loss") == losses
    # The KL term is 0 at first, and then pulls back.
    free = grpo("free", **options | {"beta": 0, "max_train_steps": 4})
    assert free.column("loss")[0] == pytest.approx(losses[0], abs=1e-6) and losses[1] > free.column("loss")[1] + 1e-6


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("raises", "raised ZeroDivisionError"),
        ("gives_nan", "returned nan"),
        ("gives_text", "returned '1'"),
        ("gives_too_few", "returned 1 rewards"),
    ],
)
def test_a_faulty_reward_is_named_with_its_prompt_and_the_work_is_saved(grpo, name, said):
    run = grpo(reward=named(name), fails=True)
    assert f"function {name} {said}" in run.error and "Say something" in run.error
    assert run.checkpoints == ["step_2"] and "--resume_from_checkpoint" in run.error


def test_a_run_whose_rewards_never_differ_says_so(grpo, tmp_path):
    (lines := tmp_path / "prompts.txt").write_text("".join(f"Line {index}\r\n" for index in range(8)))
    run = grpo(reward=named("constant"), train_file=lines, max_train_steps=2)
    assert "no group's rewards differed" in run.out and run.column("grad_norm") == [0, 0]
    assert all(line["prompt"].startswith("Line") and line["prompt"][-1].isdigit() for line in completions(run))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"reward": None}, "--reward"),
        ({"reward": "missing.py:f"}, "not a Python file"),
        ({"reward": named("nothing")}, "has no function nothing"),
        ({"num_generations": 3}, "--num_generations 3 must divide"),
        ({"max_completion_length": 64}, "--max_completion_length"),
        ({"max_completion_length": 60}, "no room for a whole completion"),
        ({"columns": "prompt="}, "--columns prompt=NAME"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(grpo, options, said, monkeypatch):
    monkeypatch.setattr("accel_ext.finetune.job.Job.load_model", None)
    assert said in grpo(fails=True, **options).error


def test_a_dry_run_shows_a_prompt_and_the_plan(grpo):
    out = grpo(dry_run=True).out
    assert "Say something" in out and "limit" in out and "and fits" in out
