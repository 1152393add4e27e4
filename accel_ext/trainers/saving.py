"""Making a trainer's files the same whatever the layout of the master weights, and safe to resume from."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from accel_ext.optim.compact_hooks import REMAINDER
from accel_ext.precision import compact


def widen_adapters(model: nn.Module) -> None:
    """Cast adapters to fp32 before peft loads one.

    It would replace each half weight by a copy, and lose its remainder.
    """
    for parameter in filter(compact.is_compact, model.parameters()) if hasattr(model, "peft_config") else ():
        compact.widen(parameter)


def _drop_remainders(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for key, state in saved["state"].items():
        saved["state"][key] = {name: value for name, value in state.items() if name != REMAINDER}


@contextlib.contextmanager
def without_remainders(optimizer: Any) -> Iterator[None]:
    """Leave the remainders out of the optimizer's file.

    The model's file holds whole masters. A stock trainer would carry these along, and they would grow stale.
    """
    with contextlib.ExitStack() as stack:
        if getattr(optimizer, "is_compact", False):
            stack.enter_context(optimizer.optimizer.register_state_dict_post_hook(_drop_remainders))
        yield


def _is_complete(checkpoint: Path) -> bool:
    """Whether a checkpoint has the trainer's state, which is written last."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def newest_complete_checkpoint(folder: str) -> str:
    numbered = {path.name.rpartition("-")[2]: path for path in Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*")}
    for number in sorted(filter(str.isdecimal, numbered), key=int, reverse=True):
        if _is_complete(numbered[number]):
            return os.fspath(numbered[number])
    raise ValueError(f"No valid checkpoint found in output directory ({folder})")


def mark_incomplete(folder: str, step: int) -> None:
    Path(folder, f"{PREFIX_CHECKPOINT_DIR}-{step}", TRAINER_STATE_NAME).unlink(missing_ok=True)
