"""Bytes of training state in each layout of the masters, and the choice between them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

GIB = 2**30
STATE_SHARE = 0.7  # of the card's memory; activations need the rest


class BytesPerParameter(NamedTuple):
    """The training state of one parameter under AdamW."""

    weights: int
    masters: int
    gradients: int
    moments: float


LAYOUTS = {"fp32": BytesPerParameter(4, 0, 4, 8), "compact": BytesPerParameter(2, 2, 2, 4)}
INT8_MOMENTS = 2 * (1 + 2 / 64)  # each of the two has a byte per value, and a bf16 scale for every 64


def state_bytes(layout: str, moments: str) -> BytesPerParameter:
    """Return the bytes that each parameter takes. `moments` is the policy's choice."""
    return LAYOUTS[layout]._replace(moments=INT8_MOMENTS) if moments == "int8" else LAYOUTS[layout]


def card_memory(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def choose_layout(
    trainable: int, frozen_bytes: int, capacity: int | None, obstacle: str | None, moments: str = "auto"
) -> tuple[str, str]:
    """The layout for `master_weights="auto"`, and why. `obstacle` is what rules compact masters out, if anything."""
    need = {name: (trainable * sum(state_bytes(name, moments)) + frozen_bytes) / GIB for name in LAYOUTS}
    if capacity is None:
        return "fp32", f"fp32 state takes {need['fp32']:.2f} GiB, and there is no GPU memory to fit it in"
    fits = need["fp32"] <= STATE_SHARE * capacity / GIB
    reason = (
        f"fp32 state takes {need['fp32']:.2f} GiB, {'within' if fits else 'over'} {STATE_SHARE:.0%} "
        f"of the card's {capacity / GIB:.2f} GiB"
    )
    if fits:
        return "fp32", reason
    if obstacle is not None:
        return "fp32", f"{reason}, but {obstacle}"
    return "compact", f"{reason}; compact state takes {need['compact']:.2f} GiB"


def has_room_for_whole_gradients(trainable: int, state: int, capacity: int) -> bool:
    """Whether FSDP2 may keep unsharded fp32 gradients through a window, beside `state` bytes of shards."""
    return state + 4 * trainable <= capacity / 2


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def add_memory_advice(error: BaseException, trainable: Sequence[torch.Tensor], moments: str = "auto") -> None:
    """Follow an out-of-memory error with what would help. It keeps its type and its text, which others match on."""
    if not is_out_of_memory(error) or not trainable:
        return
    state = {name: sum(p.numel() for p in trainable) * sum(state_bytes(name, moments)) / GIB for name in LAYOUTS}
    options = ["activation checkpointing", "a smaller batch with more gradient_accumulation_steps"]
    options += ['PrecisionPolicy(moments="int8")'] * (moments != "int8") + ["LoRA or QLoRA", "FSDP2"]
    layout = "fp32" if trainable[0].dtype == torch.float32 else "compact"
    if layout == "fp32":
        options.insert(0, f'PrecisionPolicy(master_weights="compact") in fp16 or bf16 ({state["compact"]:.2f} GiB)')
    advice = (
        f"Weights, gradients and AdamW moments take {state[layout]:.2f} GiB. What would fit more: {'; '.join(options)}."
    )
    error.args = (f"{error}\n{advice}",)
