"""Compiling the pieces of one step, counting the graphs, and falling back when compilation fails."""

import contextlib
import functools
import itertools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn

from accel_ext._private import torch_dynamo, torch_ops
from accel_ext._swap import Swap
from accel_ext.capture.audit import location
from accel_ext.capture.audit.hazards import tensors_in
from accel_ext.capture.inputs import Ragged
from accel_ext.errors import CaptureError, in_one_line
from accel_ext.types import StepStats

from . import reachable_weights
from .linear_pass import HandleOf, Rewritten
from .modes import backend_of, resolve_modes
from .regions import has_repeated_blocks, regions_of
from .transformers_patches import with_traceable_dora, without_unused_cache

_serial = itertools.count()
Forward = Callable[..., Any]


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _with_input_gradient(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The first block of a frozen base is the only one whose input needs no gradient. Asking for one all the same costs
    a little work, and saves compiling a second graph for that block alone."""
    first = args[0] if args else None
    if torch.is_grad_enabled() and isinstance(first, Tensor) and first.is_floating_point() and not first.requires_grad:
        args = first.detach().requires_grad_().clone(), *args[1:]  # a block may write to its input, but not to a leaf
    return forward(*args, **kwargs)


def _own_entry_point(name: str) -> Callable[..., Any]:
    """Make a function for Dynamo to compile.

    Dynamo files graphs and shape history under the code object. A new one keeps ours apart from everyone's.
    """
    return types.FunctionType(_call.__code__.replace(co_name=f"{name}_{next(_serial)}"), globals())


class Compiler:
    """Compiles functions and a model's blocks for one step. If `taped`, the CPU tape is able to see its graphs."""

    def __init__(
        self, plugin: TorchDynamoPlugin, required: bool, stats: StepStats, where: str, taped: bool = False
    ) -> None:
        self.backend = backend_of(plugin)
        self._plugin = plugin
        self._options = dict(plugin.options or {}) | (torch_ops.VISIBLE_TO_DISPATCH if taped else {})
        self._required = required
        self._stats = stats
        self._where = where
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._settings = torch_dynamo.compiler_settings()
        self._warned = False
        self.ragged_length: int | None = None  # of the batch that is running, if the next may have another
        self.failure: str | None = None
        self.graph_breaks: dict[str, str] = {}
        self.recompiles: list[tuple[str, str]] = []
        self.region_counts: dict[str, int] = {}
        self.rewrites_layers = self.is_evaluating = False
        self.is_on_the_side = False  # the user's code runs with other settings than in training, and gets other graphs
        self.has_partial_outputs = False  # some graph has an output that depends on only some of its weights
        self.joined_layers = self.tapped_layers = 0  # in the graphs, each of which serves many blocks

    def _with_backend(self, graph: Any, inputs: Any) -> Any:
        return torch_dynamo.compile_graph(graph, inputs, self.backend, self._plugin.mode, self._options)

    def _with_layers_rewritten(self, handle_of: HandleOf | None, graph: Any, inputs: Any) -> Any:
        with torch_ops.unobserved():
            new = Rewritten(graph, inputs, handle_of)
            arguments = new.arguments(inputs)
        if not (new.joined or new.tapped):
            return self._with_backend(graph, inputs)
        kept = len(new.kept)
        compiled = self._with_backend(new.graph, [*arguments[:kept], *torch_dynamo.with_fixed_shapes(arguments[kept:])])
        self.joined_layers += new.joined
        self.tapped_layers += new.tapped
        return lambda *given: compiled(*new.arguments(given))

    def _compile_graph(self, build: Callable[[Any, Any], Any], graph: Any, inputs: Any) -> Any:
        """Compile a graph, or return it uncompiled. Raising would stop a forward pass or an update half way."""
        if self.failure is None:
            try:
                with torch_ops.unobserved():
                    sources = reachable_weights.sources_of_outputs(graph)
                compiled = build(graph, inputs)
            except Exception as error:
                if torch_dynamo.is_dynamo_signal(error):
                    raise
                self._note_failure(error)
            else:
                self._stats.compiles += 1
                self.has_partial_outputs |= bool(sources)
                return reachable_weights.noting_sources(compiled, sources) if sources else compiled
        return graph.forward

    def _note_failure(self, error: Exception) -> None:
        self.failure = in_one_line(getattr(error, "inner_exception", error))

    def _note_recompile(self, where: str, failure: Any) -> None:
        if self.is_evaluating or "grad_mode" in str(failure.reason):  # evaluation needs graphs of its own
            return
        self.recompiles.append((where, str(failure.reason).strip().partition("\n")[0].partition("  #")[0]))

    def _entry(
        self, key: Any, name: str, where: str, dynamic: bool | None, build: Callable[[Any, Any], Any] | None = None
    ) -> Callable[..., Any]:
        if key not in self._compiled:
            on_recompile = functools.partial(self._note_recompile, where)
            backend = functools.partial(self._compile_graph, build or self._with_backend)
            self._compiled[key] = torch_dynamo.dynamo_compile(_own_entry_point(name), backend, dynamic, on_recompile)
        return self._compiled[key]

    def _guarded(self, entry: Forward, function: Forward, is_ours: bool, /, *args: Any, **kwargs: Any) -> Any:
        if self.failure is not None:
            return function(*args, **kwargs)
        if self.ragged_length is not None and not is_ours:
            for tensor in tensors_in(args, kwargs, [list(x.values()) for x in args if isinstance(x, Ragged)]):
                torch_dynamo.mark_length_dynamic(tensor, self.ragged_length)
        try:
            return entry(function, *args, **kwargs)
        except torch_dynamo.dynamo_error() as error:
            tracing_error = error
        result = function(*args, **kwargs)  # if the fault is in the user's code, this raises it plainly
        self._note_failure(tracing_error)
        return result

    def __call__(self, function: Callable[..., Any], location_of: Any = None) -> Callable[..., Any]:
        """One of our functions, compiled. `location_of` is the user's function that it calls, if any."""
        key = function if location_of is None else (function, self.is_on_the_side)
        if key not in self._compiled:
            dynamic = None if location_of is None else self._plugin.dynamic  # our kernels mark their own dimensions
            self._entry(key, function.__name__, location.of_function(location_of or function), dynamic)
        return functools.partial(self._guarded, self._compiled[key], function, location_of is None)

    def forward_swaps(
        self, models: Sequence[nn.Module], captured: bool, handle_of: HandleOf | None = None
    ) -> list[Swap]:
        """Compiled `forward`s, to be set on the modules while the step runs. Their hooks stay uncompiled.

        With `handle_of`, the gradients of their linear layers go straight to the buffers.
        """
        build = functools.partial(self._with_layers_rewritten, handle_of) if self.rewrites_layers else None
        swaps: dict[nn.Module, Callable[..., Any]] = {}
        self.region_counts = {}
        for model in filter(has_repeated_blocks, models):
            regions = regions_of(model)
            kinds = [type(region) for region in regions]
            for region, kind in zip(regions, kinds, strict=True):
                if region not in swaps:
                    self.region_counts[kind.__name__] = self.region_counts.get(kind.__name__, 0) + 1
                where = location.of_function(kind.forward)
                key = kind, handle_of is None, self.is_on_the_side
                entry = self._entry(key, kind.__name__, where, self._plugin.dynamic, build)
                swaps[region] = functools.partial(self._guarded, entry, region.forward, False)
                is_adapted = len({p.requires_grad for p in region.parameters()}) == 2
                if is_adapted and kinds.count(kind) > 1:
                    swaps[region] = functools.partial(_with_input_gradient, swaps[region])
            # Traced from the loss, the model's loop would unroll into one graph of every block.
            swaps.setdefault(model, without_unused_cache(model, model.forward, captured))
        return with_traceable_dora() + [
            (
                module,
                "forward",
                functools.wraps(module.forward, updated=())(torch.compiler.disable(_as_function(forward))),
            )
            for module, forward in swaps.items()
        ]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        breaks = torch_dynamo.graph_breaks()
        known = len(breaks)
        try:
            with self._settings:
                yield
        finally:
            for entry in breaks[known:]:
                reason = entry.reason.strip().partition("\n")[0]
                where = location.describe((frame.filename, frame.lineno) for frame in reversed(entry.user_stack))
                if where and "torch.compiler.disable" not in entry.reason:  # those are our own region boundaries
                    self.graph_breaks.setdefault(where, reason)

    def check(self) -> None:
        """Report a failure, at a point where the weights and the window are whole."""
        if self.failure is None or self._warned:
            return
        fix = "Inductor needs a C++ compiler on CPU, and Triton and a C compiler on a GPU"
        if self._required:
            raise CaptureError(
                f"{self._where}: the step cannot be compiled ({self.failure}). {fix}. Or pass compile=False."
            )
        self._warned = True
        warnings.warn(f"{self._where}: the step runs without compilation ({self.failure}). {fix}.", stacklevel=2)


class UpdateCompiler:
    """Compact masters in a stock loop compile their update wherever `compile=None` would."""

    def __init__(self, plugin: TorchDynamoPlugin, device: torch.device) -> None:
        wanted = resolve_modes(None, False, plugin, device, False, False)[0].on
        self._compiler = Compiler(plugin, False, StepStats(), "the update of compact masters") if wanted else None

    def __call__(self) -> Compiler | None:
        if self._compiler is not None:
            self._compiler.check()
        return self._compiler


def _as_function(forward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: forward(*args, **kwargs)
