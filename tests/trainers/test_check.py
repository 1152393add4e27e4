"""The check serves the trainers, and set-ups that are common on a GPU train as they do with stock."""

from types import MethodType

import pytest
import torch
import transformers

from accel_ext import trainers
from accel_ext.causal_lm import causal_lm_loss
from tests.check import faults
from tests.support import assert_same, own_loss
from tests.trainers.support import compare, examples, llama, logs, padded


@pytest.mark.parametrize(
    ("fault", "dropped"),
    [(faults.attention_that_leaks, "unpadding"), (faults.gradient_added_twice, "direct gradients")],
)
def test_a_fault_ends_in_the_stock_trainers_run(fault, dropped, tmp_path, monkeypatch):
    fault(monkeypatch)
    ours, _, _ = compare(tmp_path, args={"max_steps": 2, "neftune_noise_alpha": 5})
    assert ours.step.last_check.dropped == (dropped,)


def test_trls_metrics_are_the_same_without_the_chunked_head(tmp_path, monkeypatch):
    import datasets
    import trl

    from tests.data.support import make_tokenizer

    def fresh():
        return {"train_dataset": datasets.Dataset.from_list(examples()), "processing_class": make_tokenizer()}

    softmax_chunk = faults.chunked.softmax_chunk

    def doubles_the_gradient(*args):
        loss, correct, gradient = softmax_chunk(*args)
        return loss, correct, gradient if gradient is None else 2 * gradient

    monkeypatch.setattr(faults.chunked, "softmax_chunk", doubles_the_gradient)
    args = {"max_steps": 2, "bf16": False, "loss_type": "nll"}
    options = {"args": args, "config": trl.SFTConfig, "fresh": fresh, "data_collator": padded}
    ours, _, _ = compare(tmp_path, (trainers.SFTTrainer, trl.SFTTrainer), **options)
    assert ours.step.last_check.dropped == ("the chunked head",) and "entropy" in logs(ours)[0]


def test_a_half_model_on_several_gpus_with_no_launcher(tmp_path, monkeypatch):
    """The trainer wraps it in `nn.DataParallel`, which without a GPU just calls it."""
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    monkeypatch.setattr(torch.nn.DataParallel, "forward", lambda self, **inputs: self.module(**inputs))
    monkeypatch.setattr(transformers.Trainer, "_get_num_items_in_batch", lambda *_: None)
    ours, _, told = compare(tmp_path, model=lambda: llama().bfloat16(), args={"max_steps": 2})
    assert ours.step is None and ours.model.dtype == torch.bfloat16 and "no fp32 masters" in told[0]


def fused_forward(self, input_ids, attention_mask=None, labels=None, skip_logits=None, **kwargs):
    """As Liger's does in training, it reaches neither the head's module nor `loss_function`, and gives no logits."""
    if not (self.training if skip_logits is None else skip_logits):
        return type(self).forward(self, input_ids, attention_mask, labels=labels, **kwargs)
    count = kwargs.pop("num_items_in_batch", None)
    logits = self.model(input_ids, attention_mask).last_hidden_state @ self.lm_head.weight.T
    loss = transformers.loss.loss_utils.ForCausalLMLoss(logits, labels, self.config.vocab_size, count)
    return transformers.modeling_outputs.CausalLMOutputWithPast(loss)


def with_a_fused_loss():
    model = llama()
    model.forward = MethodType(fused_forward, model)
    return model


def test_a_forward_with_a_fused_loss_trains(tmp_path):
    ours, _, (told,) = compare(tmp_path, model=with_a_fused_loss, args={"max_steps": 2})
    assert ours.step is not None and "forward of its own" in told
    batch = padded(examples(4))
    assert_same(causal_lm_loss(with_a_fused_loss(), batch).loss, own_loss(llama(), batch), 1e-5)
