"""A sound run never trips the check, and is the run that it would be without it."""

import collections
import random
import types

import numpy as np
import peft
import pytest
import torch
from torch import nn

from accel_ext import PrecisionPolicy, fast_paths
from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, sequence_logprobs, unpad
from accel_ext.causal_lm.plan.memory import LiveBytes
from accel_ext.check import sample
from accel_ext.check.schedule import Schedule
from accel_ext.step.guard.trial import Trial
from tests.capture.test_replay_check import Network
from tests.causal_lm.test_loss import FAMILIES, model_of
from tests.causal_lm.unpadding.test_unpad import CARRY_STATE, KINDS, batch_of
from tests.support import (
    EAGER,
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    own_loss,
    regression_batches,
    tiny_lm,
    token_batches,
)

DROPOUT = {"gpt2": {"resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1}, "gpt_neox": {"hidden_dropout": 0.1}}


def step_of(model, loss_fn=causal_lm_loss, precision="no", device="cpu", mode=EAGER, settings=None, **options):
    accelerator = accelerator_on(device, precision, **settings or {})
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    return accelerator.make_step(loss_fn, *accelerator.prepare(model, optimizer), **mode, **options)


@pytest.mark.parametrize("family", [*FAMILIES, *CARRY_STATE])
def test_no_false_alarm(family, device):
    """Plain, with LoRA and with dropout, each in another precision and on other batches, and again after an update."""
    draws = random.Random(family)
    for variant, precision in zip(("plain", "LoRA", "dropout"), draws.sample(["no", "bf16", "fp16"], 3), strict=True):
        changes = {"initializer_range": 0.1}
        changes |= DROPOUT.get(family, {"attention_dropout": 0.1}) if variant == "dropout" else {}
        model = model_of(family, **changes) if family in FAMILIES else tiny_lm(family, **CARRY_STATE[family], **changes)
        if variant == "LoRA":
            targets = ["q_proj", "v_proj"] if family in ("mixtral", *CARRY_STATE) else "all-linear"
            config = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.1, fan_in_fan_out=family == "gpt2")
            model = peft.get_peft_model(model, config)
        step = step_of(model, precision=precision, device=device)
        for kind in draws.sample(KINDS[:4] + KINDS[5:] if family in CARRY_STATE else KINDS, 2):
            batch = batch_of(kind, draws.randrange(1000))
            step(batch)
            result = step.check(batch)
            assert (result.status, result.dropped) == ("passed", ()), (variant, precision, kind, result)


@pytest.mark.parametrize(
    ("mode", "precision", "accumulation", "layout"),
    [
        ("eager", "no", 1, "fp32"),
        ("eager", "fp16", 3, "fp32"),
        ("capture", "bf16", 2, "compact"),
        ("both", "no", 1, "fp32"),
    ],
)
def test_the_run_is_the_same_bit_for_bit(mode, precision, accumulation, layout):
    def train(check):
        model = tiny_lm(attention_dropout=0.1, tie_word_embeddings=True)
        if mode == "eager":
            enable_activation_checkpointing(model)
        policy = PrecisionPolicy(master_weights=layout)
        settings = {"gradient_accumulation_steps": accumulation, "precision_policy": policy}
        step = step_of(model, precision=precision, mode=MODES[mode], settings=settings, check=check)
        outputs = []
        for seed in range(12):
            batch = batch_of("left", seed, lengths=[12, 5, 29, 17])
            outputs.append(step(batch).loss)
            assert seed not in (0, 7) or step.check(batch).status == ("passed" if check else "unchecked")
        return {**model.state_dict(), "losses": torch.stack(outputs), "draw": torch.rand(3)}, step.explain()

    (checked, explained), (unchecked, _) = train(check=True), train(check=False)
    assert_same(checked, unchecked)
    assert "Recompile" not in explained


def test_all_that_a_loss_of_the_users_changes_is_put_back():
    def train(check):
        random.seed(0), np.random.seed(0)
        model, log, seen = nn.Sequential(*Network()), {}, []
        model.register_buffer("total", torch.zeros(1 << 17))
        model[0].register_forward_hook(lambda *_: seen.append(1))

        def loss_fn(model, batch):
            log.setdefault(len(log), []).append(random.random() + np.random.rand())
            model.total.add_(batch["x"].mul_(2).sum())
            return mse(model, {"x": batch.pop("x"), "y": batch["y"]})

        step = step_of(model, loss_fn, mode=MODES["compile"], check=check)
        [step(batch) for batch in regression_batches(3)]
        assert step.last_check.status == ("passed" if check else "unchecked")
        return model.state_dict(), log, seen

    (ours, *rest), (theirs, *expected) = train(check=True), train(check=False)
    assert_same(ours, theirs)
    assert rest == expected


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.mean, self.bank = torch.zeros(8), collections.deque(maxlen=9)
        self.teacher = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(dim=0)
        self.teacher.data = 0.5 * self.teacher.data + self.bias.data
        self.bank.append(None)
        return super().forward(x - self.mean) + self.teacher * len(self.bank)


def test_state_in_attributes_arrays_and_a_file_of_settings_is_put_back():
    def train(check):
        settings, seen, loose = types.ModuleType("settings"), np.zeros(1), nn.Parameter(torch.ones(()))
        settings.__file__, settings.calls, logged = __file__, 0, []
        accelerator, model = accelerator_on(), nn.Sequential(mlp()[0], nn.Linear(16, 8), Remembering(), mlp())
        accelerator.log = logged.append

        @torch.compiler.disable
        def loss_fn(model, batch):
            settings.calls += 1
            seen[0] += 1
            accelerator.log(settings.calls)
            return mse(model, batch) * loose

        prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        step = accelerator.make_step(loss_fn, *prepared, **MODES["compile"], check=check)
        [step(batch) for batch in regression_batches(3)]
        assert step.last_check.status == ("passed" if check else "unchecked")
        assert (settings.calls, seen[0], logged) == (3, 3, [1, 2, 3])
        return {**model.state_dict(), "loose": loose.grad}

    assert_same(train(check=True), train(check=False))


def test_dynamic_rope_grows_as_it_does_without_the_check():
    def train(check):
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        model = tiny_lm(max_position_embeddings=16, rope_parameters=rope)
        step = step_of(model, check=check)
        for batch in (token_batches(1, 2, tokens)[0] for tokens in (29, 38, 47)):
            step.check(batch)
            step(batch)
        return model

    assert_same(train(check=True), train(check=False))


def test_a_loss_that_reads_its_labels_itself_never_sees_them_hidden():
    """On a GPU, an index of -100 would leave the device unusable."""

    def loss_fn(model, batch):
        scores = model(batch["input_ids"]).logits.log_softmax(dim=-1)
        return causal_lm_loss(model, batch).loss - scores.gather(2, batch["labels"][..., None]).mean()

    step = step_of(tiny_lm(), loss_fn)
    step(token_batches(1, 4, 48)[0])
    assert step.last_check.status == "passed"


def test_a_loss_of_the_users_on_unpadded_rows_is_checked():
    def preference(model, batch):
        chosen, rejected = sequence_logprobs(model, batch).chunk(2)
        return -nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    step = step_of(tiny_lm(), preference, prepare_batch=unpad)
    step(batch_of("right"))
    assert "Check: passed before update 1; against the plain model, the loss differs by" in step.explain()
    assert 0 < step.last_check.gradient_error < 1e-5


def test_a_step_with_no_fast_path_runs_its_loss_once_for_each_batch():
    calls = iter(range(2))
    step = step_of(mlp(), lambda model, batch: mse(model, batch) + next(calls))
    [step(batch) for batch in regression_batches(2)]
    assert step.last_check is None and "Check: none is needed" in step.explain()


def uses_up(scales):
    return lambda model, batch: causal_lm_loss(model, batch).loss * next(scales)


def unrepeatable(model, batch):
    return causal_lm_loss(model, batch).loss * (1 + random.SystemRandom().random() * 1e3)


def too_large(model, batch):
    if fast_paths.current().most_logits:  # only the plain model has that limit
        raise torch.OutOfMemoryError
    return causal_lm_loss(model, batch)


@pytest.mark.parametrize(
    ("loss_fn", "reason"),
    [
        (uses_up(iter([1.0, 2.0])), "the loss uses `scales`, which a second run would use up"),
        pytest.param(
            unrepeatable,
            "two runs of the plain model give different results",
            marks=pytest.mark.filterwarnings("ignore:.*stops checking"),
        ),
        (too_large, "the plain model does not fit in memory"),
        (lambda model, batch: causal_lm_loss(model, batch).loss * 0, "the plain model's gradient on the sample was"),
    ],
)
def test_explain_says_why_a_run_is_unchecked(loss_fn, reason):
    step = step_of(tiny_lm(), loss_fn)
    [step(batch) for batch in token_batches(2, 4, 32)]
    assert f"Check: the run is unchecked, because {reason}" in step.explain()
    assert step.last_check.dropped == ()


@pytest.mark.parametrize("layout", ["full", "packed", "long prompts"])
def test_the_check_takes_less_memory_than_the_step(layout):
    model = tiny_lm(vocab_size=4096, max_position_embeddings=512, num_hidden_layers=4)
    step, (batch,) = step_of(model), token_batches(1, 4, 512)
    if layout == "packed":
        batch["position_ids"] = (torch.arange(512) % 200).expand(4, -1)
    if layout == "long prompts":
        batch["labels"][:, :300] = -100
    step(batch)
    with LiveBytes() as training:
        step(batch)
    with LiveBytes() as checking:
        assert step.check(batch).status == "passed", step.last_check
    assert checking.peak <= 1.01 * training.peak
    assert checking.largest <= max(training.largest, 256 * 4096 * 4)  # the logits of the two samples


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_the_plain_model_holds_neither_a_whole_gradient_nor_casts_of_the_weights(precision, monkeypatch):
    monkeypatch.setattr("accel_ext.step.guard.plain_memory._SLICE", 1 << 15)
    model = tiny_lm(vocab_size=2048, hidden_size=256, intermediate_size=256, tie_word_embeddings=True)
    step, (batch,) = step_of(model, precision=precision), token_batches(1, 1, 4)
    step(batch)
    live, plain = LiveBytes(), Trial.plain

    def counted(*args):
        with live:
            return plain(*args)

    monkeypatch.setattr(Trial, "plain", counted)
    assert step.check(batch).status == "passed", step.last_check
    assert 0 < live.peak < model.lm_head.weight.nbytes / 2


@pytest.mark.parametrize("seed", range(24))
def test_the_shortened_sample_has_the_samples_loss(seed):
    draws, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    model, batch = tiny_lm(initializer_range=0.1), batch_of(kind, seed, lengths=draws.choices(range(20, 64), k=4))
    if seed % 4 == 0:  # two packed rows
        positions = torch.stack([torch.arange(60) % draws.randrange(5, 50) for _ in range(2)])
        batch = token_batches(1, 2, 60, seed=seed)[0] | {"position_ids": positions}
    few = sample.with_few_labels(batch)
    short = sample.cut(few, sample.needed_tokens(few))
    assert 0 < (few["labels"] != -100).sum() <= 64 and short["labels"].numel() < batch["labels"].numel()
    assert_same(own_loss(model, short), own_loss(model, few), 1e-5)


def test_checks_come_at_growing_intervals_and_after_changes():
    def due_updates(change_from):
        schedule, found = Schedule(), []
        for schedule.updates in range(5000):
            if schedule.updates >= change_from:
                schedule.note_change("a weight")
            if schedule.is_due(window_is_open=False):
                found.append(schedule.updates)
                schedule.note_check(may_do_better=False)
        return found

    assert due_updates(5000) == [0, 30, 1200, 3200]
    assert due_updates(4990)[4:] == [4990, 4991, 4993, 4997]


def test_a_change_to_the_model_brings_a_check():
    model = tiny_lm()
    step, batches = step_of(model), token_batches(4)
    [step(batch) for batch in batches[:3]]
    assert step.last_check.update == 0
    model.model.layers[0].self_attn.scaling = 0.5
    step(batches[3])
    assert (step.last_check.update, step.last_check.status) == (3, "passed")
