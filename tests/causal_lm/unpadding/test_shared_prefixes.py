"""Examples that begin alike run their common start once, and give the result of the padded batch."""

import random

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

from accel_ext.causal_lm import (
    causal_lm_loss,
    enable_activation_checkpointing,
    sequence_logprobs,
    token_logprobs,
    unpad,
)
from accel_ext.causal_lm.unpadding import prefixes
from tests.causal_lm.test_loss import loss_and_gradients, model_of
from tests.causal_lm.unpadding.test_unpad import assert_same_loss, inner_of
from tests.check.test_faults import step_of
from tests.support import MODES, VOCABULARY, accelerator_on, assert_same, own_loss, plain_loop, tiny_lm


def tree_batch(seed, device="cpu", flat=False):
    """Each example goes on from some point of an earlier one. Some are copies, and some are a mere start of another."""
    draw = random.Random(seed)
    rows = [draw.choices(range(3, VOCABULARY), k=24)]
    for _ in range(draw.randint(2, 5)):
        rows.append(draw.choice(rows)[: draw.randint(14, 24)] + draw.choices(range(3, 6), k=draw.randint(0, 6)))
    draw.shuffle(rows)
    ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    places, first = torch.arange(ids.shape[1]).expand_as(ids), torch.tensor([[draw.randint(1, 12)] for _ in rows])
    batch = {"input_ids": ids, "labels": ids.masked_fill((ids == 0) | (places < first), -100)}
    if flat:
        batch = {name: values[ids != 0][None] for name, values in (batch | {"position_ids": places}).items()}
    return {
        name: x.to(device) for name, x in (batch if flat else batch | {"attention_mask": (ids != 0).long()}).items()
    }


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 5}), ("gpt_neox", {})])
def test_any_tree_of_examples_gives_the_padded_result(family, changes, device):
    model = model_of(family, device, initializer_range=0.1, **changes)
    for seed in range(8):
        batch = tree_batch(seed, device, flat=seed % 4 == 0)
        assert "to_all" in assert_same_loss(model, batch)
        ours, theirs = causal_lm_loss(model, unpad(model, batch)), causal_lm_loss(model, batch)
        assert_same(ours.metrics, theirs.metrics)
        assert_same(sequence_logprobs(model, unpad(model, batch)), sequence_logprobs(model, batch), 1e-4)


@pytest.mark.parametrize("kind", ["plain", "checkpointed", "an adapter on the head", "labels of its own"])
def test_each_token_keeps_its_own_weight(kind, device):
    model, batch = tiny_lm(initializer_range=0.1).to(device), tree_batch(1, device)
    if kind == "checkpointed":
        enable_activation_checkpointing(model)
    if kind == "an adapter on the head":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    if kind == "labels of its own":
        batch["labels"][0, 13] = 1
    weights = torch.rand(batch["labels"].shape, device=device)

    def plain():
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].mT
        return (
            -(F.cross_entropy(logits, batch["labels"][:, 1:], reduction="none") * weights[:, 1:]).sum()
            / weights.numel()
        )

    assert "to_all" in assert_same_loss(model, batch)
    ours = loss_and_gradients(model, lambda: (token_logprobs(model, unpad(model, batch)) * weights).mean())
    assert_same(ours, loss_and_gradients(model, plain), 1e-5)


def test_rows_that_share_three_quarters_halve_the_products():
    model, ids = tiny_lm(max_position_embeddings=128), torch.randint(VOCABULARY, (4, 128))

    def products(ids):
        batch = unpad(model, {"input_ids": ids, "labels": ids})
        with FlopCounterMode(display=False) as counter:
            causal_lm_loss(model, batch).loss.backward()
        return sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op))

    causal_lm_loss(model, {"input_ids": ids, "labels": ids})  # the probe
    assert products(torch.cat([ids[:1, :96].expand(4, -1), ids[:, 96:]], dim=1)) <= 0.45 * products(ids)


def test_it_steps_aside_for_noise_and_for_a_router_that_counts_tokens():
    batch, config = tree_batch(1), peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
    for model in (tiny_lm(attention_dropout=0.1), peft.get_peft_model(tiny_lm(), config)):
        assert "to_all" not in inner_of(unpad(model.train(), batch))
        unpadded = unpad(model.eval(), batch)
        assert "to_all" in inner_of(unpadded)
        model.train()  # which the batch was not made for
        found, expected = (torch.manual_seed(0) and causal_lm_loss(model, x).loss for x in (unpadded, batch))
        assert found == expected
    assert "to_all" not in assert_same_loss(model_of("mixtral", "cpu"), batch)


def test_a_step_compiles_once_and_replays(device):
    reference, model = tiny_lm(initializer_range=0.1).to(device), tiny_lm(initializer_range=0.1)
    batches = [tree_batch(seed, device) for seed in (1, 2, 3) * 4]
    plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    accelerator = accelerator_on(device)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, **MODES["both"])
    for batch in batches:
        step(batch)
    assert_same(model, reference, 1e-5)
    assert step.stats.replays >= 6 and step.last_check.status == "passed" and "Recompile" not in step.explain()


def test_the_check_drops_a_wrong_tree(monkeypatch):
    find = prefixes.find
    monkeypatch.setattr(prefixes, "find", lambda ids, positions, ends: find(0 * ids, positions, ends))
    batch = tree_batch(1)
    batch["input_ids"][:, 1] = torch.arange(len(batch["labels"])) + 3
    step = step_of(tiny_lm(initializer_range=0.1), "eager")
    with pytest.warns(UserWarning, match="without shared prefixes,"):
        step(batch)
