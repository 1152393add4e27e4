from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from accel_ext import PrecisionPolicy, trainers
from tests.support import assert_same, tiny_lm
from tests.trainers.support import examples, llama, logs, lora, trainer_of

ADAMW = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 2}


def half():
    return llama().bfloat16()


def frozen_embeddings():
    model = half()
    model.get_input_embeddings().requires_grad_(False)
    return model


COMPACT = {"precision_policy": PrecisionPolicy(master_weights="compact"), "args": {"bf16": True}}
SET_UPS = {
    "dropout": {"model": lambda: tiny_lm("gpt2", resid_pdrop=0.1), "args": {"neftune_noise_alpha": 5.0}},
    "half weights": {"model": half, "args": {"bf16": True}, "capture": True},
    "fp16": {"args": {"fp16": True}},
    "frozen embeddings": {"model": frozen_embeddings, "args": {"bf16": True}},
    "compact": {"model": half, **COMPACT},
    "8-bit moments": {"precision_policy": PrecisionPolicy(moments="int8")},
    "LoRA": {"model": lambda: lora().bfloat16(), "args": {"bf16": True}},
}


def masters(trainer):
    """As the last checkpoint has them."""
    (path,) = Path(trainer.args.output_dir, "checkpoint-6").glob("*.safetensors")
    return {name: value.float() for name, value in safetensors.torch.load_file(path).items()}


def train(kind, folder, checkpoint=None, args=(), **keywords):
    trainer = trainer_of(kind, folder, args=ADAMW | dict(args), **keywords)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


@pytest.mark.parametrize("name", SET_UPS)
def test_resume_is_exact_and_the_saved_model_is_whole(tmp_path, name):
    whole = train(trainers.Trainer, tmp_path / "whole", **SET_UPS[name])
    resumed = train(trainers.Trainer, tmp_path / "resumed", tmp_path / "whole/checkpoint-2", **SET_UPS[name])
    assert_same(masters(resumed), masters(whole))
    assert logs(resumed)[:-1] == logs(whole)[:-1] and resumed.step is not None

    whole.save_model(tmp_path / "model")
    if name == "LoRA":
        loaded = peft.PeftModel.from_pretrained(half(), tmp_path / "model").bfloat16()
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        last = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-6")
        assert_same({key: last.get_parameter(key).data for key in masters(whole)}, masters(whole))
    assert_same(loaded, whole.model)
    assert any((value != value.bfloat16()).any() for value in masters(whole).values())
    assert torch.load(tmp_path / "whole/checkpoint-2/training_args.bin", weights_only=False).logging_nan_inf_filter


@pytest.mark.parametrize("first", ["ours", "stock", "compact", "8-bit moments"])
def test_a_checkpoint_of_one_class_resumes_in_the_other(tmp_path, first):
    kinds = [transformers.Trainer, trainers.Trainer][:: 1 if first == "stock" else -1]
    whole = train(kinds[0], tmp_path / "whole", **SET_UPS.get(first, {}))
    resumed = train(kinds[1], tmp_path / "resumed", tmp_path / "whole/checkpoint-4")
    for found, expected in zip(logs(resumed)[:-1], logs(whole)[:-1], strict=True):
        assert found == pytest.approx(expected, rel=1e-2 if first in SET_UPS else 1e-4)
    assert_same(masters(resumed), masters(whole), 1e-3 if first in SET_UPS else 1e-4)
    state = torch.load(tmp_path / "whole/checkpoint-4/optimizer.pt")["state"]
    assert first == "8-bit moments" or state[0].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("model", [llama, lora])
def test_the_best_model_comes_back_with_whole_masters(tmp_path, model):
    args = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    args |= {"metric_for_best_model": "loss", "bf16": True}
    trainer = train(trainers.Trainer, tmp_path, model=model, eval_dataset=examples(), **COMPACT | {"args": args})
    trainer.save_model(tmp_path / "best")
    (found,), (expected,) = ((tmp_path / name).glob("*.safetensors") for name in ("best", "checkpoint-2"))
    assert trainer.state.best_global_step == 2 and found.read_bytes() == expected.read_bytes()
