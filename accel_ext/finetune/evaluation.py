"""Held-out loss, and a sample of what the model writes."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils import broadcast, gather_object

from .. import Accelerator, DivergenceError
from ..causal_lm import causal_lm_loss
from ..data import Loader
from ..data.tokenizing import token_ids
from .export import Weights, trained_weights
from .models import context_of
from .options import Options
from .state import RunState
from .stopping import trained_stops

_PROMPT_TOKENS = 24
T = TypeVar("T")


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


@dataclass
class Evaluator:
    """Fills in the evaluations, samples and best weights of `state`. Every process calls each method."""

    accelerator: Accelerator
    model: Any
    tokenizer: Any
    loader: Loader
    options: Options
    state: RunState
    step: Any = None  # given the training step, evaluation is compiled, unpadded, and runs in its graphs' memory

    def _aside(self, function: Callable[[], T]) -> T:
        return function() if self.step is None else self.step.run_aside(function)

    def evaluate(self) -> None:
        """Note the held-out loss at this step, and keep the weights if they are the best and the best is wanted."""
        state, loss = self.state, self._loss()
        if not math.isfinite(loss):
            raise DivergenceError(
                f"the run diverged: held-out loss is {loss} after update {state.step}; lower --learning_rate"
                if state.step
                else f"held-out loss is {loss} before training; check the weights, or use --mixed_precision bf16 or no"
            )
        state.evaluations[state.step] = loss
        if self.options.keep_best and state.step and state.best_step == state.step:
            state.best_weights = {}  # Free the old copy before making the new one.
            state.best_weights = trained_weights(self.accelerator, self.model)
            self.sample()

    def final_model(self) -> tuple[int, Weights]:
        """Return the step whose model is to be exported, and its weights."""
        if self.state.step not in self.state.evaluations:
            self.evaluate()
        if self.options.keep_best:
            return self.state.best_step, self.state.best_weights
        self.sample()
        return self.state.step, trained_weights(self.accelerator, self.model)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        fp32 = self.options.eval_precision == "fp32"
        self.model.eval()
        try:
            with torch.no_grad(), self.accelerator.full_precision() if fp32 else nullcontext():
                yield
        finally:
            self.model.train()

    def _loss(self) -> float:
        """The mean over all held-out label tokens."""

        def loss_of(batch: Any) -> Any:
            return causal_lm_loss(self.model, batch) if self.step is None else self.step.evaluate(batch, causal_lm_loss)

        def losses() -> list[tuple[float, float]]:
            results = list(map(loss_of, self.loader.held_out()))
            # Read only now, so that the device is never left waiting.
            return [(float(result.loss), float(torch.as_tensor(result.weight))) for result in results]

        with self._evaluating():
            pairs = gather_object(self._aside(losses))
        return sum(loss * tokens for loss, tokens in pairs) / sum(tokens for _, tokens in pairs)

    def sample(self) -> None:
        """Note the prompt's greedy continuation.

        This calls the prepared model itself, since `generate` goes around the wrappers of DDP and FSDP.
        """
        ids = torch.tensor([self.prompt()], device=self.accelerator.device)
        start = ids.shape[1]
        # A profile has `prepare` compile the model, and each new length would compile it again.
        with self._evaluating(), torch.compiler.set_stance("force_eager"):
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
        length = int(np.argmax(stored >= 0)) if data.chat else min(_PROMPT_TOKENS, len(stored) // 2)
        return token_ids(stored[:length]).tolist()
