import pytest
import torch

from accel_ext import trainers
from tests.data.support import make_tokenizer
from tests.trainers.support import assert_same_run, logs, trainer_of
from tests.trainers.test_trl import adapter, datasets, model, trl

PROMPTS = datasets.Dataset.from_dict({"prompt": [f"Here is a prompt that a group shares{'!' * n}" for n in range(6)]})


def parity(completion_ids, prompts, **_):
    """The group of one prompt has no advantage."""
    return [
        0.0 if prompt.endswith("s!") else float(sum(ids) % 3)
        for ids, prompt in zip(completion_ids, prompts, strict=True)
    ]


def grpo(args=(), **keywords):
    usual = {
        "bf16": False,
        "num_generations": 4,
        "max_completion_length": 8,
        "num_train_epochs": 1,
        "learning_rate": 0.05,
    }
    keywords = {
        "model": model,
        "processing_class": make_tokenizer(),
        "train_dataset": PROMPTS,
        "reward_funcs": parity,
    } | keywords
    return {"config": trl.GRPOConfig, "args": usual | dict(args), **keywords}


def on_fixed_samples(kind):
    class Fixed(kind):
        def _generate_single_turn(self, prompt_ids, *_):
            random = torch.Generator().manual_seed(self.state.global_step + 100 * self.accelerator.process_index)
            lengths = torch.randint(1, 9, (len(prompt_ids),), generator=random)
            return [torch.randint(3, 300, (n,), generator=random).tolist() for n in lengths], None, None

    return Fixed


def without(trainer, *keys):
    trainer.state.log_history = [{k: v for k, v in line.items() if k not in keys} for line in trainer.state.log_history]
    return trainer


@pytest.mark.parametrize(
    ("args", "fresh", "capture"),
    [
        ({}, dict, True),
        ({"loss_type": "grpo", "beta": 0.1, "temperature": 0.8, "num_iterations": 2, "epsilon": 0.01}, adapter, None),
        ({"loss_type": "dr_grpo", "steps_per_generation": 4, "mask_truncated_completions": False}, dict, None),
    ],
    ids=["dapo", "grpo", "dr_grpo"],
)
def test_on_the_same_samples_it_is_trls_run_with_trls_logs(tmp_path, args, fresh, capture):
    stock = trainer_of(on_fixed_samples(trl.GRPOTrainer), tmp_path, **grpo(args, **fresh()))
    stock.train()
    ours = trainer_of(on_fixed_samples(trainers.GRPOTrainer), tmp_path, capture=capture, **grpo(args, **fresh()))
    ours.train()
    assert ours.step.last_check.status == "passed" and list(map(set, logs(ours))) == list(map(set, logs(stock)))
    differing = ("step_time",) if args.get("beta") else ("step_time", "entropy")  # It is that of the rows that ran.
    assert_same_run(without(ours, *differing), without(stock, *differing))


@pytest.mark.filterwarnings("error:accel_ext")
def test_it_samples_with_our_sampler(tmp_path, monkeypatch):
    trainer = trainer_of(
        trainers.GRPOTrainer, tmp_path, **grpo({"max_steps": 2, "eval_strategy": "epoch"}, eval_dataset=PROMPTS)
    )
    monkeypatch.setattr(type(trainer.model), "generate", None)
    trainer.train()
    assert logs(trainer)[0]["grad_norm"] > 0 and any("eval_reward" in line for line in logs(trainer))


def test_what_it_lacks_is_trls_own_run_and_is_said_once(tmp_path):
    options = grpo({"loss_type": "cispo", "top_k": 5, "max_steps": 2})
    (stock := trainer_of(trl.GRPOTrainer, tmp_path, **options)).train()
    with pytest.warns(UserWarning, match="accel_ext") as told:
        (ours := trainer_of(trainers.GRPOTrainer, tmp_path, **options)).train()
    assert [("cispo" in str(w.message), "top_k" in str(w.message)) for w in told if "accel_ext" in str(w.message)] == [
        (True, False),
        (False, True),
    ]
    assert_same_run(without(ours, "step_time"), without(stock, "step_time"))
