"""Whatever copies or saves a model with compact masters gets the masters, and not their half weights."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from accel_ext import PrecisionError, PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss
from tests.support import EAGER, accelerator_on, assert_same, mlp, mse, regression_batches, tiny_lm, token_batches

COMPACT = PrecisionPolicy(master_weights="compact")


def start(model, loss_fn=mse, policy=COMPACT, weights=None):
    accelerator = accelerator_on("cpu", "bf16", precision_policy=policy)
    optimizer = torch.optim.AdamW(weights or [p for p in model.parameters() if p.requires_grad], 1e-5)
    model, optimizer = accelerator.prepare(model, optimizer)
    return optimizer, accelerator.make_step(loss_fn, model, optimizer, **EAGER)


def by_hand(update):
    def make(model):
        average = copy.deepcopy(model).requires_grad_(False)
        pairs = list(zip(average.parameters(), model.parameters(), strict=True))
        return average, torch.no_grad()(lambda _: [update(*pair) for pair in pairs])

    return make


def from_torch(**options):
    def make(model):
        (average := AveragedModel(model, **options)).update_parameters(model)
        return average.module, average.update_parameters

    return make


AVERAGES = {
    "AveragedModel, with a list function": from_torch(multi_avg_fn=get_ema_multi_avg_fn(0.5)),
    "AveragedModel, with a function": from_torch(avg_fn=lambda old, new, count: (old + new) / 2),
    "lerp_": by_hand(lambda old, new: old.lerp_(new, 0.5)),
    "through data": by_hand(lambda old, new: old.data.mul_(0.5).add_(new.data, alpha=0.5)),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_a_moving_average_is_that_of_the_masters(name):
    _, step = start(model := mlp())
    (average, update), expected = AVERAGES[name](model), mlp().state_dict()
    for batch in regression_batches(4):
        step(batch)
        update(model)
        expected = {key: (expected[key] + master) / 2 for key, master in model.state_dict().items()}
    assert_same(average, expected, 1e-7)
    assert 0 < (expected["0.weight"] - mlp()[0].weight).abs().max() < 1e-4  # far less than bf16 could show


def test_a_state_dict_a_pickle_and_save_pretrained_hold_the_masters(tmp_path):
    model = tiny_lm(tie_word_embeddings=True)
    start(model, causal_lm_loss)
    state, expected = model.state_dict(), tiny_lm(tie_word_embeddings=True)
    assert model.dtype == torch.bfloat16 and state["lm_head.weight"] is state["model.embed_tokens.weight"]
    model.save_pretrained(tmp_path)
    for found in (state, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_same(dict(found) if found is state else found, expected)
    assert_same(pickle.loads(pickle.dumps(model.lm_head)), expected.lm_head)
    assert_same(torch.nn.Parameter(copy.deepcopy(model).lm_head.weight.data)[:], expected.lm_head.weight)


@pytest.mark.parametrize("policy", [COMPACT, PrecisionPolicy(moments="int8")], ids=["compact", "8-bit moments"])
@pytest.mark.parametrize("trains_first", [False, True])
def test_a_group_that_was_added_after_prepare_loads(policy, trains_first):
    def run():
        model = mlp()
        optimizer, step = start(model, policy=policy, weights=list(model[0].parameters()))
        trains_first and step(batches[0])
        optimizer.add_param_group({"params": [*model[1].parameters(), *model[4].parameters()], "lr": 1e-3})
        return model, optimizer, step

    batches = regression_batches(4)
    model, optimizer, step = run()
    for index, batch in enumerate(batches):
        if index == 2:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        step(batch)
    resumed, optimizer, step = run()
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    for batch in batches[2:]:
        step(batch)
    assert_same(resumed, model)


def test_merging_an_adapter_for_a_while_leaves_its_half_base_as_it_was():
    model = peft.get_peft_model(tiny_lm(), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    (_, step), (batch,) = start(model, causal_lm_loss, PrecisionPolicy()), token_batches(1)
    step(batch)
    before, loss = copy.deepcopy(model.state_dict()), model(**batch).loss
    model.merge_adapter()
    assert_same(model(**batch).loss, loss, 2e-2)
    model.unmerge_adapter()
    assert_same(model, dict(before))
    step(batch)
    model.merge_adapter()  # for good, which half precision would mostly round away
    with pytest.raises(PrecisionError, match="something writes to it"):
        step(batch)
