"""The text of `step.explain()`."""

from collections.abc import Iterator, Sequence

from ..capture.audit import PASS_IT_IN, Hazard
from ..capture.graphs import MAX_SIGNATURES, Graphs
from ..optim.engine import Engine
from .compiler import Compiler
from .modes import Mode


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
    for where, reason in compiler.graph_breaks.items():
        yield f"  Graph break at {where}: {reason}. Fix: move that call out of the loss, or branch with torch.where."
    for where, reason in dict.fromkeys(compiler.recompiles):
        yield f"  Recompile at {where}: {reason}. Fix: {_recompile_fix(reason)}."


def capture_lines(mode: Mode, graphs: Graphs | None) -> Iterator[str]:
    if graphs is None:
        yield f"Capture: off ({mode.why})."
    elif graphs.failure:
        yield f"Capture: off, because the step cannot be captured. {graphs.failure}"
    else:
        yield f"Capture: on ({mode.why}), using {graphs.backend.description}."
        yield f"  Batch signatures captured: {graphs.captured_signatures}. The cap is {MAX_SIGNATURES}."
        if graphs.calls_past_cap:
            yield f"  {graphs.calls_past_cap} calls with shapes past the cap ran uncaptured. Fix: pad to a few sizes."
        for caution in graphs.cautions:
            yield f"  Caution: {caution}."
        for change, count in graphs.restarts.items():
            yield f"  Warmed up again {count} time(s), after a change to {change}."


def update_lines(engines: Sequence[Engine], processes: int, sharded: bool) -> Iterator[str]:
    for engine in engines:
        name = type(engine.optimizer).__name__
        if not engine.builds:
            yield f"Update: {name}; its path is chosen at the first call."
        elif engine.fused is None:
            yield f"Update: {name}'s own step(), uncaptured and uncompiled, because {engine.obstacle}."
        else:
            yield f"Update: {name}, fused over {len(engine.parameters)} parameters, with hyperparameters on the device."
    if sharded:
        yield f"Processes: {processes}, reduced by FSDP2."
    elif processes > 1:
        yield f"Processes: {processes}; one all-reduce of the gradients per update, without DDP's communication hooks."


def hazard_lines(hazards: Sequence[Hazard]) -> Iterator[str]:
    for hazard in hazards:
        yield f"Host read or other obstacle to capture at {hazard}"
