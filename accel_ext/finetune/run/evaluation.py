"""Held-out loss, and a sample of what the model writes."""

import functools
import math
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from accelerate.utils import broadcast, gather_object
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from accel_ext import Accelerator, DivergenceError
from accel_ext.data import Loader
from accel_ext.data.store.tokenizing import token_ids
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.model.models import context_of
from accel_ext.finetune.model.stopping import trained_stops
from accel_ext.finetune.model.trained_weights import trained_weights
from accel_ext.types import LossFunction

from .state import RunState

_PROMPT_TOKENS = 24


def _means(rows: list[list[float]]) -> list[float]:
    """The means over all that the loss counts, such as label tokens. Each row begins with its weight."""
    weights, *columns = zip(*rows, strict=True)
    return [sum(map(operator.mul, column, weights)) / sum(weights) for column in columns]


def keys_of(names: list[str]) -> list[str]:
    """A word for each file, by which its loss is logged."""
    stems = [re.sub(r"\W+", "_", Path(name.removeprefix("held out of ")).name.partition(".")[0]) for name in names]
    return [stem if stem and stems.count(stem) == 1 else f"{stem}_{at}" for at, stem in enumerate(stems, 1)]


@dataclass
class Evaluator:
    """Fills in the evaluations, samples and best weights of `state`. Every process calls each method."""

    accelerator: Accelerator
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    loader: Loader
    options: Options
    state: RunState
    step: Any  # a `Step`, or an `ExportedModel`, which evaluates as one does
    loss_fn: LossFunction | None  # for `step.evaluate`
    metrics: tuple[str, ...] = ()  # those of the loss's metrics to report, each a mean over its weight
    can_measure_the_export: ClassVar[bool] = True

    def evaluate(self) -> None:
        """Note the held-out loss at this step, and keep the weights if they are the best and the best is wanted."""
        state, metrics = self.state, self.scores()
        if not math.isfinite(loss := metrics.pop("loss")):
            raise DivergenceError(
                f"the run diverged: held-out loss is {loss} after update {state.step}; lower --learning_rate"
                if state.step
                else f"held-out loss is {loss} before training; check the weights, or use --mixed_precision bf16 or no"
            )
        state.evaluations[state.step] = loss
        if metrics:
            state.held_out_metrics[state.step] = metrics
        if self.options.keep_best and state.step and state.best_step == state.step:
            state.best_weights = {}  # Free the old copy before making the new one.
            state.best_weights = trained_weights(self.accelerator, self.model)
            self.sample()

    def final_step(self) -> int:
        """Return the step whose model is to be exported."""
        if self.state.step not in self.state.evaluations:
            self.evaluate()
        return self.state.best_step if self.options.keep_best else self.state.step

    def scores(self) -> dict[str, float]:
        """The held-out loss and metrics of the model as it is, which are noted nowhere."""
        names = self.loader.data.held_out_names
        parts = [self._results(part) for part in range(len(names))]
        scores = dict(zip(("loss", *self.metrics), _means([row for part in parts for row in part]), strict=True))
        for key, rows in zip(keys_of(names), parts, strict=True) if len(parts) > 1 else ():
            scores[f"{key}_loss"] = _means(rows)[0]
        return scores

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside this, the model is in the mode and the precision of evaluation."""
        fp32 = self.options.eval_precision == "fp32"
        self.model.eval()
        try:
            with torch.no_grad(), self.accelerator.full_precision() if fp32 else nullcontext():
                yield
        finally:
            self.model.train()

    def _results(self, part: int) -> list[list[float]]:
        """The weight, the loss and the metrics of each batch in one part of the held-out data."""

        def numbers() -> list[list[float]]:
            results = [self.step.evaluate(batch, self.loss_fn) for batch in self.loader.held_out(part)]
            rows = ((1 if r.weight is None else r.weight, r.loss, *map(r.metrics.get, self.metrics)) for r in results)
            # Read only now, so that the device is never left waiting.
            return [[float(torch.as_tensor(value)) for value in row] for row in rows]

        with self.evaluating():
            rows = self.step.run_aside(numbers)
        return gather_object(rows) if self.loader.processes > 1 else rows

    def sample(self) -> None:
        """Note the prompt's greedy continuation.

        This calls the prepared model itself, since `generate` goes around the wrappers of DDP and FSDP.
        """
        ids = torch.tensor([self.prompt()], device=self.accelerator.device)
        start = ids.shape[1]
        # A profile has `prepare` compile the model, and each new length would compile it again.
        with self.evaluating(), torch.compiler.set_stance("force_eager"):
            while ids.shape[1] < min(start + self.options.sample_tokens, self._context):
                following = self.model(input_ids=ids, use_cache=False).logits[:, -1:].argmax(-1)
                # One process chooses for all: sharded processes must agree on when to stop.
                ids = torch.cat([ids, broadcast(following)], dim=1)
                if int(ids[0, -1]) in self._stops:
                    break
        if ids.shape[1] > start:
            self.state.samples[self.state.step] = self.tokenizer.decode(ids[0, start:])

    @functools.cached_property
    def _stops(self) -> set[int]:
        return {self.tokenizer.eos_token_id, *trained_stops(self.options, self.loader.data, self.tokenizer)}

    @property
    def _context(self) -> int:
        return context_of(self.accelerator.unwrap_model(self.model).config) or 2**31

    def prompt(self) -> list[int]:
        data, text = self.loader.data, self.options.sample_prompt
        if text and data.chat and self.tokenizer.chat_template:
            ids = self.tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
            return ids["input_ids"][-self._context :]
        if text:
            return self.tokenizer(text)["input_ids"][-self._context :]
        stored = next(data.held_out())[0]
        length = int(np.argmax(stored >= 0)) or min(_PROMPT_TOKENS, len(stored) // 2)
        return token_ids(stored[:length]).tolist()
