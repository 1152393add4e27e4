"""Sampling completions from the weights that are being trained."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_ext._private import torch_fsdp
from accel_ext._swap import swapped
from accel_ext.causal_lm.model.calling import Model, inspect_model
from accel_ext.compile.adapters import with_fused_lora

from .decoding import Decoding, Replayed


def choose(logits: Tensor, temperature: float, draws: Tensor) -> Tensor:
    """The token at which each row's cumulative probability passes its draw. A temperature of 0 takes the likeliest."""
    if not temperature:
        return logits.argmax(dim=1)
    running = (logits.float() / temperature).softmax(dim=1).cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(running, draws[:, None] * running[:, -1:], right=True)[:, 0].clamp_(
        max=logits.shape[1] - 1
    )


class Sampler:
    """Samples from the model's own distribution at `temperature`, whatever its generation config says.

    Each distinct prompt runs once, and a finished sample leaves the batch. With `capture`, which by default is on for a
    GPU, the decoding step is replayed from a graph. Under FSDP2, every process must call `sample` equally often.
    """

    def __init__(
        self, model: nn.Module, stops: Collection[int], temperature: float = 1.0, capture: bool | None = None
    ) -> None:
        self._model, self._stops, self._temperature, self._capture = model, set(stops), temperature, capture
        self.replays = 0
        self.why_not_replayed = ""

    @contextlib.contextmanager
    def _generating(self, model: nn.Module) -> Iterator[None]:
        modules = list(model.modules())
        swaps = [(module, "training", False) for module in modules] + with_fused_lora(modules)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), swapped(swaps):
            yield

    def sample(self, prompts: Sequence[Sequence[int]], draws: Tensor) -> list[list[int]]:
        """Return a completion for each prompt, which ends with a stop token unless it was cut off.

        `draws` is `[prompts, most new tokens]`, uniform from 0 to 1. A completion depends only on its own row.
        """
        known = inspect_model(self._model)
        is_sharded = any(map(torch_fsdp.is_sharded, known.root.parameters()))
        with self._generating(known.root):
            decoding, logits = self._after_the_prompts(known, prompts)
            if not is_sharded and (known.device.type == "cuda" if self._capture is None else self._capture):
                decoding = self._replayed(known, decoding, draws.shape[1])
            completions: list[list[int]] = [[] for _ in prompts]
            rows, draws = list(range(len(prompts))), draws.to(logits.device, torch.float64)
            live = set(rows)
            for column in range(draws.shape[1]):
                tokens = choose(logits, self._temperature, draws[:, column])
                for row, token in zip(rows, tokens.tolist(), strict=True):
                    completions[row] += [token] * (row in live)
                    live -= {row} if token in self._stops else set()
                if column + 1 == draws.shape[1] or not _any_goes_on(bool(live), is_sharded, logits.device):
                    break
                if len(kept := decoding.rows_to_keep([row in live for row in rows])) < len(rows):
                    decoding.keep(index := torch.tensor(kept, device=logits.device))
                    rows, tokens, draws = [rows[at] for at in kept], tokens[index], draws[index]
                logits = decoding.following(tokens)
        if isinstance(decoding, Replayed):
            self.replays, self.why_not_replayed = self.replays + decoding.replays, decoding.fault
        return completions

    def _after_the_prompts(self, known: Model, prompts: Sequence[Sequence[int]]) -> tuple[Decoding, Tensor]:
        distinct = {prompt: at for at, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        width = max(map(len, distinct))
        ids = torch.tensor([[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in distinct])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in distinct])
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in known.arguments else {}
        decoding = Decoding(functools.partial(known.root, **last_only), known.arguments, mask.to(known.device))
        logits = decoding.start(ids.to(known.device))
        decoding.keep(index := torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=known.device))
        return decoding, logits[index]

    def _replayed(self, known: Model, decoding: Decoding, more: int) -> Decoding:
        total = decoding.mask.shape[1] + more
        self.why_not_replayed = self.why_not_replayed or Replayed.obstacle(known, decoding, total)
        return decoding if self.why_not_replayed else Replayed(decoding, total)


def _any_goes_on(here: bool, is_sharded: bool, device: torch.device) -> bool:
    if not is_sharded:
        return here
    dist.all_reduce(anywhere := torch.tensor(int(here), device=device))
    return bool(anywhere)
