"""Running a model one token at a time on transformers' cache, plainly or from a graph."""

from collections.abc import Callable, Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from accel_ext.capture.backends.base import Backend, RecordingFailed
from accel_ext.capture.backends.cuda import CudaGraphs
from accel_ext.capture.backends.tape import Tape
from accel_ext.causal_lm.model.calling import Model

_ROUNDING = 0.05  # of the logits' spread, which two attention kernels in half precision stay well within


class Decoding:
    """A batch of rows that are padded on the left. `mask` marks their real tokens so far."""

    def __init__(self, model: Callable[..., Any], arguments: Container[str], mask: Tensor) -> None:
        self.model, self.mask = model, mask
        self.cache_name = next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")
        self.cache: Any = None

    def start(self, ids: Tensor) -> Tensor:
        """Run the prompts, and return the logits of what follows them."""
        positions = (self.mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # Without a mask, attention does not copy the keys and values for each head that shares them.
        mask = None if self.mask.all() else self.mask.long()
        output = self.model(
            input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, **{self.cache_name: self.cache}
        )
        self.cache = next(value for value in output.values() if hasattr(value, "reorder_cache"))
        return output.logits[:, -1]

    def following(self, tokens: Tensor) -> Tensor:
        """Add a token to each row, and return the logits of the next."""
        self.mask = F.pad(self.mask, (0, 1), value=True)
        return self.start(tokens[:, None])

    def rows_to_keep(self, live: list[bool]) -> list[int]:
        """At least one, since under FSDP2 a process that has finished must still run beside the others."""
        return [at for at, is_live in enumerate(live) if is_live] or [0]

    def keep(self, index: Tensor) -> None:
        """Go on with these rows, which may repeat."""
        self.mask = self.mask[index]
        self.cache.reorder_cache(index)


class _FixedLayer(DynamicLayer):
    """Keys and values at fixed addresses. Writing at `column` can be repeated, so a replay can be checked."""

    def __init__(self, layer: DynamicLayer, total: int, column: Tensor) -> None:
        self.__dict__, self.column = dict(vars(layer)), column
        self.keys, self.values = (F.pad(x, (0, 0, 0, total - x.shape[2])) for x in (layer.keys, layer.values))

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.column, keys), self.values.index_copy_(2, self.column, values)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """The median passes over a row that a router has sent to another expert."""
    return bool(
        ((found - expected).float().norm(dim=1) / (expected - expected.mean()).float().norm(dim=1)).median() < _ROUNDING
    )


class Replayed(Decoding):
    """The same from a graph for each number of rows.

    The first step is compared with the plain one, and each graph's first replay with a run of its Python. `fault` says
    what went wrong if one differed, and the rest then runs as it does in the comparison.
    """

    def __init__(self, plain: Decoding, total: int) -> None:
        vars(self).update(vars(plain))
        self._total, self._used = total, plain.mask.shape[1]
        self._fixed: Cache | None = None
        self._backend: Backend = CudaGraphs(plain.mask.device) if plain.mask.is_cuda else Tape()
        self._replay: Callable[[], Tensor] | None = None
        self._runs, self.replays, self.fault = 0, 0, ""

    @staticmethod
    def obstacle(model: Model, plain: Decoding, total: int) -> str:
        layers = getattr(plain.cache, "layers", None) or [None]
        if not all(type(layer) is DynamicLayer or getattr(layer, "sliding_window", 0) > total for layer in layers):
            return "the model has recurrent layers, or a window shorter than the completions"
        if model.capabilities.has_users_code or total > model.longest_unaffected_row or not model.uses_sdpa:
            return "the model has hooks, positions that depend on the length, or attention other than sdpa"
        return ""

    def _step(self) -> Tensor:
        visible = self._real & (torch.arange(self._total, device=self._real.device) <= self._column)
        positions = visible.sum(dim=1, keepdim=True) - 1
        arguments = {"attention_mask": visible[:, None, None], "position_ids": positions, self.cache_name: self._fixed}
        return self.model(input_ids=self._tokens, use_cache=True, **arguments).logits[:, -1]

    def _first(self, tokens: Tensor) -> Tensor:
        self._column, self._tokens = tokens.new_tensor([self._used]), tokens[:, None].clone()
        self._real = F.pad(self.mask, (0, self._total - self._used), value=True)
        self._fixed = Cache(layers=[_FixedLayer(layer, self._total, self._column) for layer in self.cache.layers])
        expected = super().following(tokens)
        try:
            agrees = _agree(self._step(), expected)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):
            agrees = False
        if agrees:
            self.cache = self._fixed
        else:
            self._fixed, self.fault = None, "the model gives other logits on a cache of a fixed size"
        return expected

    def following(self, tokens: Tensor) -> Tensor:
        if self._fixed is None:
            return super().following(tokens) if self.fault else self._first(tokens)
        self._column.add_(1)
        self._tokens.copy_(tokens[:, None])
        self._runs += 1
        if self.fault or self._runs == 1:
            return self._backend.run(self._step)
        if self._replay is None:
            try:
                self._replay, logits = self._backend.record(self._step)
            except RecordingFailed as error:
                self.fault, logits = f"it could not be recorded ({error})", self._step()
            return logits
        logits = self._replay()
        if self._runs == 3 and not _agree(logits.clone(), logits := self._step()):
            self.fault = "a replay gave other logits than the model"
        self.replays += not self.fault
        return logits

    def rows_to_keep(self, live: list[bool]) -> list[int]:
        """Each number of rows needs a graph, so finished ones stay until they are half."""
        kept = super().rows_to_keep(live)
        return kept if self.fault or 2 * len(kept) <= len(live) else list(range(len(live)))

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        if self._fixed is not None:
            self._real, self._tokens, self._replay, self._runs = self._real[index], self._tokens[index], None, 0
