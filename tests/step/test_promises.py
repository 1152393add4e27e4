"""What a loss promises stays with that loss."""

import functools

import pytest
import torch

from accel_ext import Promises, promising
from accel_ext.causal_lm import causal_lm_loss
from tests.support import accelerator_on, mlp, mse, regression_batches

DOUBLING = Promises(prepare_batch=lambda model, batch: {name: 2 * x for name, x in batch.items()})


class Objective:
    @promising(DOUBLING)
    def loss(self, model, batch):
        return mse(model, batch)


def first_loss(loss_fn, batch):
    accelerator, model = accelerator_on(), mlp()
    return accelerator.make_step(loss_fn, *accelerator.prepare(model, torch.optim.SGD(model.parameters())))(batch).loss


def test_a_method_keeps_its_promises_and_a_wrapper_makes_none():
    (batch,), method = regression_batches(1), Objective().loss
    assert first_loss(method, batch) == mse(mlp(), DOUBLING.prepare_batch(None, batch))
    assert first_loss(functools.wraps(method)(lambda *arguments: method(*arguments)), batch) == mse(mlp(), batch)


def test_the_promises_of_another_loss_cannot_be_replaced():
    with pytest.raises(ValueError, match="already"):
        promising(DOUBLING)(causal_lm_loss)
