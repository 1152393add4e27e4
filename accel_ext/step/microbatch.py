"""Forward and backward of one micro-batch: the one definition that every mode runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from accel_ext._private import torch_dynamo, torch_nn
from accel_ext._swap import Swap, swapped
from accel_ext.capture.audit import location
from accel_ext.capture.audit.hazards import tensors_in
from accel_ext.capture.inputs import Unpadded, map_tensors, ragged_length, shallow_copy
from accel_ext.capture.watch.python_state import PythonState
from accel_ext.compile.adapters import with_fused_lora
from accel_ext.compile.compiler import Compiler
from accel_ext.compile.reachable_weights import leaves_of, left_without_gradients
from accel_ext.compile.transformers_patches import without_host_reads
from accel_ext.fast_paths import FastPath, allows, use
from accel_ext.memory.savers import InUse, Savers
from accel_ext.optim.loop import StockLoop
from accel_ext.precision.layers import bridges
from accel_ext.types import Batch, LossFunction, WeightedLoss

from .context import AddProduct, StepContext, is_the_chunked_loss, promises_of, running
from .direct_gradients import DirectGradients
from .overlap import Overlap
from .window import Window


def _module_swaps(modules: Sequence[nn.Module]) -> list[Swap]:
    """Return the swaps that every run needs.

    Training and evaluation share these, so that what one has compiled serves the other.
    """
    swaps: list[Swap] = [(m, torch_nn.COMPILED_CALL, None) for m in modules if torch_nn.is_compiled_in_place(m)]
    return swaps + [(control, "uncached", True) for control in bridges.autocast_controls(modules)]


def _fused(lora_swaps: list[Swap]) -> list[Swap]:
    return lora_swaps if lora_swaps and use(FastPath.FUSED_LORA) else []


def _as_weighted(result: object) -> WeightedLoss:
    weighted = result if isinstance(result, WeightedLoss) else WeightedLoss(result)  # type: ignore[arg-type]
    if not isinstance(weighted.loss, Tensor):
        raise TypeError(
            f"The loss function must return a scalar tensor or a WeightedLoss, not {type(weighted.loss).__name__}."
        )
    if weighted.loss.numel() != 1:
        raise ValueError(f"The loss must be a scalar, but has shape {tuple(weighted.loss.shape)}. Take its mean.")
    if isinstance(weighted.weight, Tensor) and weighted.weight.numel() != 1:
        raise ValueError(f"WeightedLoss.weight must be a scalar, but has shape {tuple(weighted.weight.shape)}.")
    return weighted


def _only_the_loss_attached(loss_fn: LossFunction, model: nn.Module, batch: Batch) -> Tensor | WeightedLoss:
    """A compiled graph gives zero gradients, not none, to the weights behind an output that backward never reaches."""
    result = loss_fn(model, batch)
    if isinstance(result, WeightedLoss):
        metrics = {name: x.detach() if isinstance(x, Tensor) else x for name, x in result.metrics.items()}
        return WeightedLoss(result.loss, result.weight, metrics)
    return result


class MicroBatch:
    """Runs the user's loss in the step's surroundings, and adds its gradients to the window."""

    def __init__(
        self,
        accelerator: Accelerator,
        loop: StockLoop,
        loss_fn: LossFunction,
        model: nn.Module,
        window: Window,
        compiler: Compiler | None,
        pause: Callable[[Callable[[], None]], None],
    ) -> None:
        self._accelerator, self._loop, self._window = accelerator, loop, window
        self._loss_fn, self._promises, self.where = loss_fn, promises_of(loss_fn), location.of_function(loss_fn)
        self._is_the_chunked_loss = is_the_chunked_loss(loss_fn)
        self.model, self._any_compiler = model, compiler
        self._casts = getattr(accelerator.autocast_handler, "enabled", True)
        self.autocast_dtype = loop.precision.autocast_dtype if self._casts else None
        self.direct = DirectGradients(window)
        self._overlap = Overlap(window, self.direct, pause)
        self._swaps: list[Swap] = []
        self._can_be_direct = self._is_on_trial = False
        self.memory = InUse([])
        self.more_savers: Savers | None = None  # once memory has run out
        self.ran = False  # a replay does not set it
        self.last_weight: Tensor | None = None  # on trial
        self.verified = False
        self.models_differentiate = False  # in their forward pass, and a compiled backward pass can run only once
        self.window_is_whole = True  # false while a backward pass is half done

    @property
    def _compiler(self) -> Compiler | None:
        may = self._any_compiler is not None and not (self.models_differentiate or self.runs_long_sequences)
        return self._any_compiler if may and use(FastPath.COMPILE) else None

    @property
    def runs_long_sequences(self) -> bool:
        """Whether there are tiles or copies to the host, which are neither compiled nor captured."""
        return self.memory.savers.for_long_sequences

    @property
    def _captured(self) -> bool:
        return self._window.is_captured and not self.runs_long_sequences and allows(FastPath.CAPTURE)

    @property
    def is_direct(self) -> bool:
        """Whether the blocks' products write their gradients straight to the buffers."""
        return self._can_be_direct and allows(FastPath.COMPILE) and use(FastPath.DIRECT_GRADIENTS)

    @property
    def runs_only_known_code(self) -> bool:
        return self._promises.reads_no_python_state and self.direct.is_known_code

    def survey(self, state: PythonState, others: Sequence[Tensor]) -> None:
        """Look at the models again after a change. `others` are trainable parameters that this step does not update."""
        self._swaps, self.memory = _module_swaps(state.modules), InUse(list(self.model.modules()), self.more_savers)
        self._for_capture = without_host_reads(state.modules) if self._captured else []
        self._for_lora = with_fused_lora(state.modules)
        self._roots, self.models_differentiate = state.roots, state.models_differentiate
        self._forwards: dict[tuple[bool, ...], list[Swap]] = {}
        self._others = () if self._window.reducer.is_sharded else others
        self.direct.survey(state.modules, has_added_code=bool(state.added_code))
        promises = self._promises
        suits = self._any_compiler is not None and promises.never_differentiates and promises.is_finite_without_weight
        self._can_be_direct = suits and not self.runs_long_sequences and self.direct.is_possible()

    @contextlib.contextmanager
    def on_trial(self, others: Sequence[Tensor]) -> Iterator[None]:
        """Inside this, calls log nothing, and leave no mark on this object or the gradients of `others`."""
        own = {"ran": self.ran, "window_is_whole": self.window_is_whole, "_others": others, "_is_on_trial": True}
        swaps: list[Swap] = [(self, name, value) for name, value in own.items()]
        swaps += [(self._accelerator, "log", lambda *_, **__: None)]
        swaps += [(self._accelerator, "gather_for_metrics", lambda values, *_, **__: values)]
        with swapped([*swaps, (self._loop, "dropped", set())]), self._promises.while_checked():
            yield

    def with_settings(self, settings: Sequence[Swap]) -> contextlib.AbstractContextManager[None]:
        """Change attributes of the modules for a while. What is compiled for them is kept apart from the run's code."""
        apart = [(self._any_compiler, "is_on_the_side", True)] if settings and self._any_compiler else []
        return swapped([*settings, *apart])

    def verify(self) -> None:
        """Check that the optimizers hold the model that the first micro-batch ran."""
        names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        for store, touched in zip(self._window.stores, self._window.touched, strict=True):
            reached = {p for index, p in enumerate(store.parameters) if touched >> index & 1}
            try:
                self._loop.refuse_wrong_model(store.parameters, reached, names | self._loop.precision.names)
            except ValueError:
                self._window.discard()
                raise
        self.verified = True

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        """Enter autocast directly.

        Given any options, `accelerator.autocast` empties and refills `os.environ`, which takes a millisecond.
        """
        if not self._accelerator.native_amp:
            return contextlib.nullcontext()
        dtype = self._loop.precision.autocast_dtype
        return torch.autocast(self._window.device.type, dtype, self._casts, cache_enabled=False)

    @contextlib.contextmanager
    def _others_untouched(self) -> Iterator[None]:
        """Keep the gradients of other weights as they are.

        Their gradients may belong to another step's window, and a graph must not keep their addresses.
        """
        gradients = [parameter.grad for parameter in self._others]
        for parameter in self._others:
            parameter.grad = None
        try:
            yield
        finally:
            self._loop.dropped.update(parameter for parameter in self._others if parameter.grad is not None)
            for parameter, gradient in zip(self._others, gradients, strict=True):
                parameter.grad = gradient

    @contextlib.contextmanager
    def _surroundings(self, real: bool) -> Iterator[None]:
        compiler = self._compiler if real else None
        swaps = self._swaps + (self._for_capture if self._for_capture and use(FastPath.CAPTURE) else [])
        swaps += _fused(self._for_lora) + self.memory.swaps()
        swaps += self._compiled_forwards(compiler) if compiler else []
        stack = contextlib.ExitStack()
        context = StepContext(compiler, self._expected_gradient, self._product_adder, stack, self._note_length)
        with (
            running(context if real else None),
            swapped(swaps),
            compiler.active() if compiler else contextlib.nullcontext(),
            stack,
        ):
            yield

    def _compiled_forwards(self, compiler: Compiler) -> list[Swap]:
        if (key := (self.is_direct, self._captured, compiler.is_on_the_side)) not in self._forwards:
            forwards = compiler.forward_swaps(self._roots, self._captured, self.direct.handle_of if key[0] else None)
            self._forwards[key] = forwards + (self.direct.embedding_swaps() if key[0] else [])
        return self._forwards[key]

    def _note_length(self, tokens: int) -> None:
        if self._any_compiler is not None:
            self._any_compiler.ragged_length = tokens

    def _expected_gradient(self, weight: Tensor) -> Tensor:
        window = self._window
        if self._is_the_chunked_loss:
            return window.scale * window.share(weight.to(window.total))
        return window.scale / window.size  # the loss may return another weight

    def _product_adder(self, weight: Tensor, in_forward: bool) -> AddProduct | None:
        may = self._is_the_chunked_loss if in_forward else self.is_direct
        if not may or weight.dtype != torch.float32 or torch_nn.has_gradient_hooks(weight):
            return None
        if (sink := self.direct.sink_of([weight])) is None or not use(FastPath.DIRECT_GRADIENTS):
            return None
        self.window_is_whole &= not in_forward
        return sink.add

    def _compiled_for(self, loss_fn: LossFunction, batch: Batch) -> LossFunction:
        if self._compiler is None:
            return loss_fn
        self._compiler.ragged_length = ragged_length(batch)
        if isinstance(batch, Unpadded) and self._compiler.ragged_length is not None:
            for tensor in tensors_in(dict(batch)):
                torch_dynamo.mark_length_dynamic(tensor, batch.width)
        if promises_of(loss_fn).compiles_itself:
            return loss_fn
        return functools.partial(self._compiler(_only_the_loss_attached, location_of=loss_fn), loss_fn)

    def evaluate(self, batch: Batch, loss_fn: LossFunction | None, state: PythonState) -> WeightedLoss:
        """The forward pass alone, compiled, in whatever mode the models are. The window is not touched."""
        never_differentiates = promises_of(loss_fn or self._loss_fn).never_differentiates
        compiler, loss_fn = self._compiler, self._compiled_for(loss_fn or self._loss_fn, batch)
        handle_of = self.direct.handle_of if self.is_direct and never_differentiates else None
        with (
            running(StepContext(compiler, note_length=self._note_length)),
            swapped(_module_swaps(state.modules) + _fused(with_fused_lora(state.modules)) + self.memory.swaps()),
            swapped([(compiler, "is_evaluating", True)] if compiler else []),
            swapped(compiler.forward_swaps(state.roots, self._captured, handle_of) if compiler else []),
            compiler.active() if compiler else contextlib.nullcontext(),
            torch.no_grad(),
            self._autocast(),
        ):
            return _as_weighted(loss_fn(self.model, batch))

    def forward_only(self, batch: Batch) -> None:
        """Run the forward pass uncompiled, for an audit or a diagnosis."""
        keeps_graph = not self._is_the_chunked_loss  # another loss may differentiate inside itself
        with self._surroundings(real=False), torch.set_grad_enabled(keeps_graph), self._autocast():
            self._loss_fn(self.model, shallow_copy(batch))

    def __call__(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor], list[int]]:
        """Add the batch's gradients to the window. Returns the loss, the metrics and who got a gradient."""
        window, loss_fn = self._window, self._compiled_for(self._loss_fn, batch)
        self.window_is_whole = self.ran = True
        window.loss_scale.latch(window.scale, window.total)
        for store in window.stores:
            store.gradients.before_forward(window.overwrites)
        # Activation checkpointing runs forwards again during backward, so the surroundings span both.
        with self._surroundings(real=True), torch.enable_grad():
            with self._autocast():
                result = _as_weighted(loss_fn(self.model, batch))
            if self._compiler is not None:
                self._compiler.check()
            loss, weight = result.loss.reshape(()).float(), self._weight_of(result)
            self.last_weight = weight if self._is_on_trial else None
            if not loss.requires_grad:
                raise ValueError(
                    "The loss does not depend on any trainable parameter: it is detached, or all are frozen."
                )
            reached, really = self._leaves_reached(loss)
            self.window_is_whole = False
            for store in window.stores:
                store.gradients.before_backward()
            may_overlap = self._captured or window.reducer.may_start_early
            overlap = self._overlap.during_backward(loss) if may_overlap else contextlib.nullcontext()
            gathered = left_without_gradients(reached - really if window.reducer.is_sharded else ())
            with self._ignored_if_weightless(weight), self._others_untouched(), overlap, gathered:
                loss.backward(window.seed(weight).to(loss.device))
        loss = loss.detach() if weight is None else torch.where(weight != 0, loss.detach(), 0.0)
        self.direct.after_backward()
        touched = [store.gradients.after_backward() for store in window.stores]
        return loss, map_tensors(Tensor.detach, dict(result.metrics)), self._without_unreached(touched, reached, really)

    def _leaves_reached(self, loss: Tensor) -> tuple[set[Tensor], set[Tensor]]:
        """Those that backward will reach, and those that it would uncompiled. Both are empty if they cannot differ."""
        if self._compiler is None or not self._compiler.has_partial_outputs:
            return set(), set()
        reached, really = ({leaf.variable for leaf in leaves_of(loss, really) or ()} for really in (False, True))
        return reached, really

    def _without_unreached(self, touched: list[int], reached: set[Tensor], really: set[Tensor]) -> list[int]:
        places = [
            {place for leaf in leaves for place in self.direct.places_behind(leaf)} for leaves in (reached, really)
        ]
        owners = [store.gradients for store in self._window.stores]
        for gradients, index in places[0] - places[1]:
            touched[owners.index(gradients)] &= ~(1 << index)
        return touched

    def _weight_of(self, result: WeightedLoss) -> Tensor | None:
        if isinstance(result.weight, Tensor):
            return result.weight.detach().reshape(()).to(self._window.total)
        return None if result.weight is None else torch.full_like(self._window.total, result.weight)

    @contextlib.contextmanager
    def _ignored_if_weightless(self, weight: Tensor | None) -> Iterator[None]:
        """Zero the gradients if the weight is 0.

        A mean over no items is 0 / 0, whose gradient is NaN even when backward starts from 0.
        """
        handles = []
        if weight is not None and not self._promises.is_finite_without_weight:
            empty = weight == 0

            def mask(gradient: Tensor) -> Tensor:
                return gradient if gradient.is_sparse else gradient.masked_fill(empty, 0)

            parameters = (p for store in self._window.stores for p in store.parameters if p.requires_grad)
            handles = [p.register_hook(mask) for p in parameters if type(p.data) is Tensor]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
