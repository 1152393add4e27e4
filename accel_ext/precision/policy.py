"""The user's choices about dtypes."""

import re
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from accel_ext._private import torch_nn

_NORM_CLASS = re.compile(r"Norm(alization)?(\dd|Gated|Act\dd)?$")
HALF_DTYPES = (torch.float16, torch.bfloat16)
AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class PrecisionPolicy:
    """How `Accelerator.prepare` stores each weight.

    Args:
        on_half_trainable: Give half trainable weights fp32 masters (`"upcast"`), or raise (`"error"`).
        frozen_dtype: Dtype of frozen weights. `"auto"` is the mixed-precision dtype; `None` leaves them untouched.
        keep_fp32: Modules, or globs of their names, that are stored in fp32 and run with autocast off.
        master_weights: `"fp32"` (16 bytes per parameter with AdamW), `"compact"` (10), or `"auto"`.
        moments: How Adam's moments are stored. `"auto"` is fp32, or bf16 with compact masters. `"int8"` takes a byte
            for each, which makes about 10 bytes per parameter with fp32 masters and 8 with compact ones.
    """

    on_half_trainable: Literal["upcast", "error"] = "upcast"
    frozen_dtype: Literal["auto"] | torch.dtype | None = "auto"
    keep_fp32: tuple[str | nn.Module, ...] = ()
    master_weights: Literal["auto", "fp32", "compact"] = "auto"
    moments: Literal["auto", "int8"] = "auto"

    def __post_init__(self) -> None:
        choices = {
            "on_half_trainable": ("upcast", "error"),
            "frozen_dtype": ("auto", None, *HALF_DTYPES, torch.float32),
            "master_weights": ("auto", "fp32", "compact"),
            "moments": ("auto", "int8"),
        }
        for field, allowed in choices.items():
            if getattr(self, field) not in allowed:
                raise ValueError(f"PrecisionPolicy.{field} must be one of {allowed}, not {getattr(self, field)!r}.")
        kept = (self.keep_fp32,) if isinstance(self.keep_fp32, str | nn.Module) else tuple(self.keep_fp32)
        for entry in kept:
            if not isinstance(entry, str | nn.Module):
                raise ValueError(f"PrecisionPolicy.keep_fp32 takes name globs or modules, not {type(entry).__name__}.")
        object.__setattr__(self, "keep_fp32", kept)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def name_some(names: list[str]) -> str:
    """`a, b, c and 12 more`, for error messages."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, torch_nn.NORM_BASES) or any(_NORM_CLASS.search(c.__name__) for c in type(module).__mro__)
