"""Making the memory plan of a deep model quick: of blocks that repeat, only the first few and the last few run.

A block in between is like a later one, which runs with more memory in use, so the peak is never inside it. All that it
adds is the bytes that it keeps for backward, and an earlier block has shown how many those are.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


class Counter(Protocol):
    """What counts the bytes that are alive."""

    now: int  # bytes that are alive


def _outline(block: nn.Module) -> object:
    """All that tells blocks apart, but for their place: layers, settings such as a sliding window, and weights."""
    settings = (
        (path, type(module), name, value)
        for path, module in block.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and name != "layer_idx"
    )
    return *settings, *((p.shape, p.dtype, p.requires_grad) for p in block.parameters())


def _form(value: object) -> object:
    return (value.shape, value.dtype, value.requires_grad) if isinstance(value, Tensor) else None


class _Stack:
    """One forward pass through a list of blocks."""

    def __init__(self, blocks: nn.ModuleList, live: Counter) -> None:
        self._outlines, self._live = list(map(_outline, blocks)), live
        self._kept: dict[object, int] = {}  # by kind of block
        self._measuring: tuple[object, int] | None = None
        self._reached = -1

    def _add(self, size: int) -> None:
        self._live.now += size

    def forward(self, index: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index <= self._reached or not (args and isinstance(args[0], Tensor)):  # the first is a recomputation
            return call(*args, **kwargs)
        if self._measuring:  # Only now has the model let go of that block's input.
            self._kept[self._measuring[0]] = self._live.now - self._measuring[1]
        self._reached, self._measuring = index, None
        hidden, outline, before = args[0], self._outlines[index], self._live.now
        kind = outline, _form(hidden)
        if kind in self._kept and outline in self._outlines[index + 1 : -1]:
            self._add(size := self._kept[kind])
            if hidden.requires_grad:
                hidden.register_hook(lambda gradient: self._add(-size))
            return hidden
        result = call(*args, **kwargs)
        if index and _form(result) == _form(hidden):  # The first block's input outlives it.
            self._measuring = kind, before
        return result


def skip_repeated_blocks(model: PreTrainedModel, live: Counter) -> None:
    """Change `model` for one forward and backward pass, whose bytes `live` counts."""
    if getattr(model.config.get_text_config(), "output_router_logits", False):  # The loss reads every block's.
        return
    for blocks in model.modules():
        if isinstance(blocks, nn.ModuleList) and all(isinstance(b, GradientCheckpointingLayer) for b in blocks):
            stack = _Stack(blocks, live)
            for index, block in enumerate(blocks):
                block.forward = functools.partial(stack.forward, index, block.forward)
