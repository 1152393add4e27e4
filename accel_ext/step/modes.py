"""Resolving `compile=None` and `capture=None` from the launch profile."""

from typing import Any, NamedTuple

import torch

from ..errors import CaptureError


class Mode(NamedTuple):
    on: bool
    required: bool
    why: str


def resolve_modes(
    compile: bool | None, capture: bool | None, plugin: Any, device: torch.device, own_loss: bool, sharded: bool
) -> tuple[Mode, Mode]:
    for name, value in (("compile", compile), ("capture", capture)):
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be True, False or None, not {value!r}.")
    backend = plugin.backend.value
    on_cuda = device.type == "cuda"
    if backend == "NO":
        why = f"the default on {device.type}"
        compiles, captures = Mode(on_cuda, False, why), Mode(on_cuda and not own_loss, False, why)
        if on_cuda and own_loss:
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

    obstacle = None
    if sharded:
        obstacle = "FSDP2 gathers and frees weights during the step, so they have no fixed addresses"
    elif device.type not in ("cuda", "cpu"):
        obstacle = f"there is no capture backend for {device.type}"
    if obstacle and captures.required:
        raise CaptureError(f"The step cannot be captured: {obstacle}. Pass capture=False.")
    return compiles, Mode(False, False, obstacle) if obstacle and capture is None else captures
