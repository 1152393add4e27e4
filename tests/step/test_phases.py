"""A loop can call the step's two phases itself, and a loss that wraps the built-in one is offered the same."""

import pytest
import torch
from transformers.optimization import Adafactor, AdafactorSchedule

from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing
from tests.support import MODES, accelerator_on, assert_same, own_loss, plain_loop, tiny_lm, token_batches


def make_step(loss_fn=causal_lm_loss, mode="eager", accumulation=3, model=None, **options):
    accelerator, model = accelerator_on(gradient_accumulation_steps=accumulation, **options), model or tiny_lm()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    return model, accelerator.make_step(loss_fn, model, optimizer, max_grad_norm=1.0, **MODES[mode])


@pytest.mark.parametrize("mode", ["eager", "capture"])
def test_the_phases_equal_the_call(mode):
    windows = [token_batches(size, seed=size) for size in (3, 1, 2, 3)]
    whole, step = make_step(mode=mode)
    norms = [[step(batch, last=batch is window[-1]) for batch in window][-1].grad_norm for window in windows]
    parts, step = make_step(mode=mode)
    for window, norm in zip(windows, norms, strict=True):
        assert not any([step.accumulate(batch).updated for batch in window])
        assert step.update() == (norm, False)
    assert_same(parts, whole)


def test_an_empty_or_overfull_window_is_refused():
    _, step = make_step(accumulation=1)
    with pytest.raises(RuntimeError, match="must follow accumulate"):
        step.update()
    step.accumulate(token_batches(1)[0])
    with pytest.raises(RuntimeError, match="window is full"):
        step.accumulate(token_batches(1)[0])


def test_a_wrapped_loss_is_compiled_and_truly_replayed():
    calls, batches, reference = [], token_batches(6), tiny_lm()
    model, step = make_step(lambda model, batch: 2 * causal_lm_loss(model, batch).loss, "both", 1, inductor=True)
    model.model.norm.weight.register_hook(lambda gradient: calls.append(None))
    for batch in batches:
        step(batch)
    plain_loop(
        lambda m, b: 2 * own_loss(m, b), reference, torch.optim.SGD(reference.parameters(), 0.1), batches, clip=1
    )
    assert (len(calls), step.stats.replays) == (4, 4)
    assert_same(model, reference, 1e-5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_loss_may_go_on_to_call_the_model_itself(attention):
    def both_ways(model, batch):
        return causal_lm_loss(model, batch).loss + own_loss(model, batch) + causal_lm_loss(model, batch).loss

    batches, reference, model = token_batches(2), tiny_lm(), tiny_lm(attn_implementation=attention)
    enable_activation_checkpointing(model)
    _, step = make_step(both_ways, accumulation=1, model=model)
    for batch in batches:
        step(batch)
    plain_loop(
        lambda m, b: 3 * own_loss(m, b), reference, torch.optim.SGD(reference.parameters(), 0.1), batches, clip=1
    )
    assert_same(model, reference, 1e-5)
    assert model.config._attn_implementation == attention


def test_a_prepared_schedule_advances_with_each_update():
    accelerator, model = accelerator_on(gradient_accumulation_steps=3), tiny_lm()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, optimizer, schedule))
    for batch in token_batches(2):
        step.accumulate(batch)
        step.update()
    assert schedule.get_last_lr() == [0.025]


def test_a_schedule_that_asks_which_weights_have_a_gradient():
    accelerator, model = accelerator_on(), tiny_lm()
    schedule = AdafactorSchedule(optimizer := Adafactor(model.parameters(), lr=None))
    accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, optimizer), schedule)(token_batches(1)[0])
    assert schedule.get_last_lr()[0] > 0 and all(p.grad is None for p in model.parameters())
