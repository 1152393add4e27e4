"""The last block's MLP runs only where a label is predicted, unless something could tell."""

import peft
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, unpad
from accel_ext.causal_lm.model.calling import inspect_model
from tests.causal_lm.unpadding.test_unpad import assert_same_loss
from tests.support import VOCABULARY, tiny_lm


def short_replies(device="cpu"):
    ids = torch.randint(VOCABULARY, (2, 64), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(64, device=device) < 58, -100)}


def share_of_tokens(model, batch):
    """The last MLP's products over the first's."""
    unpadded = unpad(model, batch)
    with FlopCounterMode(display=False) as counter:
        causal_lm_loss(model, unpadded)
    first, last = (sum(n.values()) for name, n in counter.get_flop_counts().items() if name.endswith(".mlp"))
    return last / first


@pytest.mark.parametrize("checkpointed", [False, True])
def test_it_skips_the_prompt(checkpointed, device):
    model, batch = tiny_lm(initializer_range=0.1).to(device), short_replies(device)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if checkpointed:
        enable_activation_checkpointing(model)
    assert_same_loss(model, batch)
    assert share_of_tokens(model, batch) == 1 / 8


def test_a_hook_gets_every_output():
    model, seen = tiny_lm(), []
    model.model.layers[-1].register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    assert_same_loss(model, short_replies())
    assert torch.equal(seen[0], seen[1])


def test_activated_lora_gets_whole_rows():
    batch = short_replies()
    settings = {"target_modules": ["up_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(alora_invocation_tokens=batch["input_ids"][0, 59:61].tolist(), **settings)
    assert_same_loss(peft.get_peft_model(tiny_lm(initializer_range=0.1), config), batch)


def test_it_is_left_alone_when_attention_comes_after_it():
    model = tiny_lm(num_hidden_layers=3)
    model.model.layers[2] = model.model.layers[0]  # The first block runs again at the end.
    assert inspect_model(model).capabilities.last_mlp is None
    assert_same_loss(model, short_replies())
