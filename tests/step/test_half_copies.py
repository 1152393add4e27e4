"""Linear layers run on half copies that are made once per update, with the results of autocast's own casts."""

from types import SimpleNamespace

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, families
from accel_ext.step import half_copies
from tests.support import CAPTURE, EAGER, MODES, accelerator_on, assert_same, tiny_lm, token_batches


def make_step(model, accumulation, mode=EAGER, device="cpu", precision="bf16"):
    accelerator = accelerator_on(device, precision, gradient_accumulation_steps=accumulation)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
    return accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, optimizer), **mode)


@pytest.fixture
def with_and_without(monkeypatch):
    def run(train):
        ours = train()
        with monkeypatch.context() as patch:
            patch.setattr(families, "_LINEAR_LAYERS", ())
            return ours, train()

    return run


class WeightCasts(TorchDispatchMode):
    """Counts how often one weight is read into half."""

    def __init__(self, weight):
        super().__init__()
        self.address, self.count = weight.data_ptr(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        sources = {"_to_copy": args[:1], "_foreach_copy_": args and args[-1]}.get(func.overloadpacket.__name__, [])
        self.count += sum(source.data_ptr() == self.address for source in sources)
        return func(*args, **(kwargs or {}))


def casts_in_one_update(model, accumulation, weight_of):
    step, batches = make_step(model, accumulation), token_batches(accumulation)
    for batch in batches:
        step(batch)
    with WeightCasts(weight_of(model)) as casts:
        for batch in batches:
            step(batch)
    return casts.count


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def last_matrix(model):
    return [p for p in model.parameters() if p.requires_grad and p.ndim == 2][-1]


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("make", [tiny_lm, lambda: tiny_lm("gpt2"), lambda: with_lora(tiny_lm())])
def test_a_weight_is_cast_once_per_update(make, accumulation):
    assert casts_in_one_update(make(), accumulation, last_matrix) == 1


def test_checkpointing_keeps_no_copies():
    model = tiny_lm()
    enable_activation_checkpointing(model)
    assert casts_in_one_update(model, 2, last_matrix) == 2


@pytest.mark.filterwarnings("ignore:causal_lm_loss falls back")
@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_known_family_trains_to_the_same_bits(family, with_and_without):
    def train():
        model = tiny_lm("gemma3_text" if family == "gemma3" else family)
        step = make_step(model, 2)
        for batch in token_batches(4):
            step(batch)
        return model

    assert_same(*with_and_without(train))
    assert casts_in_one_update(tiny_lm("gemma3_text" if family == "gemma3" else family), 2, last_matrix) == 1


def halve(model):
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(0.5)


def halve_through_data(model):
    model.model.layers[0].mlp.up_proj.weight.data.mul_(0.5)


def prune_in_a_hook(model):
    def hook(module, _):
        module.up_proj.weight.data[::2] = 0

    model.model.layers[0].mlp.register_forward_pre_hook(hook)


def prune_in_a_replaced_forward(model):
    mlp = model.model.layers[0].mlp

    def forward(hidden):
        mlp.up_proj.weight.data[::2] = 0
        return type(mlp).forward(mlp, hidden)

    mlp.forward = forward


def test_a_hook_on_every_module_turns_the_copies_off():
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        assert casts_in_one_update(tiny_lm(), 3, last_matrix) == 3


EDITS = {  # the edit, and the call before which it is made; windows are three calls long
    "in mid-window": (halve, 7),
    "loaded in mid-window": (lambda model: model.load_state_dict(tiny_lm(seed=1).state_dict()), 7),
    "through .data between updates": (halve_through_data, 6),
    "in a forward hook": (prune_in_a_hook, 7),
    "gradient hook": (lambda model: model.model.layers[0].mlp.up_proj.weight.register_hook(torch.neg), 7),
    "frozen": (lambda model: model.model.layers[0].requires_grad_(False), 7),
}


@pytest.mark.filterwarnings("error:Weights were written")
@pytest.mark.parametrize("mode", [EAGER, CAPTURE], ids=["eager", "capture"])
@pytest.mark.parametrize("edit", EDITS)
def test_edits_are_followed(edit, mode, with_and_without, device):
    def train():
        model = tiny_lm()
        step = make_step(model, 3, mode, device)
        for index, batch in enumerate(token_batches(12, device=device)):
            if index == EDITS[edit][1]:
                EDITS[edit][0](model)
            step(batch)
        return model

    assert_same(*with_and_without(train), 0 if device == "cpu" else 1e-2)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_write_through_data_in_mid_window_is_reported_and_then_followed(mode):
    model, batch = tiny_lm(), token_batches(1)[0]
    step = make_step(model, 3, mode)
    step(batch)
    halve_through_data(model)
    step(batch)
    with pytest.warns(UserWarning, match=r"through \.data in the middle"):
        step(batch)
    before = step(batch).loss
    halve_through_data(model)
    assert step(batch).loss != before


def test_a_replaced_forward_turns_the_copies_off(with_and_without):
    def train():
        model = tiny_lm()
        prune_in_a_replaced_forward(model)
        step = make_step(model, 1)
        for batch in token_batches(3):
            step(batch)
        return model

    assert_same(*with_and_without(train))


def test_a_layer_on_another_device_is_left_to_autocast():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta"))
    window = SimpleNamespace(total=torch.zeros(()), buffer_of=torch.zeros_like, accumulates=True, calls=0)
    copies = half_copies.HalfCopies(window, torch.bfloat16)
    copies.survey(list(model.modules()), list(model))
    copies.before_micro_batch()
    assert {module for module, _, _ in copies.swaps()} == {model[0]} and not copies.went_stale()


@pytest.mark.parametrize("mode", [EAGER, CAPTURE], ids=["eager", "capture"])
@pytest.mark.parametrize("layer", ["model.layers.0.mlp.up_proj", "lm_head"])
def test_a_retry_after_running_out_of_memory_for_the_copies_trains_the_same(layer, mode, monkeypatch):
    expected, model, batches = tiny_lm(), tiny_lm(), token_batches(5)
    step = make_step(expected, 1, mode)
    for batch in batches:
        step(batch)
    step, copy = make_step(model, 1, mode), half_copies.HalfCopies._copy

    def copy_or_fail(copies, master):
        if master is model.get_submodule(layer).weight:
            raise torch.OutOfMemoryError
        return copy(copies, master)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(half_copies.HalfCopies, "_copy", copy_or_fail)
        step(batches[0])
    for batch in batches:
        step(batch)
    assert_same(model, expected)


def test_evaluating_makes_no_copies():
    model = tiny_lm()
    step = make_step(model, 1, MODES["compile"])
    step.evaluate(token_batches(1)[0])
    assert step._micro_batch.copies.get(last_matrix(model)) is None
