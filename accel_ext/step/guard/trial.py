"""Running one batch forward and backward on any path, as often as a check wants, with no effect on training."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from accel_ext._private import cpython, torch_nn, torch_ops
from accel_ext._swap import Swap, swapped
from accel_ext.capture.audit.hazards import tensors_in
from accel_ext.capture.audit.snapshot import Snapshot
from accel_ext.capture.audit.undo import Undo, random_state, undone
from accel_ext.capture.inputs import Unrepeatable, map_tensors, signature
from accel_ext.check import dropout
from accel_ext.check.checker import Inconclusive
from accel_ext.check.comparison import TOLERANCES, Measurement
from accel_ext.errors import ProcessError, in_one_line
from accel_ext.fast_paths import PLAIN, CannotCheck, FastPath, Selection, selected
from accel_ext.precision.layout import is_out_of_memory
from accel_ext.step.microbatch import MicroBatch
from accel_ext.step.watcher import Watcher
from accel_ext.step.window import Window
from accel_ext.types import Batch

from . import plain_memory

# The plain model holds its logits about three times over. A GPU may refuse an allocation, but a CPU ends the process.
_MOST_LOGITS = 1 << 27
_SMALL_BUFFER = 1 << 16  # elements


class TrialBatch(NamedTuple):
    """A batch, and what makes it ready for the loss. Only one that `is_raw` still needs its `preparation`."""

    batch: Batch
    is_raw: bool = False
    preparation: Callable[[Batch], Batch] = lambda batch: batch
    to_device: Callable[[Batch], Batch] = lambda batch: batch

    def prepare(self, batch: Batch) -> Batch:
        return self.to_device(self.preparation(batch) if self.is_raw else batch)


class Parts(NamedTuple):
    """What a trial needs of its step."""

    accelerator: Accelerator
    micro_batch: MicroBatch
    window: Window
    watcher: Watcher
    run_aside: Callable[[Callable[[], Any]], Any]
    user_functions: Sequence[Callable[..., Any]]  # the loss and `prepare_batch`


class _Watch(Undo):
    """It also notes the dtypes that are computed in, and stops a collective before the other processes wait for it.

    Under FSDP2 they all run it `together`, and what FSDP2 itself writes must stay.
    """

    def __init__(self, buffers: Sequence[Tensor], exempt: set[int], together: bool) -> None:
        super().__init__(buffers, exempt)
        self._together = together
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._together and cpython.is_called_from("torch.distributed.fsdp."):
            return func(*args, **(kwargs or {}))
        if getattr(func, "namespace", None) in torch_ops.COLLECTIVES and not self._together:
            raise CannotCheck("the loss communicates with other processes")
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if isinstance(result, Tensor):
            with torch_ops.no_function_modes():
                self.dtypes.add(result.dtype)
        return result


def _without_dropout(modules: Sequence[nn.Module]) -> list[Swap]:
    """Return swaps that turn dropout off.

    Evaluation mode would also turn off activation checkpointing, and terms that a model adds only in training.
    """
    rates = dropout.rates_in(module for module in modules if module.training)
    return [(module, name, 0.0) for module, name in rates if dropout.is_on(vars(module)[name])]


class Trial:
    """Use it in a `with` block, during which the gradient buffers are its own. It raises `CannotCheck` if it cannot be.

    It runs a sample of the batch's labels without dropout, unless `as_it_is`.
    """

    def __init__(self, parts: Parts, source: TrialBatch, as_it_is: bool = False) -> None:
        self._parts, self._window, self._micro_batch = parts, parts.window, parts.micro_batch
        self._gradients = [store.gradients for store in parts.window.stores]
        self._is_sharded = parts.window.reducer.is_sharded
        weights = [weight for gradients in self._gradients for weight in gradients.parameters]
        self._state = parts.watcher.python_state
        # Our own losses on a library's modules write to nothing but buffers, so their operators need no watching.
        self.runs_users_code = bool(self._state.hooks) or not self._micro_batch.runs_only_known_code
        if self.runs_users_code or len(parts.user_functions) > 1:
            self._state = self._state.including(parts.user_functions)
        self._refuse_what_cannot_be_undone(source.batch, weights)

        self._source, self._selection = source, Selection(hides_labels=not as_it_is)
        self._dropout = [] if as_it_is else _without_dropout(self._state.modules)
        self._weights = weights
        scale = self._window.loss_scale
        # A mean over a few labels has larger gradients than the run's own.
        self.scales = [float(scale.value) / 8 / 32**n for n in range(3)] if scale.is_dynamic else [1.0]
        self.used: set[FastPath] = set()

    def _refuse_what_cannot_be_undone(self, batch: Batch, weights: Sequence[Tensor]) -> None:
        if any(map(torch_nn.has_hooks_after_accumulation, weights)):
            raise CannotCheck("hooks act on the gradients during backward")
        if name := self._state.consumable:
            raise CannotCheck(f"the loss uses `{name}`, which a second run would use up")
        if any(x.requires_grad and not x.is_leaf for x in self._state.tensors()):
            raise CannotCheck("the loss sends gradients to a graph outside the model")
        try:
            signature(batch, [])
        except Unrepeatable:
            raise CannotCheck("the batch holds something that cannot be copied, or that requires grad") from None

    def __enter__(self) -> "Trial":
        window, micro_batch = self._window, self._micro_batch
        buffers = [buffer for gradients in self._gradients for buffer in gradients.buffers]
        window.reducer.finish_started()
        self._overwrites = window.overwrites
        for buffer in buffers if self._overwrites else ():
            buffer.zero_()  # zeros need no copy
        small = (x for module in self._state.modules for x in module.buffers(recurse=False))
        kept = [x for x in small if x.numel() <= _SMALL_BUFFER and x.layout == torch.strided]
        self._undo = _Watch(kept, set(map(torch_ops.storage_id, buffers)), self._is_sharded)
        with contextlib.ExitStack() as stack:
            before = stack.enter_context(Snapshot((buffer.untyped_storage() for buffer in buffers), window.device))
            stack.callback(before.restore)
            stack.enter_context(window.set_aside())
            stack.enter_context(micro_batch.on_trial([] if self._is_sharded else self._other_weights()))
            self._stack = stack.pop_all()
        # Only now does FSDP2 show the optimizer's own parameters.
        names: dict[Tensor, str] = {p: name for root in self._state.roots for name, p in root.named_parameters()}
        self.layers = [names.get(weight, "").rpartition(".")[0] or "the model" for weight in self._weights]
        return self

    def _other_weights(self) -> list[Tensor]:
        """All that could get a gradient, and that the step does not update."""
        reached = (*self._state.tensors(), *(p for root in self._state.roots for p in root.parameters()))
        loose = (x for x in reached if x.requires_grad and self._window.place_of(x) is None)
        return list(dict.fromkeys([*self._parts.watcher.other_weights(), *loose]))

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @functools.cached_property
    def _stored_dtypes(self) -> set[torch.dtype]:
        return {p.dtype for module in self._state.modules for p in module.parameters(recurse=False)}

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype in which the run computes. A GPU may use TF32 for any fp32 product."""
        dtypes = {*self._stored_dtypes, *self._undo.dtypes, self._micro_batch.autocast_dtype}
        dtypes.add(torch.float32 if self._window.device.type == "cpu" else torch.float16)
        return max((dtype for dtype in TOLERANCES if dtype in dtypes), key=TOLERANCES.__getitem__)

    def plain(self, scale: float, *, cut: bool = True, in_fp32: bool = False) -> Measurement:
        selection = replace(self._selection, dropped=PLAIN, used=set(), cuts=cut, most_logits=_MOST_LOGITS)
        in_fp32 = in_fp32 and not self._is_sharded  # FSDP2 casts the weights itself
        try:
            with (
                self._parts.accelerator.full_precision() if in_fp32 else contextlib.nullcontext(),
                torch.compiler.set_stance("force_eager"),
                swapped(list(plain_memory.small_gradients(self._state.modules, self._window.buffer_of))),
                # torch.func, which a loss of the user's may call, refuses these hooks.
                plain_memory.casts_made_again() if self._micro_batch.runs_only_known_code else contextlib.nullcontext(),
            ):
                return self._measure(selection, scale, is_plain=True)
        except (CannotCheck, ProcessError, Warning):
            raise
        except Exception as error:
            reason: CannotCheck = Inconclusive(f"the plain model raised {in_one_line(error)}")
            reason = CannotCheck("the plain model does not fit in memory") if is_out_of_memory(error) else reason
        raise reason  # outside the handler, whose traceback holds the activations

    def fast(self, dropped: frozenset[FastPath], scale: float) -> Measurement:
        selection = replace(self._selection, dropped=dropped, used=self.used)
        try:
            return self._measure(selection, scale, is_plain=False)
        except (RuntimeError, MemoryError) as error:
            if self._is_sharded or not is_out_of_memory(error):
                raise
        raise Inconclusive("there was not enough memory")

    def _measure(self, selection: Selection, scale: float, is_plain: bool) -> Measurement:
        window = self._window
        window.scale.fill_(scale)
        with selected(selection), contextlib.ExitStack() as stack:
            overwrites = self._overwrites and self._micro_batch.is_direct
            stack.enter_context(swapped([(window, "clears_gradients", not overwrites)]))
            for gradients in self._gradients:
                stack.enter_context(gradients.preserved())
            # Products overwrite only what products wrote the time before, so the first run cannot show that.
            if overwrites and not any(gradients.were_products for gradients in self._gradients):
                self._run(is_plain)
            return self._run(is_plain)

    def _run(self, is_plain: bool) -> Measurement:
        device = self._window.device

        def run() -> Measurement:
            for gradients in () if self._window.overwrites else self._gradients:
                gradients.zero()
            with undone(self._undo, self._state, device):
                batch = self._source.prepare(map_tensors(Tensor.clone, self._source.batch))
                with (
                    self._micro_batch.with_settings(self._dropout),
                    self._undo if is_plain and self.runs_users_code else contextlib.nullcontext(),
                ):
                    loss, metrics, _ = self._micro_batch(batch)
                draws = b"".join(state.numpy().tobytes() for state in random_state(device))
            results = [x.to("cpu", copy=True) for x in tensors_in(loss, self._micro_batch.last_weight, metrics)]
            self._micro_batch.last_weight = None  # it may lie in the graphs' memory
            mean = float(self._window.reducer.measured_together(loss.cpu().double()))
            return Measurement(mean, self._window.sketch() / float(self._window.scale), draws, results)

        try:
            return self._parts.run_aside(run)
        except Exception as error:
            if not self._is_sharded or isinstance(error, CannotCheck | Warning):
                raise
            # The others may be waiting for this process in a collective, so it cannot try another way alone.
            raise ProcessError(f"A check under FSDP2 raised {in_one_line(error)}. check=False skips it.") from error
