"""What a script finds in its model, its logs and its files is what the stock trainer would leave there."""

import contextlib
import copy

import pytest
import torch
import transformers
from transformers.optimization import Adafactor, AdafactorSchedule
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from accel_ext import PrecisionPolicy, trainers
from tests.support import assert_same
from tests.trainers.support import assert_same_run, compare, examples, llama, logs, lora, on, trainer_of

SHORT = {"max_steps": 2}


def test_an_optimizer_that_runs_in_gradient_hooks(tmp_path):
    def run(kind):
        def update(weight):
            weight.data -= 0.1 * weight.grad
            weight.grad = None

        model, optimizer = llama(), LayerWiseDummyOptimizer()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)
        trainer = trainer_of(kind, tmp_path, lambda: model, SHORT, optimizers=(optimizer, None))
        trainer.train()
        return trainer

    with pytest.warns(UserWarning, match="own loop"):
        assert_same_run(run(trainers.Trainer), run(transformers.Trainer))


@pytest.mark.filterwarnings("ignore:accel_ext")
def test_a_schedule_that_reads_the_gradients(tmp_path):
    def run(kind):
        optimizer = Adafactor((model := llama()).parameters(), lr=None)
        trainer = trainer_of(kind, tmp_path, lambda: model, SHORT, optimizers=(optimizer, AdafactorSchedule(optimizer)))
        trainer.train()
        return trainer

    assert_same_run(ours := run(trainers.Trainer), run(transformers.Trainer))
    assert logs(ours)[1]["learning_rate"] > 0


def frozen_embedding(dtype=torch.float32):
    model = llama().to(dtype)
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    return model


@pytest.mark.filterwarnings("ignore:accel_ext")
@pytest.mark.parametrize(
    ("args", "policy"),
    [({}, None), ({"fp16": True}, None), ({"bf16": True}, PrecisionPolicy(master_weights="compact"))],
)
def test_a_half_model_comes_back_in_half_and_a_second_run_goes_on_from_its_masters(tmp_path, args, policy):
    seen, args = (
        [],
        SHORT | args | {"optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 2},
    )
    callbacks = [on("on_train_begin", lambda model: seen.append(copy.deepcopy(model.state_dict())))]
    trainer = trainer_of(
        trainers.Trainer,
        tmp_path,
        lambda: frozen_embedding(torch.bfloat16),
        args,
        callbacks=callbacks,
        precision_policy=policy,
    )
    trainer.train()
    masters = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert (masters.lm_head.weight != masters.lm_head.weight.bfloat16()).any()
    trainer.save_model(tmp_path / "final")
    final, expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final"), copy.deepcopy(masters)
    assert_same(final, expected.bfloat16())
    assert_same(trainer.model, final)
    assert_same(final.model.layers[0], frozen_embedding(torch.bfloat16).model.layers[0])
    assert trainer.evaluate(examples())["eval_loss"] < 6
    trainer.train()
    assert_same(seen[1]["lm_head.weight"], masters.lm_head.weight)
    assert trainer.model.lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_what_was_never_trained_is_saved_bit_for_bit(tmp_path, is_interrupted):
    def after_saving(model):
        assert model.model.embed_tokens.weight.dtype == torch.bfloat16
        if is_interrupted:
            raise KeyboardInterrupt

    args = SHORT | {"bf16": True, "save_strategy": "steps", "save_steps": 2}
    trainer = trainer_of(trainers.Trainer, tmp_path, frozen_embedding, args, callbacks=[on("on_save", after_saving)])
    with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
        trainer.train()
    trainer.save_model(tmp_path / "final")
    saved = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("checkpoint-2", "final"))
    for model in (trainer.model, *saved):
        assert_same(model.model.embed_tokens, llama().model.embed_tokens)
        assert_same(model.model.layers[0], llama().model.layers[0])


@pytest.mark.filterwarnings("error:.*start from the rounded")
def test_a_weight_that_a_callback_unfreezes_has_all_its_bits(tmp_path):
    seen = []
    thaw = on("on_step_begin", lambda model: model.model.embed_tokens.requires_grad_(True))
    look = on("on_substep_end", lambda model: seen.append(copy.deepcopy(model.model.embed_tokens)))
    trainer = trainer_of(
        trainers.Trainer, tmp_path, frozen_embedding, {"max_steps": 1, "bf16": True}, callbacks=[thaw, look]
    )
    with pytest.warns(UserWarning, match="own loop"):
        trainer.train()
    assert_same(seen[0], llama().model.embed_tokens)


def test_a_callback_may_merge_an_adapter_to_sample_from_it(tmp_path):
    def sample(model):
        model.merge_adapter()
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, do_sample=False)
        model.unmerge_adapter()

    def run(*callbacks):
        trainer = trainer_of(
            trainers.Trainer, tmp_path, lora, {"max_steps": 3, "bf16": True}, callbacks=list(callbacks)
        )
        trainer.train()
        return trainer.model

    assert_same(run(on("on_step_end", sample)), run())


def test_a_hook_that_a_callback_puts_on_the_head(tmp_path):
    def add(model):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits / logits.std())

    compare(tmp_path, args={"max_steps": 3}, fresh=lambda: {"callbacks": [on("on_step_end", add)]})


@pytest.mark.parametrize("state", [None, '{"global_st'])
def test_resuming_passes_over_a_half_written_checkpoint(tmp_path, state):
    args = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    (whole := trainer_of(trainers.Trainer, tmp_path, args=args)).train()
    last = tmp_path / "checkpoint-3"
    (last / "model.safetensors").write_bytes(b"\0" * 9)
    (last / "trainer_state.json").write_text(state) if state else (last / "trainer_state.json").unlink()
    (resumed := trainer_of(trainers.Trainer, tmp_path, args=args)).train(resume_from_checkpoint=True)
    assert_same(resumed.model, whole.model)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trainer_of(trainers.Trainer, tmp_path / "empty").train(True)


def test_a_callback_may_copy_the_model_and_load_its_own_state(tmp_path):
    def swap(model):
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        (twin := copy.deepcopy(model)).state_dict()
        twin.model.embed_tokens.weight.data.zero_()
        assert not twin.state_dict()["model.embed_tokens.weight"].any()

    args, callbacks = SHORT | {"bf16": True}, [on("on_step_end", swap)]
    (trainer := trainer_of(trainers.Trainer, tmp_path, frozen_embedding, args, callbacks=callbacks)).train()
    assert_same(trainer.model.model.embed_tokens, llama().model.embed_tokens)


@pytest.mark.filterwarnings("ignore:accel_ext")
def test_weights_that_are_loaded_between_two_runs_replace_the_masters(tmp_path):
    seen = []
    callbacks = [on("on_train_begin", lambda model: seen.append(copy.deepcopy(model.state_dict())))]
    args = SHORT | {"learning_rate": 1e-4}
    trainer = trainer_of(trainers.Trainer, tmp_path, lambda: llama().bfloat16(), args, callbacks=callbacks)
    trainer.train()
    trainer.model.load_state_dict(llama().state_dict())
    trainer.train()
    assert_same(*seen)
