"""A model whose code is changed after capture trains as it would uncaptured."""

import peft
import pytest
import torch

from accel_ext.causal_lm import causal_lm_loss
from tests.support import MODES, accelerator_on, assert_same, tiny_lm, token_batches


def replace_forward(model, monkeypatch):
    layer = model.get_base_model().model.layers[0].mlp
    forward = layer.forward
    layer.forward = lambda x: forward(x) * 30


def replace_the_class_forward(model, monkeypatch):
    kind = type(model.get_base_model().model.layers[0].mlp)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: forward(self, x) * 30)


def merge_one_layer(model, monkeypatch):
    model.get_base_model().model.layers[0].self_attn.v_proj.merge()


@pytest.mark.parametrize("change", [replace_forward, replace_the_class_forward, merge_one_layer])
def test_a_change_after_capture_is_followed(change, device):
    def losses(mode):
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        accelerator, model = accelerator_on(device), peft.get_peft_model(tiny_lm(), config)
        model, optimizer = accelerator.prepare(
            model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        )
        step = accelerator.make_step(causal_lm_loss, model, optimizer, **MODES[mode])
        batches = token_batches(9, device=device)
        before = [step(batch).loss for batch in batches[:5]]
        with pytest.MonkeyPatch.context() as monkeypatch:
            change(model, monkeypatch)
            return [*before, *(step(batch).loss for batch in batches[5:])], step.stats.replays

    (eager, _), (captured, replays) = losses("eager"), losses("capture")
    assert_same(captured, eager, 0 if device == "cpu" else 1e-4)
    assert replays == 5
