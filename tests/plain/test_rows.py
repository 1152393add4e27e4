"""After `unpad`, a loss sees the batch as it came, and the model runs on its real tokens."""

import pickle

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from accel_ext.capture.inputs import layout_of
from accel_ext.causal_lm import causal_lm_loss, sequence_logprobs, token_logprobs, unpad
from tests.causal_lm.test_loss import loss_and_gradients
from tests.causal_lm.unpadding.test_unpad import (
    CARRY_STATE,
    assert_same_loss,
    batch_of,
    logprobs_from_logits,
    make_step,
)
from tests.plain.scenarios import BY_THE_WIDTH, KEEP_THE_PADDING, LOSSES, Ours, Plain, Scenario, assert_plain_result
from tests.support import assert_same, own_loss, tiny_lm


@pytest.mark.parametrize("name", [name for name in LOSSES if LOSSES[name]])
def test_any_arithmetic_on_rows(name):
    def run(api, prepare):
        batch = prepare(model, next(Scenario(loss=name, kind="left").batches()))
        with FlopCounterMode(display=False) as counter:
            result = loss_and_gradients(model, lambda: getattr(x := LOSSES[name](api, model, batch), "loss", x))
        return result, counter.get_total_flops()

    model = tiny_lm(initializer_range=0.1)
    (found, ours), (expected, theirs) = run(Ours, unpad), run(Plain, lambda _, batch: batch)
    assert_same(found, expected, 1e-5)
    assert (ours < 0.7 * theirs) == (name not in KEEP_THE_PADDING)


@pytest.mark.parametrize(
    ("name", "mode"), [("mean of examples", "both"), ("a column", "capture"), *((n, "capture") for n in BY_THE_WIDTH)]
)
def test_rows_share_a_graph_only_if_their_width_makes_no_difference(name, mode, device):
    step = assert_plain_result(Scenario(mode=mode, loss=name, calls=6, device=device))  # widths of 21 and 24
    assert step._graphs.captured_signatures == 1 + (name in BY_THE_WIDTH)


def test_the_check_passes_a_loss_that_divides_by_each_rows_labels():
    def loss_fn(model, batch):
        return -(sequence_logprobs(model, batch) / (batch["labels"] != -100).sum(-1)).mean()

    model, batch = tiny_lm(), batch_of("left")
    for prepare_batch, given in ((lambda m, b: {**unpad(m, b), "more": 1}, batch), (None, unpad(model, batch))):
        step = make_step(model, "eager", loss_fn, prepare_batch=prepare_batch)
        step(given)
        assert step.last_check.status == "passed" and "unpadding" in step._guard.selection.used


def test_an_unpadded_batch_is_the_same_batch_and_survives_a_worker():
    model, batch = tiny_lm(), transformers.BatchEncoding(batch_of("right"))
    unpadded = pickle.loads(pickle.dumps(unpad(model, batch))).to("cpu")
    assert_same(dict(unpadded), dict(batch))
    assert unpadded.labels is unpadded["labels"] and layout_of(unpadded) and not layout_of(batch)


def test_a_second_model_gets_the_rows_if_it_cannot_take_the_joined_row():
    batch = batch_of("left")
    config = transformers.OPTConfig(vocab_size=128, hidden_size=32, ffn_dim=32, num_hidden_layers=1, init_std=0.1)
    config.num_attention_heads = 4
    for other in (tiny_lm("lfm2", **CARRY_STATE["lfm2"]), transformers.OPTForCausalLM(config).eval()):
        assert_same(token_logprobs(other, unpad(tiny_lm(), batch)), logprobs_from_logits(other, batch), 1e-5)


@pytest.mark.parametrize("kind", ["right", "flattened"])
def test_an_impossible_label_spoils_only_its_own_example(kind):
    model, batch = tiny_lm("phi"), batch_of(kind, lengths=[9, 7, 12])
    model.lm_head.bias.data[2] = -torch.inf
    expected = sequence_logprobs(model, batch).detach()
    batch["labels"][0, 5], expected[0] = 2, -torch.inf
    for given in (batch, unpad(model, batch)):
        assert_same(sequence_logprobs(model, given), expected, 1e-5)


@pytest.mark.parametrize("name", ["shift_labels", "num_items_in_batch", "is_causal"])
def test_a_key_that_the_model_honours(name):
    model, batch = tiny_lm(initializer_range=0.1), batch_of("right")
    batch[name] = {"shift_labels": batch["labels"].roll(2, 1), "num_items_in_batch": 200, "is_causal": False}[name]
    expected = loss_and_gradients(model, lambda: own_loss(model, batch))
    assert_same(loss_and_gradients(model, lambda: causal_lm_loss(model, unpad(model, batch)).loss), expected, 1e-5)
    model.zero_grad()
    output = make_step(model, "eager")(batch)
    norm = torch.cat([gradient.flatten() for gradient in expected[1].values()]).norm() / 3
    assert_same((output.loss, output.grad_norm), (expected[0], norm), 1e-5)


@pytest.mark.parametrize("name", ["cu_seq_lens_q", "seq_idx"])
def test_documents_that_only_a_collators_offsets_mark(name, monkeypatch):
    rows = [{"input_ids": list(range(3, 3 + n))} for n in (40, 4, 30)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    model, batch, seen = tiny_lm(), {key: batch[key] for key in ("input_ids", "labels", name)}, []
    attention = type(model.model.layers[0].self_attn)
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *a, **k: seen.append(k.get(name)) or forward(*a, **k))
    assert_same_loss(model, batch)
    assert seen[-1] is batch[name]
    expected = [part.sum() for part in logprobs_from_logits(model, batch)[0].split([40, 4, 30])]
    assert_same(sequence_logprobs(model, batch), torch.stack(expected), 1e-5)


def test_labels_that_are_written_to_in_inference_mode():
    with torch.inference_mode():
        batch = unpad(model := tiny_lm(), batch_of("right"))
        batch["labels"][:, 3:] = -100
        assert causal_lm_loss(model, batch).weight == 8
