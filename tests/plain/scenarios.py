"""One script of user actions, played on a step and on a plain PyTorch loop that shares no code with it."""

import contextlib
import copy
from dataclasses import dataclass, field

import peft
import torch
import torch.nn.functional as F
from accelerate.utils import GradScalerKwargs
from torch import nn

from accel_ext import WeightedLoss
from accel_ext.causal_lm import causal_lm_loss, sequence_logprobs, token_logprobs, unpad
from tests.causal_lm.test_loss import FAMILIES
from tests.causal_lm.unpadding.test_unpad import CARRY_STATE, batch_of
from tests.support import DTYPES, MODES, accelerator_on, tiny_lm

OPTIONS = FAMILIES | {"lfm2": CARRY_STATE["lfm2"]}
_SCALE = 128.0  # low enough that neither loop skips an update


class Ours:
    tokens, sequences = staticmethod(token_logprobs), staticmethod(sequence_logprobs)

    @staticmethod
    def mean(model, batch):
        return causal_lm_loss(model, batch)


class Plain:
    @staticmethod
    def _call(model, batch):
        names = ("input_ids", "labels", "attention_mask", "position_ids")
        return model(**{name: batch[name] for name in names if name in batch}, use_cache=False)

    @classmethod
    def tokens(cls, model, batch):
        logits = cls._call(model, batch).logits[:, :-1].float()
        return F.pad(-F.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none"), (1, 0))

    @classmethod
    def sequences(cls, model, batch):
        return cls.tokens(model, batch).sum(dim=1)

    @classmethod
    def mean(cls, model, batch):
        return WeightedLoss(cls._call(model, batch).loss, (batch["labels"][:, 1:] != -100).sum())


def _in_halves(api, model, batch):
    first, second = ({name: x[rows] for name, x in batch.items()} for rows in (slice(2), slice(2, None)))
    return -F.logsigmoid(0.1 * (api.sequences(model, first) - api.sequences(model, second))).mean()


def _with_every_label(api, model, batch):
    real = batch.get("attention_mask", torch.ones_like(batch["labels"]))
    return api.mean(model, {**batch, "labels": batch["input_ids"].masked_fill(real * real.roll(1, 1) == 0, -100)})


def _hiding_labels_in_place(api, model, batch):
    batch["labels"][:, ::3] = -100
    return api.mean(model, batch)


# Each is right on the padded batch. Those of BY_THE_WIDTH would change if it had more padding.
LOSSES = {
    "causal_lm_loss": None,
    "mean of examples": lambda api, m, b: -(api.sequences(m, b) / (b["labels"] != -100).sum(-1).clamp(min=1)).mean(),
    "by the rows": lambda api, m, b: -api.sequences(m, b).sum() / len(b["input_ids"]) / 10,
    "advantages": lambda api, m, b: -(api.tokens(m, b).sum(1) * b["advantage"]).mean() / 10,
    "a column": lambda api, m, b: -(api.tokens(m, b) * b["advantage"][:, None] * b["weights"]).sum() / 40,
    "a new dict": lambda api, m, b: api.mean(m, {**b, "weights": b["weights"] * 2}),
    "mean of positions": lambda api, m, b: -api.tokens(m, b).mean(),
    "last columns": lambda api, m, b: -api.tokens(m, b)[:, -6:].sum() / 10,
    "weight of positions": lambda api, m, b: WeightedLoss(api.mean(m, b).loss, b["labels"].numel()),
    "a mean that is off at first": lambda api, m, b: -(x := api.tokens(m, b)).sum() / 40 - (x * b["gate"]).mean(),
    "halves": _in_halves,
    "other labels": _with_every_label,
    "labels hidden in place": _hiding_labels_in_place,
    "the model itself": lambda api, m, b: Plain.mean(m, b),
}
BY_THE_WIDTH = ("mean of positions", "last columns", "weight of positions", "a mean that is off at first")
KEEP_THE_PADDING = ("halves", "other labels", "labels hidden in place", "the model itself")


def _inner(run):
    return run.model.get_base_model() if hasattr(run.model, "get_base_model") else run.model


def _block(run):
    return next(m for m in run.model.modules() if isinstance(m, nn.ModuleList))[-1]


def _mlp(run):
    return getattr(_block(run), "mlp", None) or _block(run).feed_forward


def _set_everywhere(names, value):
    def act(run):
        for owner in (_inner(run).config, *run.model.modules()):
            for name in set(names).intersection(vars(owner)):
                if getattr(owner, name) is not None:
                    setattr(owner, name, value)

    return act


def _neftune(module, _, output):
    bound = 5 / (output.shape[1] * output.shape[2]) ** 0.5
    return (
        output + torch.zeros(output.shape, device=output.device).uniform_(-bound, bound) if module.training else output
    )


def _z_loss(module, _, output):
    if output.loss is not None:
        output.loss = output.loss + 0.1 * output.logits.float().logsumexp(dim=-1).square().mean()


def _saliency(module, inputs, output):
    if output.requires_grad and inputs[0].requires_grad:
        (gradient,) = torch.autograd.grad(output.square().sum(), inputs[0], create_graph=True)
        return output + 0.01 * gradient


def _hook(module_of, hook):
    return lambda run: run.hooks.append(module_of(run).register_forward_hook(hook))


def _replace_forward(run):
    layer = _inner(run).get_input_embeddings()
    forward = layer.forward
    layer.forward = lambda ids: forward(ids) * (1 + 8 / ids.shape[1])


def _merge_and_unmerge(run):
    if hasattr(run.model, "merge_adapter"):
        run.model.merge_adapter()
        run.model.unmerge_adapter()


def _last_weight(run):
    return [p for p in run.optimizer.param_groups[0]["params"] if p.ndim == 2][-1]


def _evaluate(run):
    was_training = run.model.training
    with torch.no_grad():
        Plain.mean(run.model.eval(), batch_of("right", device=run.device))
    run.model.train(was_training)


def _load(run):
    run.model.load_state_dict({name: 0.9 * x for name, x in run.start.items() if name in run.trained}, strict=False)


ACTIONS = {
    "softcap": _set_everywhere(["final_logit_softcapping"], 0.1),
    "logit scale": _set_everywhere(["logit_scale", "logits_scaling"], 2.0),
    "is_causal": lambda run: setattr(_inner(run).config, "is_causal", False),
    "window": _set_everywhere(["sliding_window"], 3),
    "eps": _set_everywhere(["eps", "variance_epsilon"], 0.01),
    "padding_idx": lambda run: setattr(_inner(run).get_input_embeddings(), "padding_idx", 7),
    "activation": lambda run: setattr(_mlp(run), "act_fn", nn.Tanh()),
    "NEFTune": _hook(lambda run: _inner(run).get_input_embeddings(), _neftune),
    "centring hook": _hook(_mlp, lambda module, inputs, x: x - x.mean(dim=-2, keepdim=True)),
    "z-loss": _hook(_inner, _z_loss),
    "temperature hook": _hook(lambda run: _inner(run).get_output_embeddings(), lambda module, inputs, x: x / x.std()),
    "autograd.grad": _hook(_mlp, _saliency),
    "gradient hook": lambda run: _last_weight(run).requires_grad and _last_weight(run).register_hook(torch.neg),
    "no hooks": lambda run: [hook.remove() for hook in run.hooks],
    "forward": _replace_forward,
    "write through data": lambda run: _last_weight(run).data.mul_(0.5),
    "load": _load,
    "freeze": lambda run: _last_weight(run).requires_grad_(not _last_weight(run).requires_grad),
    "rate": lambda run: run.optimizer.param_groups[0].update(lr=0.02),
    "eval mode": lambda run: run.model.train(not run.model.training),
    "evaluate": _evaluate,
    "copy": lambda run: copy.deepcopy(run.model),
    "checkpointing": lambda run: _inner(run).gradient_checkpointing_enable({"use_reentrant": False}),
    "merge": _merge_and_unmerge,
    "adapter scale": lambda run: [m.set_scale("default", 0.5) for m in run.model.modules() if hasattr(m, "set_scale")],
    "discard": lambda run: run.discard(),
}


@dataclass
class Scenario:
    family: str = "llama"
    precision: str = "no"
    mode: str = "eager"
    loss: str = "causal_lm_loss"
    actions: dict[int, str] = field(default_factory=dict)  # by the micro-batch before which each is taken
    kind: str = "right"
    calls: int = 8
    accumulation: int = 1
    lora: bool = False
    check: bool = False
    sizes: int = 2  # of batches
    shared: int = 0  # tokens at the start of every example
    device: str = "cpu"

    def batches(self):
        for index in range(self.calls):
            lengths = [9, 4, 10, 21 + 3 * (index % self.sizes)]
            batch, draws = batch_of(self.kind, index, self.device, lengths), torch.Generator().manual_seed(index)
            if self.shared:
                batch = _with_one_start(batch, self.shared)
            more = {
                "advantage": torch.randn(4, generator=draws),
                "weights": torch.rand(4, lengths[-1], generator=draws),
            }
            more["gate"] = torch.full((4, 1), 0.3 * index)
            yield batch | {name: x.to(self.device) for name, x in more.items() if LOSSES[self.loss]}


def _with_one_start(batch, tokens):
    real = batch.get("attention_mask", batch["input_ids"]) != 0
    places = real.cumsum(dim=1)
    ids = torch.where(real & (places <= tokens), 3 + places, batch["input_ids"])
    return batch | {"input_ids": ids, "labels": ids.masked_fill(batch["labels"] == -100, -100)}


class PlainRun:
    def __init__(self, scenario):
        self.scenario, self.device, self.hooks, self.window = scenario, scenario.device, [], []
        self.model = tiny_lm(scenario.family, **OPTIONS[scenario.family], initializer_range=0.1).to(self.device)
        if scenario.lora:
            config = peft.LoraConfig(r=2, lora_alpha=0.5, target_modules="all-linear", init_lora_weights=False)
            self.model = peft.get_peft_model(self.model, config)
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.start = copy.deepcopy(self.model.state_dict())
        self.optimizer = torch.optim.SGD(self.trained.values(), 0.05, momentum=0.5, weight_decay=0.01)

    def discard(self):
        self.window.clear()
        self.model.zero_grad()

    def step(self, batch):
        dtype, loss_fn = DTYPES[self.scenario.precision], LOSSES[self.scenario.loss] or (lambda a, m, b: a.mean(m, b))
        with torch.autocast(self.device, dtype) if dtype else contextlib.nullcontext():
            result = loss_fn(Plain, self.model, batch)
        loss, weight = (result.loss, float(result.weight)) if isinstance(result, WeightedLoss) else (result, 1.0)
        self.window.append(weight)
        (loss * _SCALE * weight / self.window[0]).backward()
        if len(self.window) == self.scenario.accumulation:
            for p in self.trained.values():
                p.grad = None if p.grad is None else p.grad * self.window[0] / sum(self.window) / _SCALE
            nn.utils.clip_grad_norm_(self.trained.values(), 2.0)
            self.optimizer.step()
            self.discard()
        return loss.item()

    def play(self):
        self.losses = []
        for index, batch in enumerate(self.scenario.batches()):
            torch.manual_seed(index)
            if index in self.scenario.actions:
                ACTIONS[self.scenario.actions[index]](self)
            self.losses.append(self.step(batch))
        return self

    def movement(self):
        return torch.cat([(p.detach() - self.start[name]).flatten() for name, p in self.trained.items()])


class OurRun(PlainRun):
    def __init__(self, scenario):
        super().__init__(scenario)
        options = {"kwargs_handlers": [GradScalerKwargs(init_scale=_SCALE)]}
        accelerator = accelerator_on(
            self.device, scenario.precision, gradient_accumulation_steps=scenario.accumulation, **options
        )
        own = LOSSES[scenario.loss]
        self.made = accelerator.make_step(
            (lambda model, batch: own(Ours, model, batch)) if own else causal_lm_loss,
            *accelerator.prepare(self.model, self.optimizer),
            max_grad_norm=2.0,
            prepare_batch=unpad if own else None,
            check=scenario.check,
            **MODES[scenario.mode],
        )

    def discard(self):
        self.made.discard_window()

    def step(self, batch):
        return self.made(batch).loss.item()


def assert_plain_result(scenario):
    """Returns the step. The tolerances are of each loss, and of the whole distance that the weights have moved."""
    ours, plain = OurRun(scenario).play(), PlainRun(scenario).play()
    tolerance = {"no": 1e-4, "fp16": 1e-2, "bf16": 8e-2}[scenario.precision]
    torch.testing.assert_close(ours.losses, plain.losses, rtol=tolerance / 4, atol=tolerance / 4)
    assert (ours.movement() - plain.movement()).norm() <= tolerance * plain.movement().norm()
    return ours.made
