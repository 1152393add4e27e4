"""Accumulation, weights, skips and schedules."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from accel_ext import DivergenceError, WeightedLoss
from accel_ext.causal_lm import causal_lm_loss
from tests.support import (
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    own_loss,
    plain_loop,
    poisoned,
    regression_batches,
    tiny_lm,
    token_batches,
    weights,
)

every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def joined(batches):
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def sgd(model, rate=1.0):
    return torch.optim.SGD(model.parameters(), rate)


def by_hand(model, batch):
    """A user's mean, which is 0 / 0 when every label is masked."""
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    count = (labels != -100).sum()
    return WeightedLoss((losses * (labels != -100)).sum() / count, count)


@every_mode
@pytest.mark.parametrize("loss_fn", [causal_lm_loss, by_hand])
def test_unequal_and_empty_micro_batches_equal_one_big_batch(mode, loss_fn, device):
    batches = token_batches(6, 1, 32, device)
    for batch, kept in zip(batches, [2, 31, 0, 0, 5, 31], strict=True):
        batch["labels"][:, kept + 1 :] = -100
    reference, model = tiny_lm("gpt2").to(device), tiny_lm("gpt2")
    plain_loop(own_loss, reference, sgd(reference, 0.1), [joined(batches[:3]), joined(batches[3:])])
    accelerator = accelerator_on(device, gradient_accumulation_steps=3)
    step = accelerator.make_step(loss_fn, *accelerator.prepare(model, sgd(model, 0.1)), **mode)
    outputs = [step(batch) for batch in batches]
    assert outputs[2].loss == outputs[3].loss == 0 and not outputs[2].skipped
    assert_same(model, reference, 1e-6)


def test_a_light_first_batch_costs_at_most_one_fp16_update():
    accelerator, model = accelerator_on("cpu", "fp16", gradient_accumulation_steps=2), mlp()
    step = accelerator.make_step(
        lambda m, batch: WeightedLoss(mse(m, batch), batch["weight"]), *accelerator.prepare(model, sgd(model, 0.01))
    )
    batches = [{**batch, "weight": torch.tensor(2000 if i else 1)} for i, batch in enumerate(regression_batches(12))]
    assert [bool(out.skipped) for out in map(step, batches) if out.updated][1:] == [False] * 5
    assert accelerator.scaler.get_scale() == 2**16


def test_window_with_no_weight_changes_nothing():
    accelerator, model, batch = accelerator_on("cpu", "fp16"), tiny_lm(), token_batches(1)[0]
    step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, torch.optim.AdamW(model.parameters())))
    assert step({**batch, "labels": torch.full_like(batch["labels"], -100)}).skipped
    assert_same(model, tiny_lm())
    assert accelerator.scaler.get_scale() == 2**16


@every_mode
def test_short_last_window_has_full_weight(mode):
    batches, reference, model = regression_batches(9), mlp(), mlp()
    plain_loop(mse, reference, sgd(reference, 0.1), [joined(batches[i : i + 4]) for i in (0, 4, 8)] * 2)
    accelerator = accelerator_on(gradient_accumulation_steps=4)
    model, optimizer, loader = accelerator.prepare(model, sgd(model, 0.1), DataLoader(batches, batch_size=None))
    step = accelerator.make_step(mse, model, optimizer, **mode)
    seen = [(step(batch), accelerator.sync_gradients) for _ in range(2) for batch in loader]
    assert [i for i, (out, _) in enumerate(seen) if out.updated] == [3, 7, 8, 12, 16, 17]
    assert all(out.updated == syncs == (out.grad_norm is not None) == (out.skipped is not None) for out, syncs in seen)
    assert_same(model, reference, 1e-6)


@every_mode
@pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])
def test_non_finite_gradients_skip_the_update_and_the_schedule(mode, precision, device):
    accelerator, model = accelerator_on(device, precision), mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, schedule = accelerator.prepare(model, optimizer, lr_scheduler.StepLR(optimizer, 1, 0.9))
    step = accelerator.make_step(mse, model, optimizer, schedule, **mode)
    batches = regression_batches(4, device=device)
    assert not any(step(batch).skipped for batch in batches)
    before = copy.deepcopy((weights(model), optimizer.state_dict()["state"], schedule.get_last_lr()))
    assert step(poisoned(batches[0])).skipped and accelerator.optimizer_step_was_skipped
    assert_same((weights(model), optimizer.state_dict()["state"], schedule.get_last_lr()), before)
    assert not step(batches[0]).skipped and schedule.get_last_lr() == pytest.approx([1e-3 * 0.9**5])


@every_mode
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_divergence_names_the_first_module(mode, precision):
    accelerator, model, batch = accelerator_on("cpu", precision), mlp(), regression_batches(1)[0]
    model[4].weight.data *= 1e6 if precision == "fp16" else float("nan")
    before = weights(model[:4])
    step = accelerator.make_step(mse, *accelerator.prepare(model, sgd(model)), **mode)
    with pytest.raises(DivergenceError, match=r"from 4 \(Linear\)") as caught:
        for _ in range(40):
            step(batch)
    assert ("keep_fp32" in str(caught.value) and "bf16" in str(caught.value)) == (precision == "fp16")
    assert_same(model[:4], before)


@every_mode
def test_two_optimizers_in_one_step(mode, device):
    batches, reference, model = regression_batches(6, device=device), mlp().to(device), mlp()
    whole = torch.optim.SGD(
        [{"params": reference[:2].parameters()}, {"params": reference[2:].parameters(), "lr": 0.2}], 0.1
    )
    plain_loop(mse, reference, whole, batches, lr_scheduler.StepLR(whole, 2), "fp16", clip=0.5)
    accelerator = accelerator_on(device, "fp16")
    model, *optimizers = accelerator.prepare(model, sgd(model[:2], 0.1), sgd(model[2:], 0.2))
    schedules = [lr_scheduler.StepLR(optimizer, 2) for optimizer in optimizers]
    step = accelerator.make_step(mse, model, optimizers, schedules, max_grad_norm=0.5, **mode)
    for batch in batches:
        step(batch)
    assert_same(model, reference, 1e-3)
    assert accelerator.scaler.state_dict()["_growth_tracker"] == 6


@every_mode
def test_two_steps_keep_their_own_windows_and_gradients(mode):
    """As in a GAN, where the generator's loss passes through the discriminator."""

    def build():
        torch.manual_seed(0)
        return torch.nn.Linear(8, 8), mlp()

    def losses(first, second):
        return (lambda _, b: mse(second, {**b, "x": first(b["x"])})), (lambda _, b: -mse(second, b))

    batches, plain = regression_batches(8), build()
    sums = [[0 * p.detach() for p in model.parameters()] for model in plain]
    for index, batch in enumerate(batches):
        for model, loss_fn, total in zip(plain, losses(*plain), sums, strict=True):
            for held, gradient in zip(
                total, torch.autograd.grad(loss_fn(model, batch), model.parameters()), strict=True
            ):
                held += gradient / 2
            for parameter, held in zip(model.parameters(), total, strict=True) if index % 2 else ():
                parameter.data -= 0.05 * held
                held.zero_()

    accelerator, models = accelerator_on(gradient_accumulation_steps=2), build()
    optimizers = accelerator.prepare(*models, *(sgd(model, 0.05) for model in models))[2:]
    steps = [accelerator.make_step(*parts, **mode) for parts in zip(losses(*models), models, optimizers, strict=True)]
    for batch in batches:
        for step in steps:
            step(batch)
    for model, reference in zip(models, plain, strict=True):
        assert_same(model, reference, 1e-5)


def test_no_grad_pass_does_not_hide_the_weights_from_autograd():
    """Autocast would cache their casts from the first pass, which have no gradient."""

    def loss_fn(model, batch):
        with torch.no_grad():
            model(batch["x"])
        return mse(model, batch)

    accelerator, model = accelerator_on("cpu", "bf16"), mlp()
    accelerator.make_step(loss_fn, *accelerator.prepare(model, sgd(model)))(regression_batches(1)[0])
    assert (model[0].weight != mlp()[0].weight).any()


def test_bad_arguments_are_named():
    accelerator, model, batch = accelerator_on(), mlp(), regression_batches(1)[0]
    with pytest.raises(ValueError, match="not prepared"):
        accelerator.make_step(mse, model, sgd(model))
    model, optimizer = accelerator.prepare(model, sgd(model))
    with pytest.raises(ValueError, match="ReduceLROnPlateau"):
        accelerator.make_step(mse, model, optimizer, accelerator.prepare(lr_scheduler.ReduceLROnPlateau(optimizer)))
    with pytest.raises(ValueError, match="max_grad_norm"):
        accelerator.make_step(mse, model, optimizer, max_grad_norm=0)
    with pytest.raises(TypeError, match="True, False or None"):
        accelerator.make_step(mse, model, optimizer, compile="off")
    with pytest.raises(ValueError, match="scalar"):
        accelerator.make_step(lambda m, b: m(b["x"]), model, optimizer)(batch)
    with pytest.raises(TypeError, match="WeightedLoss"):
        accelerator.make_step(lambda m, b: (mse(m, b), 3), model, optimizer)(batch)


def test_peeking_at_another_loader_does_not_move_the_windows():
    accelerator, model = accelerator_on(gradient_accumulation_steps=3), mlp()
    loaders = [DataLoader(regression_batches(count), batch_size=None) for count in (8, 1)]
    model, optimizer, loader, held_out = accelerator.prepare(model, sgd(model, 0.1), *loaders)
    step, updated = accelerator.make_step(mse, model, optimizer), []
    for batch in loader:
        updated.append(step(batch).updated)
        next(iter(held_out))
    assert [index for index, closed in enumerate(updated) if closed] == [2, 5, 7]


@every_mode
def test_head_that_feeds_only_a_metric_is_untouched(mode):
    def loss_fn(model, batch):
        return WeightedLoss(mse(model.main, batch), metrics={"probe": model.probe(batch["x"]).mean()})

    accelerator, model = accelerator_on(), torch.nn.ModuleDict({"main": mlp(), "probe": torch.nn.Linear(8, 1)})
    before = weights(model.probe)
    step = accelerator.make_step(loss_fn, *accelerator.prepare(model, torch.optim.AdamW(model.parameters())), **mode)
    for batch in regression_batches(4):
        step(batch)
    assert_same(model.probe, before)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_an_optimizer_left_out_of_the_step_cannot_be_stepped_by_hand(mode):
    accelerator, model = accelerator_on(), mlp()
    optimizers = (torch.optim.SGD(part.parameters(), 0.1) for part in (model[:2], model[2:]))
    model, ours, other = accelerator.prepare(model, *optimizers)
    batch = regression_batches(1)[0]
    accelerator.make_step(mse, model, ours, **mode)(batch)
    with pytest.raises(ValueError, match=r"SGD.step\(\) would change nothing.*in a list"):
        other.step()
    before = model[4].weight.clone()
    accelerator.backward(mse(model, batch))
    other.step()
    assert not torch.equal(model[4].weight, before)
    other.zero_grad()
    with pytest.warns(UserWarning, match="would change nothing"):
        other.step()


def test_a_step_cannot_interrupt_the_window_of_another_optimizer_on_the_same_weights():
    def norm(interrupted):
        accelerator, model = accelerator_on(gradient_accumulation_steps=2), mlp()
        optimizers = torch.optim.SGD(model.parameters(), 0.1), torch.optim.SGD(model[4].parameters(), 0.1)
        model, *optimizers = accelerator.prepare(model, *optimizers)
        first, second = (accelerator.make_step(mse, model, optimizer) for optimizer in optimizers)
        batches = regression_batches(2)
        first(batches[0])
        if interrupted:
            with pytest.raises(RuntimeError, match="window on the same weights"):
                second(batches[0], last=True)
        result = first(batches[1]).grad_norm
        assert second(batches[0], last=True).updated
        return result

    assert norm(interrupted=True) == norm(interrupted=False)
