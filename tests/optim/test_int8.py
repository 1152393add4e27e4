"""8-bit moments, against torch's own AdamW."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn, optim

from accel_ext import Accelerator, PrecisionError, PrecisionPolicy
from accel_ext.causal_lm.plan.memory import LiveBytes
from accel_ext.optim.buffers.moments import moments_for
from accel_ext.optim.rules.adam import Adam
from accel_ext.precision.layout import state_bytes
from tests.precision.test_compact import run, tensor_bytes
from tests.support import (
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    plain_loop,
    poisoned,
    regression_batches,
    reset_accelerate,
    stock_loop,
    tiny_lm,
    token_batches,
)

INT8 = PrecisionPolicy(moments="int8")
MOMENTS = ("exp_avg", "exp_avg_sq")
both_layouts = pytest.mark.parametrize("layout", ["fp32", "compact"])


def prepared(model, precision="no", layout="fp32", moments="int8", device="cpu", inductor=False, **options):
    policy = PrecisionPolicy(master_weights=layout, moments=moments)
    accelerator = accelerator_on(device, precision, inductor, precision_policy=policy)
    return accelerator, *accelerator.prepare(model, optim.AdamW(model.parameters(), **options))


def held(optimizer):
    """A copy of the state as it is stored, codes and scales."""
    return [{key: value.clone() for key, value in state.items()} for state in optimizer.state.values()]


def given_gradients(model, gradients):
    return sum((p * g).sum() for p, g in zip(model, gradients, strict=True))


def driven(*sizes, **options):
    """Parameters, their optimizer, and a step whose batch is their gradients."""
    accelerator, model, optimizer = prepared(nn.ParameterList(map(torch.zeros, sizes)), weight_decay=0, **options)
    return model, optimizer, accelerator.make_step(given_gradients, model, optimizer)


@pytest.mark.traces_updates
@pytest.mark.parametrize(("precision", "layout"), [("fp16", "fp32"), ("bf16", "compact")])
def test_every_way_trains_like_adamw_and_a_skip_changes_nothing(precision, layout, device):
    batches, reference = regression_batches(4, device=device) * 6, mlp().to(device)
    expected, _ = plain_loop(mse, reference, optim.AdamW(reference.parameters(), 1e-2), batches, clip=0.5)
    finals = {}
    for way in ("stock loop", *MODES):
        accelerator, model, optimizer = prepared(mlp(), precision, layout, device=device, lr=1e-2)
        if way == "stock loop":
            train = functools.partial(stock_loop, accelerator, mse, model, optimizer, clip=0.5)
        else:
            step = accelerator.make_step(mse, model, optimizer, max_grad_norm=0.5, **MODES[way])
            train = lambda batches, step=step: [step(batch).loss.item() for batch in batches]  # noqa: E731
        losses = train(batches[:10])
        before = held(optimizer), copy.deepcopy(accelerator.get_state_dict(model))
        train([poisoned(batches[0])])
        assert_same((held(optimizer), accelerator.get_state_dict(model)), before)
        assert losses + train(batches[10:]) == pytest.approx(expected, rel=0.01)
        finals[way] = held(optimizer), accelerator.get_state_dict(model)
        assert {state["exp_avg_codes"].dtype for state in finals[way][0]} == {torch.int8}
    assert step.stats.replays > 20 and "8-bit moments" in step.explain() and "Graph break" not in step.explain()
    assert_same(finals["capture"], finals["eager"])
    assert_same(finals["both"], finals["compile"])


def test_inductor_agrees_with_eager(device):
    torch.manual_seed(0)
    gradients, results = [[torch.randn(40_000, device=device)] for _ in range(8)], []
    for way in ("eager", "both"):
        model = nn.ParameterList([torch.zeros(40_000)])
        accelerator, model, optimizer = prepared(model, "fp16", "compact", device=device, inductor=True)
        run(way, accelerator, lambda m, g: (m[0] * g[0]).mean(), model, optimizer, gradients)
        results.append((accelerator.get_state_dict(model)["0"], held(optimizer)[0]))
    (eager, eager_state), (compiled, compiled_state) = results
    assert (compiled - eager).norm() < 1e-3 * eager.norm()
    for key in ("exp_avg_codes", "exp_avg_sq_codes"):
        assert (compiled_state[key] == eager_state[key]).float().mean() > 0.98


def test_no_update_is_larger_than_adam_can_make():
    """Gradients a million times apart share blocks, so the smallest have the coarsest codes."""
    torch.manual_seed(0)
    sizes, largest = 10 ** (-6 * torch.rand(4096)), 0
    model, _, step = driven(4096, lr=1)
    reference = nn.Parameter(torch.zeros(4096))
    theirs = optim.AdamW([reference], 1, weight_decay=0)
    for _ in range(500):
        before, reference.grad = model[0].detach().clone(), torch.randn(4096) * sizes
        step([reference.grad])
        theirs.step()
        largest = max(largest, (model[0] - before).abs().max())
    assert largest < 0.1 / (0.001 * (1 - 0.9**2 / 0.999)) ** 0.5 * (1 - 0.999**500) ** 0.5 * 1.001
    within_reach = sizes > 1e-2
    assert (model[0] - reference)[within_reach].norm() < 0.1 * reference[within_reach].norm()


def test_moments_decay_beside_a_value_that_holds_the_scale():
    """Rounded to the nearest code, neither would."""
    _, optimizer, step = driven(64, lr=0, betas=(0.9, 0.998))
    start = {"step": torch.tensor(5000.0), "exp_avg": torch.ones(64), "exp_avg_sq": torch.ones(64)}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: start}})
    for _ in range(500):
        step([torch.eye(64)[0]])
    state = optimizer.state_dict()["state"][0]
    assert not state["exp_avg"][1:].any()
    torch.testing.assert_close(state["exp_avg_sq"][1:].float(), torch.full((63,), 0.998**500), rtol=0.1, atol=0)


def test_a_parameter_is_deaf_to_its_neighbours():
    def trained(loudness):
        torch.manual_seed(0)
        model, _, step = driven(5, 70, 3, eps=0)
        for _ in range(5):
            step([torch.randn(5) * loudness, torch.randn(70) * 1e-6, torch.randn(3) * loudness])
        return model[1].detach()

    assert_same(trained(1e9), trained(1e-6))


def test_a_parameter_without_a_gradient_keeps_its_codes_and_so_does_a_new_group():
    model = mlp()
    model.extra = nn.Parameter(torch.ones(3, 2, 5, 5).to(memory_format=torch.channels_last))
    accelerator, model, optimizer = prepared(model)
    batch, tilt = regression_batches(1)[0], 10 ** torch.linspace(-4, 0, 150).view(3, 2, 5, 5)
    accelerator.make_step(lambda m, b: mse(m, b) + (m.extra * tilt).sum(), model, optimizer)(batch)
    before = copy.deepcopy((model.extra.data, optimizer.state[model.extra]))
    step = accelerator.make_step(mse, model, optimizer)
    step(batch)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    step(batch)
    assert optimizer.store.builds == 2
    assert_same((model.extra.data, optimizer.state[model.extra]), before)
    assert_same(optimizer.state_dict()["state"][0]["exp_avg"].float(), 0.1 * tilt, 1e-3)


@pytest.mark.parametrize(
    ("way", "layout", "limit"), [("stock loop", "compact", 8.13), ("eager", "compact", 8.13), ("eager", "fp32", 10.13)]
)
def test_bytes_per_parameter_and_no_full_size_temporary(way, layout, limit):
    before = tensor_bytes()
    with LiveBytes() as live:
        model = nn.ParameterList(torch.ones(1 << 16, dtype=torch.bfloat16) for _ in range(32))
        accelerator, model, optimizer = prepared(model, "bf16", layout)
        live.peak = 0
        run(way, accelerator, lambda m, x: sum(p.sum() for p in m) * x, model, optimizer, [torch.ones(())], clip=1.0)
    assert limit - 0.1 < (tensor_bytes() - before) / 2**21 < limit
    assert live.peak / 2**21 < limit + 0.5
    stored = sum(value.nbytes for state in optimizer.state.values() for value in state.values() if value.ndim)
    assert stored == 2 * 2**21 * moments_for("int8", layout == "compact").bytes_per_element
    assert stored == 2**21 * state_bytes(layout, "int8").moments  # what the memory plan counts


def test_a_compiled_kernel_on_cpu_gets_small_pieces_and_no_bf16():
    """Inductor's C++ has temporaries the size of what it is given, and a T4 could not compile bf16."""
    _, _, optimizer = prepared(nn.ParameterList([torch.ones(1 << 21)]), "fp16", "compact")
    given = []

    def compile(function):
        return (lambda rule, buffers, *_: given.extend(buffers.tensors())) if function is Adam.kernel else function

    optimizer.store.fused.apply(torch.tensor([True]), torch.ones(()), compile, clear=True)
    assert max(map(torch.numel, given)) == 1 << 14 and torch.bfloat16 not in {tensor.dtype for tensor in given}


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_compiled_update_on_a_gpu_has_no_temporary():
    model = nn.ParameterList([torch.ones(1 << 26)])
    accelerator, model, optimizer = prepared(model, "fp16", "compact", device="cuda", inductor=True)
    step = accelerator.make_step(lambda m, x: m[0][:64].float().sum() * x, model, optimizer, **MODES["compile"])
    for _ in range(3):
        step.accumulate(torch.full((), 1e-3, device="cuda"), last=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step.update()
    assert torch.cuda.max_memory_allocated() - before < (1 << 26) // 4


@pytest.mark.parametrize("seed", range(3))
def test_a_state_dict_is_near_what_was_loaded_and_gives_back_the_same_codes(seed):
    torch.manual_seed(seed)
    shapes = [(), (0,), (63,), (5, 13), (4200, 64)]
    _, optimizer, _ = driven(*shapes)
    wide = {}
    for index, shape in enumerate(shapes):
        first = torch.randn(shape) * 10 ** (-5 * torch.rand(shape)) * (torch.rand(shape) > 0.1)
        first *= 10 ** torch.empty(*shape[:1], 1).uniform_(-35, 15) if len(shape) == 2 else 1
        wide[index] = {"step": torch.tensor(3.0), "exp_avg": first, "exp_avg_sq": first.square()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": wide})
    codes, saved = held(optimizer), optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert_same(held(optimizer), codes)
    for name in MOMENTS:
        ours, theirs = saved["state"][4][name].float(), wide[4][name]
        assert ((ours - theirs).abs() <= 0.017 * theirs.abs().amax(1, keepdim=True) + 1e-29).all()
    assert torch.equal(ours > 0, theirs > 0)


@both_layouts
def test_checkpoints_resume_exactly_and_cross_formats(layout, tmp_path):
    def start(layout, moments):
        accelerator, model, optimizer = prepared(mlp(), "bf16", layout, moments, lr=1e-2)
        step = accelerator.make_step(mse, model, optimizer, **MODES["capture"])
        return accelerator, model, optimizer, lambda batches: [step(batch).loss.item() for batch in batches]

    batches = regression_batches(16)
    accelerator, model, optimizer, train = start(layout, "int8")
    train(batches[:8])
    accelerator.save_state(tmp_path / "int8")
    by_hand = copy.deepcopy((accelerator.get_state_dict(model), optimizer.state_dict()))
    losses = train(batches[8:])
    final = copy.deepcopy(accelerator.get_state_dict(model)), held(optimizer)

    def finishes_alike(load):
        accelerator, model, optimizer, train = start(layout, "int8")
        train(batches[-4:])  # the graphs must see what is loaded
        load(accelerator, model, optimizer)
        assert train(batches[8:]) == losses
        assert_same((accelerator.get_state_dict(model), held(optimizer)), final)

    finishes_alike(lambda a, m, o: a.load_state(tmp_path / "int8"))
    finishes_alike(lambda a, m, o: (m.load_state_dict(by_hand[0]), o.optimizer.load_state_dict(by_hand[1])))
    for wider in ("fp32", "compact"):
        accelerator, model, optimizer, train = start(wider, "auto")
        accelerator.load_state(tmp_path / "int8")
        accelerator.save_state(tmp_path / wider)
        assert train(batches[8:]) == pytest.approx(losses, rel=5e-3)
        finishes_alike(lambda a, m, o, wider=wider: a.load_state(tmp_path / wider))
    plain = mlp()
    plain.load_state_dict(by_hand[0])
    (stock := optim.AdamW(plain.parameters())).load_state_dict(by_hand[1])
    assert plain_loop(mse, plain, stock, batches[8:], precision="bf16")[0] == pytest.approx(losses, rel=5e-3)


def test_an_optimizer_that_was_copied_with_its_codes_can_be_prepared_with_wider_moments():
    accelerator, model, optimizer = prepared(mlp())
    batch = regression_batches(1)[0]
    stock_loop(accelerator, mse, model, optimizer, [batch])
    expected = optimizer.state_dict()["state"]
    accelerator = accelerator_on()
    model, optimizer = accelerator.prepare(*copy.deepcopy((model, optimizer.optimizer)))
    assert accelerator.make_step(mse, model, optimizer)(poisoned(batch)).skipped
    torch.testing.assert_close(optimizer.state_dict()["state"], expected, rtol=0, atol=0, check_dtype=False)


def test_transformers_trainer_resumes_exactly(tmp_path):
    def train(name, checkpoint=None):
        reset_accelerate()
        options = {"bf16": True, "use_cpu": True, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-3}
        arguments = transformers.TrainingArguments(tmp_path / name, report_to=[], disable_tqdm=True, **options)
        rows = [{key: value[0] for key, value in batch.items()} for batch in token_batches(32, rows=1)]
        trainer = transformers.Trainer(tiny_lm().bfloat16(), arguments, train_dataset=rows)
        Accelerator.adopt(trainer.accelerator, INT8)
        trainer.train(checkpoint)
        return trainer.accelerator.get_state_dict(trainer.model), [
            trainer.optimizer.state[trainer.model.lm_head.weight]
        ]

    whole = train("whole")
    assert whole[1][0]["exp_avg_sq_codes"].max() == 255
    assert_same(train("resumed", str(tmp_path / "whole" / "checkpoint-2")), whole)


def test_a_stock_loop_may_unscale_and_an_overflow_survives_clipping_by_value():
    accelerator, model, optimizer = prepared(mlp(), "fp16")
    batch, reference = regression_batches(1)[0], mlp()
    mse(reference, batch).backward()
    accelerator.backward(mse(model, batch))
    accelerator.unscale_gradients()
    assert_same(model[0].weight.grad, reference[0].weight.grad, 1e-3)
    optimizer.step()
    first, expected = optimizer.state_dict()["state"][0]["exp_avg"], 0.1 * reference[0].weight.grad
    assert (first - expected).abs().max() < (2 / 127 + 2**-7) * expected.abs().max()  # a code's step, and a scale's
    optimizer.zero_grad()
    before = held(optimizer)
    accelerator.backward(mse(model, batch))
    model[0].weight.grad[0, 0] = torch.inf
    accelerator.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    assert accelerator.optimizer_step_was_skipped and accelerator.scaler.get_scale() == 2**15
    assert_same(held(optimizer), before)


def test_the_optimizer_may_be_prepared_before_its_half_model_or_hold_only_frozen_weights():
    accelerator, model, frozen = accelerator_on("cpu", "bf16", precision_policy=INT8), mlp().bfloat16(), mlp()
    optimizer = accelerator.prepare(optim.AdamW(model.parameters()))
    model, _, idle = accelerator.prepare(model, frozen, optim.AdamW(frozen.requires_grad_(False).parameters()))
    stock_loop(accelerator, mse, model, optimizer, regression_batches(1))
    idle.step()
    assert "exp_avg_codes" in optimizer.state[model[0].weight] and not idle.state


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (optim.SGD, "SGD"),
        (optim.Adafactor, "Adafactor"),
        (functools.partial(optim.AdamW, amsgrad=True), "amsgrad"),
        (type("Mine", (optim.AdamW,), {}), "Mine"),
    ],
)
def test_other_optimizers_are_refused_before_the_model_is_changed(make, cause):
    model = mlp().bfloat16()
    with pytest.raises(PrecisionError, match=f'moments="int8".*{cause}'):
        accelerator_on("cpu", "bf16", precision_policy=INT8).prepare(model, make(model.parameters()))
    assert_same(model, mlp().bfloat16())


@pytest.mark.parametrize("way", ["stock loop", "capture"])
def test_what_would_bypass_them_is_refused(way):
    batches = regression_batches(1)
    for edit, cause in (
        (lambda o: o.param_groups[0].update(amsgrad=True), "amsgrad"),
        (lambda o: o.optimizer.register_step_post_hook(print), "step hooks"),
    ):
        accelerator, model, optimizer = prepared(mlp())
        run(way, accelerator, mse, model, optimizer, batches)
        edit(optimizer)
        with pytest.raises(PrecisionError, match=f'moments="int8".*{cause}'):
            run(way, accelerator, mse, model, optimizer, batches)


def test_other_misuse_is_named():
    with pytest.raises(ValueError, match="moments"):
        PrecisionPolicy(moments="int4")
    with pytest.raises(PrecisionError, match=r"int8.*plain fp32"):
        prepared(mlp().double())
    accelerator = accelerator_on(precision_policy=INT8)
    with pytest.raises(PrecisionError, match=r"int8.*none has been prepared"):
        accelerator.backward(mse(accelerator.prepare(mlp()), regression_batches(1)[0]))
    _, _, optimizer = prepared(mlp())
    with pytest.raises(PrecisionError, match="8-bit moments"):
        optimizer.optimizer.step()
    with pytest.raises(PrecisionError, match=r"int8.*closure"):
        optimizer.step(lambda: 0)
