"""The text of `step.explain()`."""

from collections.abc import Iterator, Sequence

from accel_ext.capture.audit.hazards import PASS_IT_IN
from accel_ext.compile.compiler import Compiler
from accel_ext.compile.modes import Mode
from accel_ext.optim.reducer import Reducer
from accel_ext.optim.store import Store


def _recompile_fix(reason: str) -> str:
    if "size" in reason or "stride" in reason:
        return "pad batches to one shape"
    if "requires_grad" in reason or "dtype" in reason:
        return "none is needed if this happens once"
    return PASS_IT_IN


def mode_line(compiles: Mode, captures: Mode) -> str:
    first, second = "compiled" if compiles.on else "not compiled", "captured" if captures.on else "not captured"
    if compiles.why == captures.why:
        return f"{first} and {second} ({captures.why})"
    return f"{first} ({compiles.why}) and {second} ({captures.why})"


def compile_lines(mode: Mode, compiler: Compiler | None, graphs_built: int) -> Iterator[str]:
    if compiler is None:
        yield f"Compile: off ({mode.why})."
        return
    if compiler.failure:
        yield f"Compile: off, because it failed ({compiler.failure})."
        return
    yield f"Compile: on, with {compiler.backend} ({mode.why}); {graphs_built} graphs so far."
    if compiler.region_counts:
        yield "  Compiled once per class: " + ", ".join(f"{n} x {name}" for name, n in compiler.region_counts.items())
    if compiler.joined_layers:
        yield "  Linear layers with the same input share one product."
    if compiler.tapped_layers:
        yield "  The gradients of linear layers go straight to their buffers."
    for where, reason in compiler.graph_breaks.items():
        yield f"  Graph break at {where}: {reason}. Fix: move that call out of the loss, or branch with torch.where."
    for where, reason in dict.fromkeys(compiler.recompiles):
        yield f"  Recompile at {where}: {reason}. Fix: {_recompile_fix(reason)}."


def update_lines(stores: Sequence[Store], reducer: Reducer) -> Iterator[str]:
    for store in stores:
        name = type(store.optimizer).__name__
        if not store.builds:
            yield f"Update: {name}; its path is chosen at the first call."
        elif store.fused is None:
            yield f"Update: {name}'s own step(), uncaptured and uncompiled, because {store.obstacle}."
        else:
            kept = "8-bit moments and hyperparameters" if store.moments == "int8" else "hyperparameters"
            yield f"Update: {name}, fused over {len(store.parameters)} parameters, with {kept} on the device."
    if reducer.description:
        yield f"Processes: {reducer.processes}; {reducer.description}."
