"""Resolving `compile=None` and `capture=None` from the launch profile."""

from typing import NamedTuple

import torch
from accelerate.utils import TorchDynamoPlugin

from accel_ext.errors import CaptureError


class Mode(NamedTuple):
    """Whether a step compiles, or captures. If it is `required`, falling back is an error."""

    on: bool
    required: bool
    why: str


def backend_of(plugin: TorchDynamoPlugin) -> str:
    """The backend that compiles a step. Three of a profile's choices are not compilers."""
    backend = plugin.backend.value.lower()
    return "inductor" if backend in ("no", "eager", "cudagraphs") else backend


def resolve_modes(
    compile: bool | None,
    capture: bool | None,
    plugin: TorchDynamoPlugin,
    device: torch.device,
    may_read_state: bool,
    sharded: bool,
) -> tuple[Mode, Mode]:
    for name, value in (("compile", compile), ("capture", capture)):
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be True, False or None, not {value!r}.")
    backend = plugin.backend.value
    on_cuda = device.type == "cuda"
    if backend == "NO":
        why = f"the default on {device.type}"
        compiles, captures = Mode(on_cuda, False, why), Mode(on_cuda and not may_read_state, False, why)
        if on_cuda and may_read_state:
            captures = Mode(False, False, "your own loss may read Python state, so it must opt in with capture=True")
    else:
        why = f"the profile has dynamo_backend {backend}"
        compiles = Mode(backend not in ("EAGER", "CUDAGRAPHS") and not plugin.disable, False, why)
        graphs = backend == "CUDAGRAPHS" or (
            backend == "INDUCTOR" and plugin.mode in ("reduce-overhead", "max-autotune")
        )
        captures = Mode(graphs, False, f"{why} and dynamo_mode {plugin.mode}")
    if compile is not None:
        compiles = Mode(compile, compile, f"compile={compile}")
    if capture is not None:
        captures = Mode(capture, capture, f"capture={capture}")

    if captures.on and compiles.on and device.type == "cpu" and backend_of(plugin) not in ("inductor", "aot_eager"):
        return compiles, Mode(False, False, f"the CPU tape cannot see what {backend_of(plugin)} runs")
    obstacle = None
    if sharded:
        obstacle = (
            "FSDP2 communicates inside the step, and each process records, checks and gives up its graphs by itself"
        )
    elif device.type not in ("cuda", "cpu"):
        obstacle = f"there is no capture backend for {device.type}"
    if obstacle and captures.required:
        raise CaptureError(f"The step cannot be captured: {obstacle}. Pass capture=False.")
    return compiles, Mode(False, False, obstacle) if obstacle and capture is None else captures
