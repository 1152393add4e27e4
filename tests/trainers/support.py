"""One script, run with the stock trainer and with ours."""

import os
import warnings
from typing import NamedTuple

import peft
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from accel_ext import trainers
from tests.support import MODES, VOCABULARY, assert_same, tiny_lm

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
transformers.utils.hub.constants.HF_HUB_DISABLE_TELEMETRY = True

USUAL = {
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "optim": "sgd",
    "learning_rate": 0.3,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "disable_tqdm": True,
}
_CLOCKS = ("runtime", "per_second", "preparation_time")


def examples(count=18, seed=0):
    """With the usual batch size, an epoch ends in a short window of one short batch."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for length in torch.randint(6, 40, (count,), generator=generator).tolist():
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * (length // 2) + ids[length // 2 :]})
    return rows


def padded(rows):
    def column(values, filler):
        return pad_sequence(list(map(torch.tensor, values)), batch_first=True, padding_value=filler)

    ids = [row["input_ids"] for row in rows]
    mask = column([[1] * len(row) for row in ids], 0)
    return {"input_ids": column(ids, 0), "attention_mask": mask, "labels": column([r["labels"] for r in rows], -100)}


def llama(**changes):
    """Weights larger than usual make the loss depend on the context."""
    return tiny_lm(initializer_range=0.1, **changes)


def lora_config():
    """Both matrices are random, so that both get gradients. At a larger scale the run would be chaotic."""
    return peft.LoraConfig(r=2, lora_alpha=0.5, target_modules="all-linear", init_lora_weights=False)


def lora():
    return peft.get_peft_model(llama(), lora_config())


def in_mode(mode):
    """The keywords and the arguments. Inductor's kernels would take seconds each to build."""
    return MODES[mode], {"torch_compile_backend": "aot_eager"} if MODES[mode]["compile"] else {}


def trainer_of(kind, folder, model=llama, args=(), config=transformers.TrainingArguments, **keywords):
    arguments = config(str(folder), **USUAL | dict(args))
    if config is transformers.TrainingArguments:
        keywords = {"train_dataset": examples(), "data_collator": padded} | keywords
    return kind(model=model(), args=arguments, **keywords)


def logs(trainer):
    return [{k: v for k, v in line.items() if not k.endswith(_CLOCKS)} for line in trainer.state.log_history]


def assert_same_run(ours, stock):
    assert len(logs(ours)) == len(logs(stock)) > 1
    for found, expected in zip(logs(ours), logs(stock), strict=True):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True), (found, expected)
    assert_same(ours.model, stock.model, 1e-5)


class Pair(NamedTuple):
    ours: object
    stock: object
    told: list[str]


def compare(folder, kinds=(trainers.Trainer, transformers.Trainer), mode="eager", args=(), fresh=dict, **keywords):
    """Train with both classes, and check that the runs are the same. `fresh` makes keywords that have state."""
    uncompiled = {name: value for name, value in dict(args).items() if name != "torch_compile_backend"}
    stock = trainer_of(kinds[1], folder / "stock", args=uncompiled, **keywords, **fresh())
    stock.train()
    modes, backend = in_mode(mode) if mode else ({}, {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = trainer_of(kinds[0], folder / "ours", args=backend | dict(args), **modes, **keywords, **fresh())
        ours.train()
    assert_same_run(ours, stock)
    return Pair(ours, stock, [str(w.message) for w in caught if str(w.message).startswith("accel_ext")])


def with_and_without_the_mixin(body, base=transformers.Trainer):
    """`body` is a class with a user's overrides."""
    return type("Ours", (body, trainers.StepMixin, base), {}), type("Stock", (body, base), {})


def on(event, action):
    """A callback that calls `action(model)`."""
    return type("Callback", (transformers.TrainerCallback,), {event: lambda *_, model, **__: action(model) and None})()
