import functools
import importlib
import sys
import types

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

from accel_ext import CaptureError, trainers
from tests.support import mlp, regression_batches, tiny_config, tiny_lm
from tests.trainers.support import compare, examples, llama, padded, trainer_of, with_and_without_the_mixin


def mean_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.2)


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return mean_loss(model(**inputs).logits, labels)


class ReadsTheDevice(OwnLoss):
    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs)
        self.log({"seen": loss.item()})
        return loss


class FollowsTheRun(OwnLoss):
    def weight(self):
        return 1 + self.state.global_step

    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs) * self.weight()


def full_rows():
    return [
        {name: values[:6] for name, values in row.items()} | {"labels": row["input_ids"][:6]} for row in examples(32)
    ]


@pytest.mark.parametrize(("body", "mode"), [(FollowsTheRun, "capture"), (ReadsTheDevice, "compile")])
def test_a_subclass_keeps_its_loss(tmp_path, body, mode):
    args = {"gradient_accumulation_steps": 5, "per_device_train_batch_size": 2, "max_steps": 2}
    ours, _, (told,) = compare(tmp_path, with_and_without_the_mixin(body), mode, args, train_dataset=full_rows())
    assert "has a compute_loss of its own" in told
    assert (ours.step.stats.replays > 0, ours.step.stats.compiles > 0) == (mode == "capture", mode == "compile")


def test_a_loss_that_cannot_be_captured_is_an_error(tmp_path):
    with pytest.raises(CaptureError, match="read from the device"), pytest.warns(UserWarning):
        trainer_of(with_and_without_the_mixin(ReadsTheDevice)[0], tmp_path, capture=True).train()


def test_the_rest_of_a_loss_is_not_under_autocast(tmp_path):
    class Products:
        def compute_loss(self, model, inputs, **kwargs):
            logits = model(**inputs).logits
            dtypes.append((logits @ logits.mT).dtype)
            return logits.mean()

    dtypes = []
    with pytest.warns(UserWarning):
        trainer_of(with_and_without_the_mixin(Products)[0], tmp_path, args={"bf16": True, "max_steps": 1}).train()
    assert set(dtypes) == {torch.float32}


def ignoring_the_count():
    def forward(input_ids, attention_mask=None, labels=None, **kwargs):
        return type(model).forward(model, input_ids, attention_mask, labels=labels, use_cache=False)

    model = llama()
    as_the_librarys = types.FunctionType(
        forward.__code__, vars(modeling_llama), None, (None, None), forward.__closure__
    )
    model.forward = functools.wraps(model.forward)(as_the_librarys)
    return model


class PenalisedInTraining(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
        output.loss += output.logits.square().mean() if self.training else 0
        return output


def penalised():
    torch.manual_seed(0)
    return PenalisedInTraining(tiny_config())


def with_a_prompt():
    return peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def with_a_hook():
    model = llama()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    return model


def shifted_now_and_then(rows):
    batch = padded(rows)
    return batch | ({"shift_labels": batch["labels"]} if examples()[3] in rows else {})


def summed_loss(outputs, labels, num_items_in_batch):
    return mean_loss(outputs.logits, labels) * 40 / num_items_in_batch


IN_ORDER = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2}
AS_IT_IS = {
    "compute_loss_func": {"compute_loss_func": summed_loss},
    "label smoothing": {"args": {"label_smoothing_factor": 0.1}},
    "made-up tokens": {"model": ignoring_the_count},
    "forward of its own": {"model": penalised},
    "learnt prompt": {"model": with_a_prompt},
    "forward hook": {"model": with_a_hook},
    "shift_labels": {"data_collator": shifted_now_and_then, "args": IN_ORDER},  # first in the middle of a window
    "more than position_ids": {
        "model": lambda: tiny_lm("lfm2", layer_types=["conv", "full_attention"]),
        "data_collator": transformers.DataCollatorWithFlattening(),
    },
}


@pytest.mark.parametrize("reason", AS_IT_IS)
def test_compute_loss_runs_as_it_is(tmp_path, reason):
    case = AS_IT_IS[reason]
    ours, _, (told,) = compare(tmp_path, **case | {"args": {"max_steps": 2} | case.get("args", {})})
    assert ours.step is not None and reason in told and "\n" not in told


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x, y):
        return (F.mse_loss(self.layers(x), y),)


def classifier():
    torch.manual_seed(0)
    config = tiny_config("bert", hidden_dropout_prob=0.1)
    return transformers.AutoModelForSequenceClassification.from_config(config)


@pytest.mark.parametrize("mode", ["capture", "compile"])
def test_models_of_other_kinds(tmp_path, mode):
    if mode == "capture":
        rows = [{"input_ids": row["input_ids"], "labels": index % 2} for index, row in enumerate(full_rows())]
    else:
        rows = [{name: value[0] for name, value in batch.items()} for batch in regression_batches(16)]
    model = classifier if mode == "capture" else Regression
    ours, _, told = compare(tmp_path, mode=mode, model=model, train_dataset=rows, data_collator=None)
    assert not told and ours.step.stats.replays + ours.step.stats.compiles > 1


def test_an_unusual_optimizer_keeps_the_step(tmp_path):
    ours, _, (told,) = compare(tmp_path, args={"optim": "adafactor", "learning_rate": 1e-4})
    assert ours.step is not None and "Adafactor" in told


class Adversarial:
    """A second pass with the embeddings moved along their gradient, and a penalty with a backward pass of its own."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        weight = model.get_input_embeddings().weight
        self.accelerator.backward(weight.square().mean())
        loss = super().training_step(model, inputs, num_items_in_batch)
        weight.data += (push := 0.1 * weight.grad)
        super().training_step(model, inputs, num_items_in_batch)
        weight.data -= push
        return loss


class OwnBackward:
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := model.train()(**inputs).loss)
        return loss.detach()


class OwnClipping:
    def _clip_grad_norm(self, model):
        self.accelerator.clip_grad_value_(model.parameters(), 0.01)


def test_a_training_step_around_ours_keeps_the_step(tmp_path):
    ours, _, told = compare(tmp_path, with_and_without_the_mixin(Adversarial))
    assert ours.step is not None and not told


class OnlyTheHead:
    def create_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.lm_head.parameters(), 0.1)


class Library(Adversarial, transformers.Trainer):
    pass


NO_STEP = {
    "does not call": with_and_without_the_mixin(OwnBackward),
    "_clip_grad_norm": with_and_without_the_mixin(OwnClipping),
    "exactly the model's": with_and_without_the_mixin(OnlyTheHead),
    "training_step of its own": (type("Ours", (trainers.StepMixin, Library), {}), Library),
}


@pytest.mark.parametrize("reason", NO_STEP)
def test_the_trainers_own_loop_is_the_last_resort(tmp_path, reason):
    ours, _, (told,) = compare(tmp_path, NO_STEP[reason], args={"max_steps": 3})
    assert ours.step is None and reason in told
    with pytest.raises(CaptureError, match=reason):
        trainer_of(NO_STEP[reason][0], tmp_path, capture=True).train()


def test_a_weight_unfrozen_outside_the_optimizer(tmp_path):
    class Thaw(transformers.TrainerCallback):
        def on_epoch_end(self, *_, model, **__):
            model.lm_head.requires_grad_(True)

    def frozen_head():
        model = llama()
        model.lm_head.requires_grad_(False)
        return model

    assert compare(tmp_path, model=frozen_head, callbacks=[Thaw()]).ours.step is None


def test_mistakes_in_the_set_up(tmp_path):
    with pytest.raises(TypeError, match="before the trainer"):
        type("Backwards", (transformers.Trainer, trainers.StepMixin), {})
    with pytest.raises(TypeError, match="compile must be"):
        trainer_of(trainers.Trainer, tmp_path, compile="yes")


def test_trl_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    for name in [name for name in sys.modules if name.startswith("accel_ext.trainers")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr("accel_ext.trainers", trainers)  # so that it is put back
    fresh = importlib.import_module("accel_ext.trainers")
    with pytest.raises(ImportError, match="pip install trl"):
        _ = fresh.SFTTrainer
