"""Each fast path is broken in turn. The run must say so once, and end with the plain model's weights."""

import contextlib
import warnings

import pytest
import torch
from accelerate.utils import TorchDynamoPlugin

from accel_ext.causal_lm import causal_lm_loss, token_logprobs, unpad
from tests.capture.test_replay_check import Network
from tests.causal_lm.unpadding.test_unpad import batch_of
from tests.check import faults
from tests.support import (
    EAGER,
    MODES,
    accelerator_on,
    assert_same,
    mse,
    own_loss,
    plain_loop,
    regression_batches,
    tiny_lm,
    token_batches,
)

PROFILES = {
    "eager": {"backend": "eager"},
    "compile": {"backend": "inductor"},
    "capture": {"backend": "cudagraphs"},
    "both": {"backend": "inductor", "mode": "reduce-overhead"},
}


def llama(device="cpu", **changes):
    return tiny_lm(initializer_range=0.1, **changes).to(device)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def padded(count, device="cpu"):
    """They have the same number of labels, so a plain loop's mean over micro-batches is the step's."""
    return [batch_of("right", seed, device, lengths=[12, 5, 29, 17]) for seed in range(count)]


def step_of(model, mode, precision="no", accumulation=1, loss_fn=causal_lm_loss, **options):
    """The mode comes from the profile, so nothing is required."""
    profile = TorchDynamoPlugin(**PROFILES[mode], use_regional_compilation=True)
    accelerator = accelerator_on(
        model.device.type, precision, dynamo_plugin=profile, gradient_accumulation_steps=accumulation
    )
    torch.backends.cuda.matmul.allow_tf32 = False
    return accelerator.make_step(loss_fn, *accelerator.prepare(model, sgd(model)), **options)


def plain(batches, precision="no", accumulation=1, device="cpu"):
    reference = llama(device)
    plain_loop(own_loss, reference, sgd(reference), batches, None, precision, accumulation=accumulation)
    return reference


@contextlib.contextmanager
def told_once(words):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        yield
    lines = [str(warning.message) for warning in told if "The step" in str(warning.message).replace("the s", "The s")]
    assert len(lines) == 1 and words in lines[0], lines


@pytest.mark.parametrize(
    ("fault", "mode", "precision", "dropped"),
    [
        (faults.attention_that_leaks, "eager", "no", "unpadding"),
        (faults.attention_that_leaks, "both", "no", "unpadding"),
        (faults.attention_that_leaks, "eager", "bf16", "unpadding"),
        (faults.wrong_scale_in_the_head, "capture", "no", "the chunked head"),
        (faults.wrong_scale_in_the_head, "eager", "bf16", "the chunked head"),
        (faults.wrong_scale_in_the_head, "eager", "fp16", "the chunked head"),
        (faults.gradient_added_twice, "eager", "no", "direct gradients"),
        (faults.gradient_added_twice, "both", "no", "direct gradients"),
        (faults.old_gradient_left_in, "compile", "no", "direct gradients"),
        (faults.wrong_compiled_kernel, "both", "no", "compilation"),
        (faults.kernel_that_raises, "eager", "no", "unpadding"),
        (faults.backward_kernel_that_raises, "capture", "no", "unpadding"),
        (faults.unpadding_that_raises, "eager", "no", "unpadding"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_fault_from_the_start(fault, mode, precision, dropped, monkeypatch, device):
    batches, model = padded(5, device), llama(device)
    reference, step = plain(batches, precision, device=device), step_of(model, mode, precision)
    fault(monkeypatch)
    with told_once(f"without {dropped},"):
        for batch in batches:
            step(batch)
    assert step.last_check.dropped == (dropped,) and f"Dropped {dropped}: " in step.explain()
    assert (step.stats.replays > 0) == (mode in ("capture", "both"))
    assert_same(model, reference, {"no": 1e-5, "fp16": 1e-3, "bf16": 5e-3}[precision])


def test_a_wrong_mask_on_full_rows(monkeypatch):
    batches, model = token_batches(3, 4, 48), llama()
    reference, step = plain(batches), step_of(model, "eager")
    faults.mask_that_hides_nothing(monkeypatch)
    with told_once("without static attention masks,"):
        [step(batch) for batch in batches]
    assert_same(model, reference, 1e-5)


def test_two_faults_at_once(monkeypatch):
    batches, model = padded(3), llama()
    reference, step = plain(batches), step_of(model, "eager")
    faults.attention_that_leaks(monkeypatch)
    faults.wrong_scale_in_the_head(monkeypatch, 1.01)
    with told_once("without unpadding and the chunked head,"):
        [step(batch) for batch in batches]
    assert_same(model, reference, 1e-5)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("fault", [faults.value_baked_into_a_graph, faults.replay_that_raises])
def test_a_fault_in_a_graph(fault, accumulation, monkeypatch, device):
    batches, model = padded(9, device), llama(device)
    reference, step = plain(batches, "no", accumulation, device), step_of(model, "capture", "no", accumulation)
    fault(monkeypatch, step)
    with told_once("graph capture"):
        [step(batch) for batch in batches]
    assert step.last_check.dropped == ("graph capture",) and "Capture: off" in step.explain()
    assert_same(model, reference, 1e-5)


@pytest.mark.parametrize("start", [3, 5])
@pytest.mark.parametrize("fault", [faults.kernel_that_raises, faults.backward_kernel_that_raises])
def test_a_kernel_that_begins_to_raise_between_two_checks(fault, start, monkeypatch, device):
    batches, model = padded(9, device), llama(device)
    reference, step = plain(batches, "no", 3, device), step_of(model, "eager", "no", 3)
    [step(batch) for batch in batches[:start]]
    fault(monkeypatch)
    with told_once("it raised RuntimeError: no kernel image"):
        outputs = [step(batch) for batch in batches[start:]]
    assert sum(output.updated for output in outputs) == 2
    assert_same(model, reference, 1e-5)


def test_a_window_that_is_done_again_draws_the_same_dropout(monkeypatch):
    def train(breaks):
        model = llama(attention_dropout=0.2)
        step = step_of(model, "eager", "no", 3, prepare_batch=lambda model, batch: batch)
        for index, batch in enumerate(padded(6)):
            if breaks and index == 5:
                monkeypatch.setattr("accel_ext.optim.buffers.products.ProductSink.add", faults._refuse)
            step(batch)
        return {**model.state_dict(), "draw": torch.rand(3)}

    expected = train(breaks=False)
    with told_once("without direct gradients"):
        assert_same(train(breaks=True), expected, 1e-5)


def test_a_window_that_the_user_has_edited_is_not_done_again(monkeypatch):
    batches, model = padded(2), llama()
    step = step_of(model, "eager", "no", 3)
    step(batches[0])
    model.lm_head.weight.grad.mul_(2)
    faults.backward_kernel_that_raises(monkeypatch)
    with pytest.warns(match="without unpadding"), pytest.raises(RuntimeError, match="no kernel image") as raised:
        step(batches[1])
    assert "were discarded" in raised.value.__notes__[0] and not step.in_window


def test_a_window_whose_loss_has_read_other_values_is_not_done_again(monkeypatch):
    weight, batches = torch.ones(()), padded(2)

    def loss_fn(model, batch):
        return weight * causal_lm_loss(model, batch).loss

    step = step_of(llama(), "eager", "no", 3, loss_fn, prepare_batch=unpad)
    step(batches[0])
    weight.fill_(2)
    faults.backward_kernel_that_raises(monkeypatch)
    with pytest.warns(match="without unpadding"), pytest.raises(RuntimeError, match="no kernel image"):
        step(batches[1])


def test_a_fault_is_found_behind_random_numbers_and_batches_with_no_labels(monkeypatch):
    def loss_fn(model, batch):
        return causal_lm_loss(model, batch).loss * (1 + torch.rand(()))

    step, (batch,) = step_of(llama(), "eager", loss_fn=loss_fn, prepare_batch=unpad), padded(1)
    faults.attention_that_leaks(monkeypatch)
    for _ in range(6):
        step({**batch, "labels": torch.full_like(batch["labels"], -100)})
    with told_once("without unpadding"):
        step(batch)


def test_a_loss_of_the_users_is_checked_once_it_is_seen_to_use_a_fast_path(monkeypatch):
    def loss_fn(model, batch):
        return -token_logprobs(model, batch).sum() / (batch["labels"][:, 1:] != -100).sum()

    batches, model = token_batches(3, 4, 48), llama()
    reference, step = plain(batches), step_of(model, "eager", loss_fn=loss_fn)
    faults.wrong_scale_in_the_head(monkeypatch)
    with told_once("without the chunked head"):
        [step(batch) for batch in batches]
    assert_same(model, reference, 1e-5)


def test_a_prepare_batch_of_the_users_still_applies_when_its_unpadding_is_dropped(monkeypatch):
    def reversed_ids(batch):
        return {**batch, "input_ids": 127 - batch["input_ids"]}

    batches, model = padded(3), llama()
    reference = plain(list(map(reversed_ids, batches)))
    step = step_of(model, "eager", prepare_batch=lambda model, batch: unpad(model, reversed_ids(batch)))
    faults.attention_that_leaks(monkeypatch)
    with told_once("without unpadding"):
        [step(batch) for batch in batches]
    assert_same(model, reference, 1e-5)


def test_a_path_that_the_first_batches_do_not_take_is_checked_when_one_does(monkeypatch):
    full = [batch_of("no mask", seed, lengths=[16] * 4) | token_batches(1, 4, 16, seed=seed)[0] for seed in range(3)]
    batches, model = [*full, *(batch_of("right", seed, lengths=[12, 5, 30, 17]) for seed in range(3))], llama()
    reference, step = plain(batches, accumulation=2), step_of(model, "eager", accumulation=2)
    faults.attention_that_leaks(monkeypatch)
    with told_once("without unpadding"):
        [step(batch) for batch in batches[:4]]
    assert (step.last_check.update, step.last_check.status) == (1, "fell back")  # in the middle of a window
    [step(batch) for batch in batches[4:]]
    assert_same(model, reference, 1e-5)


def test_an_evaluation_goes_on_without_a_kernel_that_raises(monkeypatch):
    (batch,), model = padded(1), llama()
    step = step_of(model, "eager")
    faults.kernel_that_raises(monkeypatch)
    with told_once("without unpadding"):
        assert_same(step.evaluate(batch).loss, own_loss(model, batch).detach(), 1e-5)


def test_a_buffer_that_the_compiler_reads_after_it_was_written():
    """This fault is torch's own: backward computes `seen + 1` again, from the new value."""

    def train(mode):
        model = Network()
        accelerator = accelerator_on()
        step = accelerator.make_step(mse, *accelerator.prepare(model, sgd(model)), **mode)
        [step(batch) for batch in regression_batches(3)]
        return model

    with told_once("without compilation"):
        assert_same(train(MODES["compile"]), train(EAGER), 1e-5)


def test_an_error_in_a_mode_that_was_asked_for_is_raised(monkeypatch):
    model = llama()
    step = step_of(model, "eager", **MODES["compile"])
    step(padded(1)[0])
    monkeypatch.setattr("accel_ext.compile.linear_pass.Rewritten.arguments", faults._refuse)
    with pytest.raises(RuntimeError, match="no kernel image"):
        step(padded(1)[0])
    assert step.last_check.dropped == ()


def test_an_error_in_the_users_data_is_raised_and_drops_nothing():
    batches, model = padded(3), llama()
    step = step_of(model, "eager", "no", 2, **EAGER)
    step(batches[0])
    with pytest.raises(IndexError):
        step({**batches[1], "input_ids": batches[1]["input_ids"] + 1000})
    step(batches[2])
    assert step.last_check.dropped == ()
    assert_same(model, plain(batches[::2], accumulation=2), 1e-5)
