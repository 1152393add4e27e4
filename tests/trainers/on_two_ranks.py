"""Checks that `tests/distributed/ranks.py` runs in each of two processes."""

import functools
import os
from unittest import mock

import pytest
import transformers

from accel_ext import trainers
from tests.support import assert_same
from tests.trainers import test_fallbacks, test_files, test_same_run, test_trl
from tests.trainers.support import compare, examples, logs, trainer_of, with_and_without_the_mixin

DDP = {"ddp_backend": "gloo", "per_device_train_batch_size": 2}


def trainer_equals_stock(folder, average_tokens):
    args = DDP | {"average_tokens_across_devices": average_tokens}
    ours, _, told = compare(folder, mode="capture", args=args)
    assert ours.accelerator.num_processes == 2 and ours.step.stats.replays and not told


def sft_equals_stock(folder):
    """The last batch has one example, so TRL leaves the second process out of that window's metrics."""
    assert compare(folder, test_trl.SFT, **test_trl.sft(DDP, test_trl.CHATS.select(range(13)))).ours.step is not None


def callbacks_see_reduced_gradients(folder):
    ours, stock, _ = compare(folder, args=DDP, fresh=lambda: {"callbacks": [test_same_run.Meddler()]})
    assert_same(*(trainer.pop_callback(test_same_run.Meddler).seen for trainer in (ours, stock)), 1e-5)


def a_loss_finds_the_ddp_wrapper(folder):
    class Unwraps(test_fallbacks.OwnLoss):
        def compute_loss(self, model, inputs, **kwargs):
            assert model.module is self.accelerator.unwrap_model(model) is self.model
            return super().compute_loss(model, inputs)

    assert compare(folder, with_and_without_the_mixin(Unwraps), args=DDP).ours.step is not None


def trainer_resumes_exactly(folder):
    train = functools.partial(test_files.train, trainers.Trainer, args=DDP, train_dataset=examples(20))
    whole = train(folder / "whole")
    whole.accelerator.wait_for_everyone()
    assert_same(train(folder / "resumed", folder / "whole/checkpoint-2").model, whole.model)


FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}}


def trainer_under_fsdp2_equals_stock_ddp(folder, stock_class, our_class, options):
    stock = trainer_of(stock_class, folder, **options(DDP))
    stock.train()
    with mock.patch.dict(os.environ):
        ours = trainer_of(our_class, folder, **options(DDP | FSDP2))
        ours.train()
    assert "FSDP2" in ours.step.explain()
    assert logs(ours) == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in logs(stock)]
    assert_same({name: x.full_tensor() for name, x in ours.model.state_dict().items()}, stock.model, 1e-5)
    assert ours.step.last_check.status == "passed", ours.step.last_check


def checks(suite, folder):
    if suite == "fsdp2":
        cases = {
            "Trainer": (transformers.Trainer, trainers.Trainer, lambda args: {"args": args}),
            "SFTTrainer": (*reversed(test_trl.SFT), test_trl.sft),
            "DPOTrainer": (
                test_trl.trl.DPOTrainer,
                trainers.DPOTrainer,
                lambda args: test_trl.dpo(args, **test_trl.reference()),
            ),
        }
        return {
            name: functools.partial(trainer_under_fsdp2_equals_stock_ddp, folder / name, *x)
            for name, x in cases.items()
        }
    found = [sft_equals_stock, callbacks_see_reduced_gradients, a_loss_finds_the_ddp_wrapper, trainer_resumes_exactly]
    named = {check.__name__: functools.partial(check, folder / check.__name__) for check in found}
    for flag in (True, False):
        named[f"trainer_equals_stock {flag}"] = functools.partial(trainer_equals_stock, folder / str(flag), flag)
    return named
