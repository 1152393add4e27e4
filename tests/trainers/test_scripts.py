"""Things that scripts do around and during `train()`."""

import pickle
import types

import accelerate
import pytest
import torch
import transformers

from accel_ext import CaptureError, trainers
from tests.support import VOCABULARY, assert_same
from tests.trainers.support import assert_same_run, compare, examples, llama, logs, lora, padded, trainer_of
from tests.trainers.support import with_and_without_the_mixin as both_kinds
from tests.trainers.test_fallbacks import OwnLoss, summed_loss

KINDS = trainers.Trainer, transformers.Trainer
SHORT = {"max_steps": 3, "per_device_train_batch_size": 2}


class After(transformers.TrainerCallback):
    def __init__(self, trainer, actions):
        self.trainer, self.actions = trainer, actions

    def on_step_end(self, args, state, control, **_):
        self.actions.get(state.global_step, bool)(self.trainer)


def train(kind, folder, after=(), args=(), **keywords):
    """`after` maps an update's number to a function of the trainer."""
    trainer = trainer_of(kind, folder, args=SHORT | dict(args), **keywords)
    trainer.add_callback(After(trainer, dict(after)))
    trainer.train()
    return trainer


def test_a_loss_that_is_replaced_during_the_run(tmp_path):
    after = {
        1: lambda trainer: setattr(trainer, "compute_loss_func", summed_loss),
        2: lambda trainer: setattr(trainer, "compute_loss", types.MethodType(OwnLoss.compute_loss, trainer)),
    }
    with pytest.warns(UserWarning, match="compute_loss_func"):
        assert_same_run(*(train(kind, tmp_path, after) for kind in KINDS))


def test_an_optimizer_that_the_trainer_did_not_prepare(tmp_path):
    def replace(trainer):
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.05)

    def prepared(kind):
        model = llama()
        optimizer = accelerate.Accelerator(cpu=True).prepare(torch.optim.SGD(model.parameters(), 0.1))
        return train(kind, tmp_path, model=lambda: model, optimizers=(optimizer, None))

    with pytest.warns(UserWarning, match="replaced during the run"):
        assert_same_run(*(train(kind, tmp_path, {1: replace}) for kind in KINDS))
    with pytest.warns(UserWarning, match="not prepared by the trainer's own"):
        assert_same_run(*map(prepared, KINDS))


class WithACritic:
    """The critic has an optimizer of its own."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.critic = torch.nn.Linear(VOCABULARY, 1)
        self.critics_optimizer = torch.optim.SGD(self.critic.parameters(), 0.01)

    def compute_loss(self, model, inputs, **kwargs):
        output = model(**inputs, use_cache=False)
        return output.loss + self.critic(output.logits).square().mean()

    def log(self, *args, **kwargs):
        self.critics_optimizer.step()
        self.critic.zero_grad()
        super().log(*args, **kwargs)


def test_a_module_outside_the_model_still_learns(tmp_path):
    ours, stock, _ = compare(tmp_path, both_kinds(WithACritic), args=SHORT)
    assert_same(ours.critic, stock.critic, 1e-5)
    with pytest.raises(CaptureError, match="does not hold"), pytest.warns(UserWarning):
        train(both_kinds(WithACritic)[0], tmp_path, capture=True)


def test_a_training_step_may_pass_over_a_whole_window(tmp_path):
    class Choosy:
        def training_step(self, *args):
            return torch.tensor(0.0) if self.state.global_step == 1 else super().training_step(*args)

    ours, _, told = compare(tmp_path, both_kinds(Choosy), args=SHORT)
    assert ours.step is not None and not told


def test_a_smaller_batch_is_tried_after_memory_ran_out_in_mid_window(tmp_path):
    class RunsOut(transformers.TrainerCallback):
        has_run_out = False

        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 1 and not self.has_run_out:
                self.has_run_out = True
                raise RuntimeError("CUDA out of memory.")

    args = {"auto_find_batch_size": True, "max_steps": 2}
    ours, _, told = compare(tmp_path, args=args, fresh=lambda: {"callbacks": [RunsOut()]})
    assert ours.state.train_batch_size == 3 and ours.step is not None and not told


def test_a_weight_that_is_unfrozen_under_mixed_precision_gets_a_master(tmp_path):
    def frozen_head():
        model = llama()
        model.lm_head.requires_grad_(False)
        return model

    def thaw(trainer):
        trainer.optimizer.param_groups[0]["params"].append(trainer.model.lm_head.weight.requires_grad_())

    ours, stock = (train(kind, tmp_path, {1: thaw}, {"bf16": True}, model=frozen_head) for kind in KINDS)
    assert ours.step is not None and logs(ours) == [pytest.approx(line, rel=1e-2) for line in logs(stock)]
    found, expected = (run.model.lm_head.weight - llama().lm_head.weight for run in (ours, stock))
    assert found.dtype == torch.float32 and found.norm().item() == pytest.approx(expected.norm().item(), rel=0.1)


def test_an_adapter_is_merged_in_the_dtype_that_the_base_was_loaded_in(tmp_path):
    during = []
    trainer = train(trainers.Trainer, tmp_path, {1: lambda t: during.append(t.model.dtype)}, {"bf16": True}, model=lora)
    model, batch = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False), padded(examples(2))
    expected = pickle.loads(pickle.dumps(model))(**batch).logits
    assert during == [torch.bfloat16] and "Update: SGD" in trainer.step.explain()
    torch.testing.assert_close(model.merge_and_unload()(**batch).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_half_model_is_evaluated_as_it_was_loaded(tmp_path):
    ours, stock = (trainer_of(kind, tmp_path, lambda: llama().bfloat16(), {"max_steps": 1}) for kind in KINDS)
    assert ours.evaluate(examples(2))["eval_loss"] == stock.evaluate(examples(2))["eval_loss"]
    assert ours.model.dtype == torch.bfloat16
    with pytest.warns(UserWarning, match="unless you pass bf16=True"):
        ours.train()
    assert ours.model.dtype == torch.bfloat16
