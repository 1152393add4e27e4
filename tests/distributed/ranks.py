"""What each rank runs. One launch serves many checks, because starting the processes takes longer than they do."""

import functools
import gc
import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import FullyShardedDataParallelPlugin

from accel_ext import CaptureError, CheckpointError, PrecisionError, PrecisionPolicy
from accel_ext._private import torch_fsdp
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.optim.buffers import flat
from accel_ext.precision import layout as layout_module
from tests import compiling
from tests.check import faults
from tests.plain.test_changes import UsesOneSide
from tests.quantised import quantised_lm, trainable, with_lora
from tests.support import (
    CAPTURE,
    DTYPES,
    EAGER,
    MODES,
    accelerator_on,
    assert_ranks_agree,
    assert_same,
    mlp,
    mse,
    own_loss,
    plain_loop,
    poisoned,
    regression_batches,
    stock_loop,
    tiny_lm,
    token_batches,
    weights,
)

DEVICE = "cuda" if torch.cuda.device_count() > 1 and "--cuda" in sys.argv else "cpu"


def sgd(model, rate=0.1):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate, momentum=0.5)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def uneven_batches(count):
    """Rank 0's micro-batches have 2 label tokens and rank 1's have 30. Also the joined batch of each window."""
    batches = token_batches(count * 4, device=DEVICE)
    for batch in batches[::2]:
        batch["labels"][:, 2:] = -100
    whole = [{k: torch.cat([b[k] for b in batches[i : i + 4]]) for k in batches[0]} for i in range(0, count * 4, 4)]
    return batches[dist.get_rank() :: 2], whole


def equals_one_process(mode, precision, layout, moments="auto"):
    policy = PrecisionPolicy(master_weights=layout, moments=moments)
    accelerator = accelerator_on(DEVICE, precision, gradient_accumulation_steps=2, precision_policy=policy)
    make = sgd if layout == "fp32" else adamw
    (mine, whole), reference, model = uneven_batches(3), tiny_lm().to(accelerator.device), tiny_lm()
    _, norms = plain_loop(own_loss, reference, make(reference), whole, clip=1.0)
    model, optimizer = accelerator.prepare(model, make(model))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, **MODES[mode])
    outputs = [step(batch) for batch in mine[:4]]
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        outputs.append(step(mine[4]))
        assert reduce.call_count == 0
        outputs.append(step(mine[5]))
        assert reduce.call_count == 2  # the window's weight, and one bucket
    tolerance = {"no": 1e-5, "fp16": 3e-3, "bf16": 3e-2}[precision]
    assert [out.grad_norm.item() for out in outputs if out.updated] == pytest.approx(norms, rel=tolerance)
    assert all(p.is_cpu or p.device == accelerator.device for p in model.parameters())
    if layout == "fp32":
        assert_same(accelerator.get_state_dict(model), reference, tolerance / 10)
    assert_ranks_agree(accelerator.get_state_dict(model))


def buckets_start_during_backward(mode):
    """The trace has each all-reduce, and the embedding's gradient, which is the last that backward makes."""

    def train(overlaps):
        accelerator = accelerator_on(DEVICE, gradient_accumulation_steps=2)
        model = tiny_lm(tie_word_embeddings=True, num_hidden_layers=3)
        model, optimizer = accelerator.prepare(model, sgd(model))
        step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, **MODES[mode])
        batches = token_batches(8, device=DEVICE, seed=dist.get_rank())
        for first, last in zip(batches[::2], batches[1::2], strict=True):
            with torch.profiler.profile() as profile:
                step(first)
                step(last) if overlaps else (step.accumulate(last, last=True), step.update())
        names = [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
        ends = [i for i, name in enumerate(names) if name in ("aten::embedding_dense_backward", "aten::index_add_")]
        starts = [i for i, name in enumerate(names) if name == "c10d::allreduce_"]
        assert (step.stats.replays > 0) == MODES[mode]["capture"] and len(starts) == 5  # and one for the weight
        return weights(model), sum(start < max(ends, default=0) for start in starts)

    with mock.patch.object(flat, "_BUCKET_LIMITS", (9_400, 9_400)):
        (found, early), (expected, late) = train(overlaps=True), train(overlaps=False)
    assert DEVICE == "cuda" or (early, late) == (3, 0)  # a CUDA graph's kernels have no names in this trace
    assert_same(found, expected, 0 if DEVICE == "cpu" else 1e-5)


def an_error_after_a_bucket_was_sent_is_final():
    accelerator, model = accelerator_on(DEVICE), tiny_lm()
    with mock.patch.object(flat, "_BUCKET_LIMITS", (9_400, 9_400)):
        step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, sgd(model)), capture=False)
        step(token_batches(1, device=DEVICE)[0])  # the first micro-batch sends nothing early
        model.get_input_embeddings().weight.register_hook(lambda gradient: 1 / 0)
        for error in (ZeroDivisionError, RuntimeError):
            with pytest.raises(error, match=r"division|resume from a checkpoint"):
                step(token_batches(1, device=DEVICE)[0])


def one_ranks_fault_is_dropped_by_all(fault):
    """Only rank 1 has the fault: from the start, or in the backward pass of update 2, after buckets were sent."""
    (mine, whole), reference, model = uneven_batches(4), tiny_lm(), tiny_lm()
    accelerator = accelerator_on(DEVICE, gradient_accumulation_steps=2)
    plain_loop(own_loss, reference.to(accelerator.device), sgd(reference), whole)
    for batch in mine:  # so that it is unpadded
        batch["attention_mask"] = torch.ones_like(batch["labels"])
    with mock.patch.object(flat, "_BUCKET_LIMITS", (9_400, 9_400)), pytest.MonkeyPatch.context() as patch:
        step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, sgd(model)), **EAGER)
        for index, batch in enumerate(mine):
            if dist.get_rank() == 1 and index == (0 if fault == "wrong_scale_in_the_head" else 3):
                step.evaluate(batch)  # the model is probed before the fault comes
                getattr(faults, fault)(patch)
            step(batch)
    assert step.last_check.dropped == ("the chunked head" if "head" in fault else "unpadding",)
    assert_same(accelerator.get_state_dict(model), reference, 1e-5)
    assert_ranks_agree(accelerator.get_state_dict(model))


def a_loss_that_communicates_is_unchecked():
    def loss_fn(model, batch):
        dist.all_reduce(torch.ones(1, device=accelerator.device))
        return causal_lm_loss(model, batch)

    accelerator, model = accelerator_on(DEVICE), tiny_lm()
    step = accelerator.make_step(loss_fn, *accelerator.prepare(model, sgd(model)), **EAGER)
    step(token_batches(1, device=DEVICE)[0])
    assert "the run is unchecked, because the loss communicates" in str(step.last_check)


def qlora_equals_one_process_and_resumes(folder):
    def start():
        accelerator = accelerator_on(DEVICE, gradient_accumulation_steps=2)
        model = with_lora(quantised_lm(device=accelerator.device))
        return accelerator, *accelerator.prepare(model, sgd(model))

    (mine, whole), (accelerator, model, optimizer) = uneven_batches(3), start()
    reference = with_lora(quantised_lm(device=accelerator.device))
    plain_loop(own_loss, reference, sgd(reference), whole)
    step = accelerator.make_step(causal_lm_loss, model, optimizer, **CAPTURE)
    for batch in mine:
        step(batch)
    assert step.stats.replays > 0
    assert_same(trainable(accelerator.unwrap_model(model)), trainable(reference), 1e-5)
    accelerator.save_state(folder)
    stock_loop(accelerator, own_loss, model, optimizer, mine[:2])
    accelerator, resumed, optimizer = start()
    accelerator.load_state(folder)
    stock_loop(accelerator, own_loss, resumed, optimizer, mine[:2])
    assert_same(trainable(resumed), trainable(model), 0 if DEVICE == "cpu" else 1e-5)
    assert_ranks_agree(weights(resumed))


def ranks_that_differ_neither_hang_nor_drift():
    """Other shapes, a fallback on one rank, a weight that only one rank uses, an overflow on one, BatchNorm."""
    accelerator = accelerator_on(DEVICE, "fp16", dynamo_backend="cudagraphs")
    rank, model = accelerator.process_index, torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(4))
    model.rare = torch.nn.Parameter(torch.ones(()))
    model, optimizer = accelerator.prepare(model, adamw(model))

    def loss_fn(model, batch):
        loss = mse(model, batch)
        return loss * model.rare + 0 * loss.item() if rank else loss

    step, skips = accelerator.make_step(loss_fn, model, optimizer), []
    with warnings.catch_warnings(action="ignore"):
        for index in range(10):
            batch = regression_batches(1, 4 + rank + index % 2, DEVICE, seed=index + 50 * rank)[0]
            skips.append(bool(step(poisoned(batch) if (index, rank) == (8, 0) else batch).skipped))
    assert skips[7:] == [False, True, False] and (step.stats.replays > 0) == (rank == 0)
    state = accelerator.get_state_dict(model)
    assert state["rare"] != 1
    assert_ranks_agree({**state, "scale": torch.tensor(accelerator.scaler.get_scale())})


def stock_loop_before_and_after_a_step(layout, moments="auto"):
    policy = PrecisionPolicy(master_weights=layout, moments=moments)
    accelerator = accelerator_on(DEVICE, "bf16", precision_policy=policy)
    model, teacher = mlp().bfloat16(), mlp().requires_grad_(False)
    model, teacher, optimizer = accelerator.prepare(model, teacher, adamw(model))
    batches = regression_batches(4, device=DEVICE, seed=accelerator.process_index)
    stock_loop(accelerator, mse, model, optimizer, batches, clip=1.0)
    step = accelerator.make_step(mse, model, optimizer, **CAPTURE)
    for batch in batches:
        step(batch)
    with torch.no_grad():
        model(batches[0]["x"])
    stock_loop(accelerator, mse, model, optimizer, batches, clip=1.0)
    assert_ranks_agree(accelerator.get_state_dict(model))
    assert all(("exp_avg_codes" in state) == (moments == "int8") for state in optimizer.state.values())


def unfrozen_weight_is_reduced_or_refused():
    accelerator, model = accelerator_on(DEVICE), mlp()
    model[0].requires_grad_(False)
    model, optimizer = accelerator.prepare(model, adamw(model))
    model.requires_grad_(True)
    batches = regression_batches(2, device=DEVICE, seed=accelerator.process_index)
    with pytest.raises(PrecisionError, match="never reduce"):
        stock_loop(accelerator, mse, model, optimizer, batches)
    accelerator.make_step(mse, model, optimizer)(batches[0])
    assert_ranks_agree(weights(model))
    assert (model.module[0].weight.cpu() != mlp()[0].weight).all()


def prepared_schedule_keeps_accelerates_rule():
    accelerator, model = accelerator_on(DEVICE), mlp()
    optimizer = adamw(model)
    plain, other = (torch.optim.lr_scheduler.StepLR(optimizer, 1) for _ in range(2))
    model, optimizer, prepared = accelerator.prepare(model, optimizer, other)
    accelerator.make_step(mse, model, optimizer, [plain, prepared])(regression_batches(1, device=DEVICE)[0])
    assert (plain.last_epoch, other.last_epoch) == (1, 2)


def with_fsdp2(precision, **options):
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="SHARDED_STATE_DICT"
    )
    with mock.patch.dict(os.environ):  # Accelerate notes the plugin there
        return accelerator_on(DEVICE, precision, fsdp_plugin=plugin, **options)


def fsdp2_discards_a_window(precision):
    def train(discards):
        accelerator, model = with_fsdp2(precision, gradient_accumulation_steps=2), tiny_lm()
        step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, sgd(model)), **EAGER)
        first, *rest = token_batches(3, device=DEVICE, seed=dist.get_rank())
        if discards:
            step(first)
            step.discard_window()
        return [step(batch) for batch in rest][-1].grad_norm

    assert_same(train(discards=True), train(discards=False), 1e-6)


def fsdp2_decays_no_weight_behind_an_unused_output():
    accelerator, model = with_fsdp2("no"), UsesOneSide()
    model._no_split_modules = ["TwoOutputs"]
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1))
    accelerator.make_step(mse, model, optimizer, **MODES["compile"])(regression_batches(1, device=DEVICE)[0])
    found, start = model.blocks[1], UsesOneSide().blocks[1]
    assert_same(found.main.weight.full_tensor(), start.main.weight)
    assert (found.side.bias.full_tensor().cpu() != start.side.bias).all()


def resumes_exactly(folder, make_accelerator, mode):
    def run(first):
        accelerator, model = make_accelerator(), tiny_lm(attention_dropout=0.1, tie_word_embeddings=True)
        model, optimizer = accelerator.prepare(model, adamw(model))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = accelerator.make_step(causal_lm_loss, model, optimizer, schedule, **MODES[mode])
        torch.manual_seed(accelerator.process_index + first)
        if first:
            accelerator.load_state(folder)
        for index, batch in list(enumerate(uneven_batches(4)[0]))[first:]:
            if index == 4 and not first:
                accelerator.save_state(folder)
            step(batch)
        return accelerator, {name: value.clone() for name, value in accelerator.get_state_dict(model).items()}

    (_, unbroken), (accelerator, resumed) = run(0), run(4)
    assert_same(resumed, unbroken)
    if accelerator.is_main_process:
        (folder / "accel_ext_rank_1.pt").unlink()
    with pytest.raises(CheckpointError, match="accel_ext_rank_1"):
        accelerator.load_state(folder)


def fsdp2_equals_one_process(mode, precision, lora, tied):
    def build():
        model = tiny_lm(tie_word_embeddings=tied).to(DTYPES[precision]).float()
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config) if lora else model

    accelerator = with_fsdp2(precision, gradient_accumulation_steps=2)
    (mine, whole), reference, model = uneven_batches(2), build().to(accelerator.device), build()
    _, norms = plain_loop(own_loss, reference, sgd(reference), whole, clip=1.0)
    model, optimizer = accelerator.prepare(model if lora else model.to(DTYPES[precision]), sgd(model))
    with pytest.raises(CaptureError, match="FSDP2"):
        accelerator.make_step(causal_lm_loss, model, optimizer, capture=True)
    step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, **MODES[mode])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "causal_lm_loss falls back")
        outputs = [step(batch) for batch in mine]
    assert step.last_check.status == "passed", step.last_check
    tolerance = {"no": 1e-5, "fp16": 5e-3, "bf16": 3e-2}[precision]
    assert [out.grad_norm.item() for out in outputs if out.updated] == pytest.approx(norms, rel=tolerance)
    for name, p in model.named_parameters():
        assert p.dtype == (DTYPES[precision] if not p.requires_grad and "norm" not in name else torch.float32)
    if precision != "no":
        assert accelerator.state.fsdp_plugin.mixed_precision_policy.reduce_dtype == torch.float32
    state = [*model.parameters(), *(entry["momentum_buffer"] for entry in optimizer.state.values())]
    assert sum(x.to_local().numel() for x in state) / sum(x.numel() for x in state) == pytest.approx(0.5, abs=0.01)
    with torch.no_grad():
        assert_same(causal_lm_loss(model, whole[0]).loss, own_loss(reference, whole[0]), tolerance)
    exported = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        assert_same({name: value.float() for name, value in exported.items()}, reference, tolerance / 10)


def whole_state(accelerator, model):
    state = accelerator.unwrap_model(model).state_dict()
    return {name: torch_fsdp.whole(value).cpu().clone() for name, value in state.items()}


def fsdp2_keeps_small_state_as_ddp_does(layout, moments, loop):
    """The vocabulary is odd, so that the shards are uneven."""

    def train(make):
        accelerator = make("bf16", precision_policy=PrecisionPolicy(master_weights=layout, moments=moments))
        model = tiny_lm(vocab_size=131)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
        batches = token_batches(1, device=DEVICE, seed=dist.get_rank()) * 4
        if loop == "stock":
            losses = stock_loop(accelerator, own_loss, model, optimizer, batches, clip=1.0)
        else:
            step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, **EAGER)
            losses = [step(batch).loss.item() for batch in batches]
        assert all(("exp_avg_codes" in state) == (moments == "int8") for state in optimizer.state.values())
        assert {p.dtype for p in model.parameters()} == {torch.bfloat16 if layout == "compact" else torch.float32}
        return losses, whole_state(accelerator, model)["model.norm.weight"]

    (found, norm), (expected, _) = train(with_fsdp2), train(functools.partial(accelerator_on, DEVICE))
    assert found == pytest.approx(expected, abs=0.01) and found[-1] < found[0] - 0.1
    assert norm.dtype == torch.float32 and (norm != 1).all()  # bf16 could not hold so small a change


def fsdp2_qlora_equals_one_process(mode):
    accelerator = with_fsdp2("no", gradient_accumulation_steps=2)
    (mine, whole), reference, model = uneven_batches(2), *(with_lora(quantised_lm(device=DEVICE)) for _ in range(2))
    plain_loop(own_loss, reference, sgd(reference), whole)
    step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, sgd(model)), **MODES[mode])
    for batch in mine:
        step(batch)
    assert step.last_check.status == "passed", step.last_check
    found = whole_state(accelerator, model)
    assert_same({name: found[name] for name in trainable(reference)}, trainable(reference), 1e-5)
    codes = model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
    assert (codes.dtype, codes.to_local().numel()) == (torch.uint8, 32 * 64 // 2 // 2)


def fsdp2_finds_a_fault_on_one_rank(reduces_once):
    """Rank 1 alone has the fault. In the second update it has no labels."""
    (mine, whole), reference, model = uneven_batches(3), tiny_lm(), tiny_lm()
    whole[1]["labels"][2:4] = whole[1]["labels"][6:] = -100
    for index, batch in enumerate(mine):
        batch["attention_mask"] = torch.ones_like(batch["labels"])
        batch["labels"].masked_fill_(torch.tensor(dist.get_rank() == 1 and index in (2, 3)), -100)
    accelerator = with_fsdp2("no", gradient_accumulation_steps=2)
    plain_loop(own_loss, reference.to(accelerator.device), sgd(reference), whole)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(layout_module, "has_room_for_whole_gradients", lambda *_: reduces_once)
        step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, sgd(model)), **EAGER)
        step.evaluate(mine[0])  # the model is probed before the fault comes
        if dist.get_rank() == 1:
            faults.wrong_scale_in_the_head(patch)
        for index, batch in enumerate(mine):
            step(batch)
            if index == 4:
                assert (model.model.norm.weight.grad is None) == reduces_once
                step.check(batch)  # in mid-window
    assert step.last_check.dropped == ("the chunked head",), step.last_check
    assert_same(whole_state(accelerator, model), reference, 1e-5)


def a_checkpoint_moves_between_ddp_and_fsdp2(folder, layout, moments):
    """Each of the three runs goes on from the one before, and all that was saved must arrive."""
    saved, policy = None, PrecisionPolicy(master_weights=layout, moments=moments)
    for index, make in enumerate([with_fsdp2, functools.partial(accelerator_on, DEVICE), with_fsdp2]):
        accelerator, model = make("bf16", precision_policy=policy), tiny_lm(seed=index, tie_word_embeddings=True)
        model, optimizer = accelerator.prepare(model, adamw(model))

        def state(accelerator=accelerator, model=model, optimizer=optimizer):
            moment = optimizer.state_dict()["state"][0]["exp_avg"]
            return whole_state(accelerator, model) | {"moment": torch_fsdp.whole(moment).cpu().clone()}

        if saved:
            accelerator.load_state(folder / str(index - 1))
            assert_same(state(), saved)
        accelerator.make_step(causal_lm_loss, model, optimizer, **EAGER)(token_batches(1, device=DEVICE)[0])
        accelerator.save_state(folder / str(index))
        saved = state()


def fsdp2_loads_format_2():
    """The fixture is from one update of this model, by the last release that wrote each process's shards itself."""
    accelerator, model = with_fsdp2("no"), mlp(seed=5)
    model, optimizer = accelerator.prepare(model, adamw(model))
    accelerator.load_state(Path(__file__).with_name("format_2"))
    reference, batches = mlp().to(accelerator.device), regression_batches(2, device=DEVICE)
    plain_loop(mse, reference, adamw(reference), batches)
    accelerator.make_step(mse, model, optimizer, **EAGER)(batches[1])
    assert_same(whole_state(accelerator, model), reference, 1e-5)


def fsdp2_stock_loop_skips_together():
    accelerator, model = with_fsdp2("fp16"), tiny_lm()
    model, optimizer = accelerator.prepare(model, adamw(model))
    for factor, skipped in ((1.0, False), (1e30 if accelerator.process_index else 1.0, True)):
        stock_loop(
            accelerator,
            lambda m, b, f=factor: own_loss(m, b) * f,
            model,
            optimizer,
            token_batches(1, device=DEVICE),
            clip=1.0,
        )
        assert accelerator.optimizer_step_was_skipped == skipped


def fsdp2_loads_a_stock_checkpoint(folder):
    def start(seed):
        accelerator, model = with_fsdp2("no"), tiny_lm(seed=seed)
        model, optimizer = accelerator.prepare(model, adamw(model))
        stock_loop(accelerator, own_loss, model, optimizer, token_batches(1, device=DEVICE))
        return accelerator, model

    accelerator, model = start(0)
    accelerate.Accelerator.save_state(accelerator, folder)
    accelerator.wait_for_everyone()
    saved = accelerator.get_state_dict(model)
    accelerator, model = start(1)
    accelerator.load_state(folder)
    assert_same(accelerator.get_state_dict(model), saved)


def checks(suite, folder):
    """By name."""
    partial = functools.partial
    if suite == "ddp":
        layouts = [*((name, "fp32") for name in DTYPES), ("fp16", "compact"), ("bf16", "compact")]
        cases = [("eager", "no", "fp32"), ("eager", "fp16", "compact"), *(("capture", *layout) for layout in layouts)]
        cases += [("compile", "no", "fp32"), ("both", "fp16", "fp32"), ("both", "bf16", "compact")]
        found = [partial(equals_one_process, *case) for case in cases]
        found += [partial(stock_loop_before_and_after_a_step, layout) for layout in ("fp32", "compact")]
        found += [partial(stock_loop_before_and_after_a_step, layout, "int8") for layout in ("fp32", "compact")]
        found += [partial(equals_one_process, "capture", "bf16", "compact", "int8")]
        found += [partial(ranks_that_differ_neither_hang_nor_drift), partial(unfrozen_weight_is_reduced_or_refused)]
        found += [partial(buckets_start_during_backward, mode) for mode in ("eager", "capture", "both")]
        found += [partial(an_error_after_a_bucket_was_sent_is_final)]
        found += [partial(prepared_schedule_keeps_accelerates_rule)]
        make = partial(accelerator_on, DEVICE, "fp16", gradient_accumulation_steps=3)
    else:
        cases = [("eager", "no", False, False), ("compile", "no", False, True), ("eager", "fp16", False, True)]
        cases += [("eager", "bf16", True, True), ("compile", "bf16", True, False)]
        found = [partial(fsdp2_equals_one_process, *case) for case in cases]
        found += [partial(fsdp2_stock_loop_skips_together), partial(fsdp2_loads_format_2)]
        cases = [("compact", "auto", "step"), ("fp32", "int8", "step"), ("compact", "int8", "stock")]
        found += [partial(fsdp2_keeps_small_state_as_ddp_does, *case) for case in cases]
        found += [partial(fsdp2_qlora_equals_one_process, mode) for mode in ("eager", "compile")]
        found += [partial(fsdp2_finds_a_fault_on_one_rank, reduces_once) for reduces_once in (True, False)]
        found += [partial(fsdp2_discards_a_window, precision) for precision in ("no", "bf16")]
        make = partial(with_fsdp2, "bf16", gradient_accumulation_steps=2)
    named = {" ".join([check.func.__name__, *map(str, check.args)]): check for check in found}
    if suite == "ddp":
        for fault in ("wrong_scale_in_the_head", "backward_kernel_that_raises"):
            named[fault] = partial(one_ranks_fault_is_dropped_by_all, fault)
        named["a loss that communicates"] = a_loss_that_communicates_is_unchecked
        named["qlora"] = partial(qlora_equals_one_process_and_resumes, folder / "qlora")
    if suite == "fsdp2":
        named["unused outputs"] = fsdp2_decays_no_weight_behind_an_unused_output
        for state in (("fp32", "auto"), ("compact", "int8")):
            named[f"moves {state}"] = partial(a_checkpoint_moves_between_ddp_and_fsdp2, folder / state[0], *state)
        named["loads a stock checkpoint"] = partial(fsdp2_loads_a_stock_checkpoint, folder / "stock")
    else:
        with_int8 = partial(make, precision_policy=PrecisionPolicy(moments="int8"))
        named["resumes_exactly int8"] = partial(resumes_exactly, folder / "int8", with_int8, "capture")
    for mode in ("eager", "both") if suite == "ddp" else ("eager", "compile"):
        named[f"resumes_exactly {mode}"] = partial(resumes_exactly, folder / mode, make, mode)
    if DEVICE == "cpu":  # these need TRL, which a GPU machine may lack
        named |= importlib.import_module("tests.trainers.on_two_ranks").checks(suite, folder)
    return named


def main():
    suite, folder = sys.argv[1], Path(sys.argv[2])
    rank, results = accelerator_on(DEVICE).process_index, {}
    # Tracing is made quicker as in conftest.py.
    compiling.reuse_traced_graphs(patch := pytest.MonkeyPatch())
    compiling.run_updates_as_dynamo_graphs(patch)
    gc.set_threshold(10_000)
    for name, check in checks(suite, folder).items():
        gc.freeze()
        try:
            check()
            results[name] = None
        except BaseException:
            results[name] = traceback.format_exc()
        (folder / f"results_{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
