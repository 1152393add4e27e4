import numpy as np
import pytest
import torch
import transformers

from accel_ext import trainers
from tests.support import assert_same, tiny_lm
from tests.trainers.support import compare, examples, llama, lora, padded, trainer_of

TWO_EPOCHS_OF_SHORT_WINDOWS = 6


@pytest.mark.parametrize("mode", ["eager", "capture", "both"])
def test_uneven_windows_with_clipping(tmp_path, mode):
    ours, stock, told = compare(tmp_path, mode=mode, args={"include_num_input_tokens_seen": "all"})
    assert not told and stock.state.global_step == TWO_EPOCHS_OF_SHORT_WINDOWS
    assert (ours.step.stats.replays > 0, ours.step.stats.compiles > 0) == (mode != "eager", mode == "both")
    assert ours.args.logging_nan_inf_filter


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_defaults_on_a_gpu(tmp_path):
    if torch.cuda.device_count() > 1:
        pytest.skip("the trainer would use every GPU from one process")
    args = {"use_cpu": False, "tf32": False, "eval_strategy": "epoch", "num_train_epochs": 4}
    ours, _, told = compare(tmp_path, mode=None, args=args, eval_dataset=examples(4))
    assert not told and ours.step.stats.replays and ours.step.stats.compiles


def without_labels():
    rows = examples()
    return [{**row, "labels": [-100] * len(row["labels"])} for row in rows[:3]] + rows[3:6]


def averaging_each_batch():
    model = llama()
    model.accepts_loss_kwargs = False
    return model


def padded_on_the_left(rows):
    backwards = padded([{name: values[::-1] for name, values in row.items()} for row in rows])
    return {name: values.flip(1) for name, values in backwards.items()}


MOE = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
ONE_BY_ONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
CASES = {
    "no clipping": {"args": {"max_grad_norm": 0, "gradient_accumulation_steps": 1, "learning_rate": 0.05}},
    "NEFTune": {"args": {"neftune_noise_alpha": 5.0}, "mode": "capture"},
    "checkpointing": {"args": {"gradient_checkpointing": True}},
    "LoRA": {"model": lora, "args": {"gradient_checkpointing": True, "max_steps": 3}, "mode": "capture"},
    "left padding": {"model": lambda: tiny_lm("gpt2"), "data_collator": padded_on_the_left},
    "a tied head": {"model": lambda: tiny_lm("gpt2")},
    "a router's loss": {"model": lambda: tiny_lm("mixtral", **MOE)},
    "flattened": {"data_collator": transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)},
    "windows with no label": {"train_dataset": without_labels(), "args": ONE_BY_ONE},
    "means of means": {"model": averaging_each_batch},
}


@pytest.mark.parametrize("case", CASES)
def test_the_fast_loss_gives_the_same_run(tmp_path, case):
    ours, _, told = compare(tmp_path, **CASES[case])
    assert ours.step is not None and not told


def test_adamw_gives_the_same_losses(tmp_path):
    args = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "weight_decay": 0.1}
    runs = [trainer_of(kind, tmp_path, args=args) for kind in (trainers.Trainer, transformers.Trainer)]
    ours, stock = (trainer.train().training_loss for trainer in runs)
    assert ours == pytest.approx(stock, rel=1e-5) and "own step" not in runs[0].step.explain()


NEEDS = {
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 2},
    "reduce_lr_on_plateau": {"patience": 0, "threshold": 0.5},
}


@pytest.mark.parametrize("name", [kind.value for kind in transformers.SchedulerType])
def test_each_scheduler(tmp_path, name):
    args = {"lr_scheduler_type": name, "lr_scheduler_kwargs": NEEDS.get(name, {}), "warmup_steps": 1, "max_steps": 4}
    args |= {"gradient_accumulation_steps": 1}
    args |= {"eval_strategy": "steps", "eval_steps": 1} if name in ("reduce_lr_on_plateau", "greedy") else {}
    compare(tmp_path, args=args, eval_dataset=examples(2), model=lambda: llama(num_hidden_layers=1))


def test_evaluation_early_stopping_and_the_best_model(tmp_path):
    def accuracy(prediction):
        return {"accuracy": (prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]).mean()}

    args = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "eval_on_start": True}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "num_train_epochs": 9}
    ours, stock, _ = compare(
        tmp_path,
        mode="capture",
        args=args,
        eval_dataset=examples(6, seed=1),
        compute_metrics=accuracy,
        fresh=lambda: {"callbacks": [transformers.EarlyStoppingCallback(3)]},
    )
    assert ours.state.best_global_step == stock.state.best_global_step < ours.state.global_step < 27
    found, expected = (trainer.predict(examples(5, seed=2)) for trainer in (ours, stock))
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-4)


class Meddler(transformers.TrainerCallback):
    """Notes the gradients at each event, and changes them before the update."""

    def __init__(self):
        self.seen = []

    def look(self, *_, model, **__):
        self.seen.append([None if p.grad is None else p.grad.clone() for p in model.parameters()])

    on_substep_end = on_optimizer_step = on_step_end = look

    def on_pre_optimizer_step(self, *_, model, **__):
        self.look(model=model)
        model.lm_head.weight.grad.mul_(3)
        model.model.norm.weight.grad = None


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_callbacks_see_and_change_the_gradients(tmp_path, optimizer):
    args = {"optim": optimizer} | ({"learning_rate": 1e-6} if optimizer == "adagrad" else {})
    ours, stock, _ = compare(tmp_path, mode="capture", args=args, fresh=lambda: {"callbacks": [Meddler()]})
    found, expected = (trainer.pop_callback(Meddler).seen for trainer in (ours, stock))
    assert_same(found, expected, 1e-5)


def test_a_callback_sees_unscaled_gradients_in_fp16(tmp_path):
    def run(callbacks):
        trainer = trainer_of(trainers.Trainer, tmp_path, args={"fp16": True, "max_steps": 4}, callbacks=callbacks)
        trainer.train()
        return trainer.model

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())

    norms = []
    assert_same(run([Watcher()]), run([]), 1e-3)
    assert norms[-1] == pytest.approx(0.5, rel=1e-3)


def test_callbacks_that_change_the_run(tmp_path):
    class Changer(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            args.max_grad_norm *= 0.5 if state.global_step == 4 else 1
            model.lm_head.requires_grad_(state.global_step != 1)

        def on_substep_end(self, args, state, control, **_):
            control.should_epoch_stop = state.epoch < 1 and state.global_step == 2  # its gradients stay

    rows = examples(28)
    assert compare(tmp_path, mode="capture", callbacks=[Changer()], train_dataset=rows).ours.step is not None


def test_training_twice_after_an_evaluation(tmp_path):
    models = []
    for kind in (trainers.Trainer, transformers.Trainer):
        trainer = trainer_of(kind, tmp_path, args={"max_steps": 2, "lr_scheduler_type": "constant"})
        trainer.evaluate(examples(2))
        for _ in range(2):
            trainer.train()
        models.append(trainer.model)
    assert_same(*models, 1e-5)


def test_the_layers_see_no_padding_and_there_are_no_logits(tmp_path):
    trainer, tokens = trainer_of(trainers.Trainer, tmp_path, args={"per_device_train_batch_size": 9}), []
    trainer.model.model.norm.register_forward_hook(lambda _, __, x: tokens.append(x[..., 0].numel() * x.requires_grad))
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.train()
    real = 2 * padded(examples())["attention_mask"].sum()
    assert real - 36 <= sum(tokens) < 1.2 * real
    softmaxes = [event.input_shapes[0][0] for event in profile.events() if event.name == "aten::log_softmax"]
    assert 0 < max(softmaxes) < max(tokens) / 2


def test_a_micro_batch_reads_nothing_from_the_device(tmp_path, monkeypatch):
    """The trainer's own loop tests each loss twice."""

    class Counter(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            reads.append(0)

        def on_substep_end(self, *_, **__):
            found.append(reads[-1])

    def counted(tensor, stock=torch.Tensor.__bool__):
        reads[-1] += 1
        return stock(tensor)

    monkeypatch.setattr(torch.Tensor, "__bool__", counted)
    reads, found = [0], []
    trainer_of(trainers.Trainer, tmp_path, callbacks=[Counter()]).train()
    assert set(found[1:]) == {0}
