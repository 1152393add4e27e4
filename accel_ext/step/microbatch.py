"""Forward and backward of one micro-batch: the one definition that every mode runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._swap import swapped
from ..capture.inputs import map_tensors
from ..precision.bridges import AutocastControl
from .compiler import Compiler
from .context import StepContext, is_self_contained, running
from .half_copies import HalfCopies
from .types import WeightedLoss
from .window import Window


def _as_weighted(result: Any) -> WeightedLoss:
    weighted = result if isinstance(result, WeightedLoss) else WeightedLoss(result)
    if not isinstance(weighted.loss, Tensor):
        raise TypeError(
            f"The loss function must return a scalar tensor or a WeightedLoss, not {type(weighted.loss).__name__}."
        )
    if weighted.loss.numel() != 1:
        raise ValueError(f"The loss must be a scalar, but has shape {tuple(weighted.loss.shape)}. Take its mean.")
    if isinstance(weighted.weight, Tensor) and weighted.weight.numel() != 1:
        raise ValueError(f"WeightedLoss.weight must be a scalar, but has shape {tuple(weighted.weight.shape)}.")
    return weighted


def _only_the_loss_attached(loss_fn: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Any:
    """A compiled graph gives zero gradients, not none, to the weights behind an output that backward never reaches."""
    result = loss_fn(model, batch)
    if isinstance(result, WeightedLoss):
        metrics = {name: x.detach() if isinstance(x, Tensor) else x for name, x in result.metrics.items()}
        return WeightedLoss(result.loss, result.weight, metrics)
    return result


class MicroBatch:
    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Any],
        model: nn.Module,
        window: Window,
        compiler: Compiler | None,
        captured: bool,
        autocast: Callable[[], Any],
        copies: HalfCopies,
        dropped: set[Tensor],
    ) -> None:
        self._loss_fn = loss_fn
        self._model = model
        self._window = window
        self._compiler = compiler
        self._captured = captured
        self._autocast = autocast
        self._copies = copies
        self._dropped = dropped
        self._swaps: list[tuple[Any, str, Any]] = []
        self.ran = False  # a replay does not set it
        self.window_is_whole = True  # false while a backward pass is half done

    def survey(self, roots: Sequence[nn.Module], modules: Sequence[nn.Module], others: Sequence[Tensor]) -> None:
        """`others` are the trainable parameters that this step does not update."""
        self._swaps = [(m, _compat.COMPILED_CALL, None) for m in modules if _compat.is_compiled_in_place(m)]
        self._roots = roots
        self._forwards: list[tuple[Any, str, Any]] | None = None
        self._others = others
        # Your own loss may differentiate by a weight, or write to one.
        self._copies.survey(modules if is_self_contained(self._loss_fn) else [])

    @contextlib.contextmanager
    def _others_untouched(self) -> Iterator[None]:
        """Their gradients may belong to another step's window, and a graph must not keep their addresses."""
        gradients = [parameter.grad for parameter in self._others]
        for parameter in self._others:
            parameter.grad = None
        try:
            yield
        finally:
            self._dropped.update(parameter for parameter in self._others if parameter.grad is not None)
            for parameter, gradient in zip(self._others, gradients, strict=True):
                parameter.grad = gradient

    @contextlib.contextmanager
    def _surroundings(self, real: bool) -> Iterator[None]:
        compiler = self._compiler if real else None
        if compiler is not None and self._forwards is None:
            self._forwards = compiler.forward_swaps(self._roots, self._captured)
        context = StepContext(compiler, compiler.static_backend if compiler else None, self._expected_gradient)
        stack = contextlib.ExitStack()
        if is_self_contained(self._loss_fn):
            context = context._replace(
                claim_gradient=self._claim_gradient, half_copy=self._copies.get, until_backward_ends=stack
            )
        was_uncached, AutocastControl.uncached = AutocastControl.uncached, True
        try:
            with (
                running(context if real else None),
                swapped(self._copies.swaps() if real else ()),
                swapped(self._swaps + (self._forwards or [] if compiler else [])),
                compiler.active() if compiler else contextlib.nullcontext(),
                stack,
            ):
                yield
        finally:
            AutocastControl.uncached = was_uncached

    def _expected_gradient(self, weight: Tensor) -> Tensor:
        window = self._window
        if is_self_contained(self._loss_fn):
            return window.scale * window.share(weight.to(window.total))
        return window.scale / window.size  # a user's loss may return another weight

    def _claim_gradient(self, parameter: Tensor) -> Tensor | None:
        buffer = self._window.buffer_of(parameter)
        if buffer is None or parameter.dtype != torch.float32 or _compat.has_gradient_hooks(parameter):
            return None
        self.window_is_whole = False
        return buffer

    def forward_only(self, batch: Any) -> None:
        """Uncompiled, for an audit or a diagnosis."""
        keeps_graph = not is_self_contained(self._loss_fn)  # a user's loss may differentiate inside itself
        with self._surroundings(real=False), torch.set_grad_enabled(keeps_graph), self._autocast():
            self._loss_fn(self._model, map_tensors(lambda tensor: tensor, batch))

    def __call__(self, batch: Any) -> tuple[Tensor, dict[str, Any], list[int]]:
        """Add the batch's gradients to the window. Returns the loss, the metrics and who got a gradient."""
        window, loss_fn = self._window, self._loss_fn
        self.window_is_whole = self.ran = True
        if self._compiler is not None and not is_self_contained(loss_fn):
            loss_fn = functools.partial(self._compiler(_only_the_loss_attached, location_of=loss_fn), loss_fn)
        window.latch_scale()
        self._copies.inside_micro_batch()
        for engine in window.engines:
            engine.gradients.before_forward()
        # Activation checkpointing runs forwards again during backward, so the surroundings span both.
        with self._surroundings(real=True), torch.enable_grad():
            with self._autocast():
                result = _as_weighted(loss_fn(self._model, batch))
            if self._compiler is not None:
                self._compiler.check()
            loss, weight = result.loss.reshape(()).float(), self._weight_of(result)
            if not loss.requires_grad:
                raise ValueError(
                    "The loss does not depend on any trainable parameter: it is detached, or all are frozen."
                )
            self.window_is_whole = False
            for engine in window.engines:
                engine.gradients.before_backward()
            with self._ignored_if_weightless(weight), self._others_untouched():
                loss.backward(window.seed(weight).to(loss.device))
        loss = loss.detach() if weight is None else torch.where(weight != 0, loss.detach(), 0.0)
        touched = [engine.gradients.after_backward() for engine in window.engines]
        return loss, map_tensors(Tensor.detach, dict(result.metrics)), touched

    def _weight_of(self, result: WeightedLoss) -> Tensor | None:
        if isinstance(result.weight, Tensor):
            return result.weight.detach().reshape(()).to(self._window.total)
        return None if result.weight is None else torch.full_like(self._window.total, result.weight)

    @contextlib.contextmanager
    def _ignored_if_weightless(self, weight: Tensor | None) -> Iterator[None]:
        """A mean over no items is 0 / 0, whose gradient is NaN even when backward starts from 0."""
        handles = []
        if weight is not None and not is_self_contained(self._loss_fn):
            empty = weight == 0

            def mask(gradient: Tensor) -> Tensor:
                return gradient if gradient.is_sparse else gradient.masked_fill(empty, 0)

            parameters = (p for engine in self._window.engines for p in engine.parameters if p.requires_grad)
            handles = [p.register_hook(mask) for p in parameters if type(p.data) is Tensor]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
