"""Sending gradients straight to their buffers, so that none is written, read again and added."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_ext._private import torch_nn, torch_ops
from accel_ext._swap import Swap
from accel_ext.capture.watch.user_code import has_users_class
from accel_ext.compile import linear_operators
from accel_ext.optim.buffers.products import Place, ProductSink

from .window import Window


class _Lookup(torch.autograd.Function):
    """An embedding whose backward adds to the rows that were read. Autograd would fill and add a whole matrix."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None, buffer: Callable[[], Tensor]) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.padding, ctx.buffer = padding, buffer
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, ...]:
        ids = ctx.saved_tensors[0].reshape(-1)
        rows = upstream.reshape(len(ids), -1)
        ctx.buffer().index_add_(
            0, ids, rows if ctx.padding is None else rows.masked_fill(ids[:, None] == ctx.padding, 0)
        )
        return None, None, None, None


class DirectGradients:
    """Knows where each weight's gradient goes."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self.survey([], False)

    def survey(self, modules: Sequence[nn.Module], has_added_code: bool) -> None:
        """Look at the modules again, after a change to the models or the buffers."""
        self._modules = modules
        weights = (weight for module in modules for weight in module.parameters(recurse=False))
        self._holds_all = all(self._window.place_of(weight) for weight in weights if weight.requires_grad)
        # Other code might differentiate inside its own forward pass, which would add to the buffers too.
        self.is_known_code = not (has_added_code or any(map(has_users_class, modules)))
        self._handles: dict[tuple[int, ...], tuple[Tensor, Sequence[Tensor]]] = {}  # the weights keep their ids

    def is_possible(self) -> bool:
        """Whether gradients can go to their buffers.

        Not if a hook wants to see one, or some have none, as under FSDP2.
        """
        parameters = (parameter for store in self._window.stores for parameter in store.parameters)
        is_hooked = any(map(torch_nn.has_gradient_hooks, parameters))
        return self.is_known_code and self._holds_all and not is_hooked

    def sink_of(self, weights: Sequence[Tensor]) -> ProductSink | None:
        places = [place for place in map(self._window.place_of, weights) if place is not None]
        return ProductSink(places) if len(places) == len(weights) else None

    def handle_of(self, weights: Sequence[Tensor]) -> Tensor:
        """What a compiled block is given for the layers with these weights."""
        if (key := tuple(map(id, weights))) not in self._handles:
            with torch_ops.unobserved():
                sink = self.sink_of(weights)
                assert sink is not None, "a step with sinks updates every trainable weight that it can reach"
                self._handles[key] = linear_operators.handle_of(sink, weights[0].device), weights
        return self._handles[key][0]

    def places_behind(self, leaf: Tensor) -> list[Place]:
        """The buffers that are written by the time that autograd reaches this weight or handle."""
        sink, place = linear_operators.sink_of(leaf), self._window.place_of(leaf)
        return sink.places if sink else [place] if place else []

    def after_backward(self) -> None:
        for handle, _ in self._handles.values():
            handle.grad = None

    def embedding_swaps(self) -> list[Swap]:
        plain = (m for m in self._modules if type(m) is nn.Embedding and "forward" not in vars(m))
        return [
            (module, "forward", functools.partial(self._look_up, module))
            for module in plain
            if module.weight.dtype == torch.float32 and self._window.place_of(module.weight) is not None
            if not (module.sparse or module.scale_grad_by_freq or module.max_norm is not None)
        ]

    def _look_up(self, module: nn.Embedding, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # it is inside a block
            return type(module).forward(module, input)
        buffer = functools.partial(self._window.buffer_of, module.weight)
        return _Lookup.apply(module.weight, input, module.padding_idx, buffer)
