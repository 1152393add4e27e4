import dataclasses
import math

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

from accel_ext import Accelerator, trainers
from accel_ext.fast_paths import FastPath
from tests.data.support import CHATML, CLEAN_ROWS, chats, make_tokenizer
from tests.quantised import quantised_lm
from tests.support import assert_same, tiny_lm
from tests.trainers.support import compare, logs, lora_config, trainer_of

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")

MARKED = CHATML.replace(
    "{{ m.content }}<|end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}",
)
CHATS = datasets.Dataset.from_list(chats(18))
REPLIES = datasets.Dataset.from_list([{"prompt": m[:1], "completion": m[1:]} for m in CHATS["messages"]])
PAIRS = datasets.Dataset.from_list(
    [{"prompt": row[:12], "chosen": row[12:40], "rejected": row[20:30]} for row in CLEAN_ROWS[:10]]
)


SIZES = {"vocab_size": 384, "max_position_embeddings": 256, "initializer_range": 0.1}


def model(family="llama", **changes):
    return tiny_lm(family, **SIZES, **changes)


def sft(args=(), data=CHATS, **keywords):
    args = {"bf16": False, "max_length": 128, "pad_to_multiple_of": None} | dict(args)
    keywords = {"model": model, "processing_class": make_tokenizer(MARKED), "train_dataset": data} | keywords
    return {"config": trl.SFTConfig, "args": args, **keywords}


def adapter():
    return {"peft_config": lora_config()}


def activated_adapter():
    start = make_tokenizer(MARKED).apply_chat_template(CHATS[0]["messages"], return_dict=False)[:2]
    return {"peft_config": dataclasses.replace(lora_config(), task_type="CAUSAL_LM", alora_invocation_tokens=start)}


CASES = {
    "padded": sft({"eval_strategy": "epoch", "pad_to_multiple_of": "auto"}, eval_dataset=CHATS, mode="capture"),
    "assistant only": sft({"assistant_only_loss": True}, mode="both"),
    "completion only": sft(data=REPLIES),
    "packed": sft({"packing": True, "per_device_train_batch_size": 2}, mode="capture"),
    "wrapped": sft({"packing": True, "packing_strategy": "wrapped", "per_device_train_batch_size": 2}),
    "padding-free": sft({"padding_free": True, "max_length": None, "assistant_only_loss": True}, mode="capture"),
    "activated LoRA": sft({"max_steps": 2}, fresh=activated_adapter),
    "LoRA": sft({"neftune_noise_alpha": 5.0, "max_steps": 3}, fresh=adapter),
}
SFT = (trainers.SFTTrainer, trl.SFTTrainer)


@pytest.mark.parametrize("case", CASES)
def test_sft_is_the_same_run_with_the_same_logs(tmp_path, case):
    ours, _, told = compare(tmp_path, SFT, **CASES[case])
    assert not told and {"entropy", "mean_token_accuracy", "num_tokens"} <= logs(ours)[0].keys()
    assert (ours.step.stats.replays > 0) == ("mode" in CASES[case])


def quantised(dtype=torch.float32):
    pytest.importorskip("bitsandbytes")
    result = quantised_lm(dtype=dtype, sizes=SIZES)
    result.name_or_path = result.config.name_or_path = ""  # or peft would look for it on the Hub
    return result


def test_qlora_is_the_same_run(tmp_path):
    ours, _, told = compare(tmp_path, SFT, **sft({"max_steps": 2}, model=quantised, fresh=adapter))
    assert ours.step is not None and not told


def test_qlora_in_bf16_has_masters_and_resumes_exactly(tmp_path):
    """TRL casts the adapters of a quantised model to bf16."""

    def train(checkpoint=None):
        args = {"max_steps": 2, "bf16": True, "save_strategy": "steps", "save_steps": 1}
        trainer = trainer_of(SFT[0], tmp_path, **sft(args, model=lambda: quantised(torch.bfloat16)), **adapter())
        trainer.train(checkpoint)
        return safetensors.torch.load((tmp_path / "checkpoint-2/adapter_model.safetensors").read_bytes())

    whole = train()
    assert_same(train(str(tmp_path / "checkpoint-1")), whole)
    assert all((weight != weight.bfloat16()).any() for weight in whole.values())


AS_IT_IS = {
    "dft": sft({"loss_type": "dft", "max_steps": 2}),
    "router": sft({"max_steps": 2}, model=lambda: model("mixtral", num_local_experts=4)),
}


@pytest.mark.parametrize("reason", AS_IT_IS)
def test_other_losses_of_trl_run_as_they_are(tmp_path, reason):
    ours, _, (told,) = compare(tmp_path, SFT, **AS_IT_IS[reason])
    assert reason in told and ours.step is not None


class WithTheMixin(trainers.StepMixin, trl.DPOTrainer):
    pass


def reference():
    return {"ref_model": model()}


def moved():
    """While the policy is the reference, every margin is a tie, and a last bit decides the logged accuracy."""

    class Move(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            with torch.no_grad():
                model.lm_head.weight.mul_(1.1)

    return {"callbacks": [Move()]}


def dpo(args=(), **keywords):
    args = {"bf16": False, "per_device_train_batch_size": 2, "num_train_epochs": 1} | dict(args)
    keywords = {"model": model, "processing_class": make_tokenizer(), "train_dataset": PAIRS} | keywords
    return {"config": trl.DPOConfig, "args": args, **keywords}


def test_the_mixin_on_dpo(tmp_path):
    ours, _, (told,) = compare(tmp_path, (WithTheMixin, trl.DPOTrainer), None, fresh=reference, **dpo())
    assert ours.step is not None and "compute_loss" in told


@pytest.mark.parametrize(
    ("fresh", "mode", "args"),
    [
        (reference, None, {"eval_strategy": "epoch", "loss_type": "robust", "label_smoothing": 0.1}),
        (adapter, None, {"loss_type": ["ipo", "sft"], "use_weighting": True, "learning_rate": 0.01}),
        (moved, "compile", {"precompute_ref_log_probs": True, "torch_compile_backend": "inductor"}),
    ],
    ids=["a reference", "LoRA", "precomputed"],
)
def test_dpo_is_the_same_run_with_each_prompt_run_once(tmp_path, fresh, mode, args):
    long = PAIRS.map(lambda pair: {"prompt": "Here is a prompt that both sides share. " + pair["prompt"]})
    keywords = dpo(args, train_dataset=long, eval_dataset=long)
    ours, _, told = compare(tmp_path, (trainers.DPOTrainer, trl.DPOTrainer), mode, fresh=fresh, **keywords)
    assert not told and ours.step.last_check.status == "passed", ours.step.last_check
    assert FastPath.SHARED_PREFIXES in ours.step._guard.selection.used and "Recompile" not in ours.step.explain()


def test_dpos_check_runs_the_plain_model_on_a_few_tokens(tmp_path, monkeypatch):
    trainer = trainer_of(trainers.DPOTrainer, tmp_path, **dpo({"max_steps": 1}), **reference())
    rows, forward = [], F.embedding
    monkeypatch.setattr(F, "embedding", lambda ids, *more: rows.append(len(ids)) or forward(ids, *more))
    trainer.train()
    assert trainer.step.last_check.status == "passed" and max(rows) == 2  # of the batch's four


def test_adopt_takes_a_dpo_trainer_and_its_reference(tmp_path):
    keywords = dpo({"bf16": True, "max_steps": 2}, model=lambda: model().bfloat16(), ref_model=model().bfloat16())
    trainer = trainer_of(trl.DPOTrainer, tmp_path, **keywords)
    Accelerator.adopt(trainer.accelerator)
    trainer.train()
    assert trainer.model.dtype == torch.float32 and logs(trainer)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    with pytest.raises(ValueError, match="before train"):
        Accelerator.adopt(trainer.accelerator)
