"""Making a trainer's files the same whatever the layout of the master weights."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..optim.compact_hooks import REMAINDER
from ..precision import compact


def has_masters(model: nn.Module) -> bool:
    return any(compact.is_compact(p) or (p.requires_grad and p.dtype == torch.float32) for p in model.parameters())


def declare_masters(model: Any, folder: str) -> None:
    """transformers saves the dtype of the first weight, and would round every master to that as it loads them."""
    if isinstance(model, PreTrainedModel) and model.dtype != torch.float32 and not hasattr(model, "peft_config"):
        config = copy.deepcopy(model.config)
        for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
            part.dtype = torch.float32
        config.save_pretrained(folder)


def widen_adapters(model: nn.Module) -> None:
    """Before peft loads an adapter. It would replace each half weight by an fp32 copy, and lose its remainder."""
    for parameter in filter(compact.is_compact, model.parameters()) if hasattr(model, "peft_config") else ():
        compact.widen(parameter)


def _drop_remainders(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for key, state in saved["state"].items():
        saved["state"][key] = {name: value for name, value in state.items() if name != REMAINDER}


@contextlib.contextmanager
def without_remainders(optimizer: Any) -> Iterator[None]:
    """The model's file holds whole masters. A stock trainer would carry these along, and they would grow stale."""
    with contextlib.ExitStack() as stack:
        if getattr(optimizer, "is_compact", False):
            stack.enter_context(optimizer.optimizer.register_state_dict_post_hook(_drop_remainders))
        yield
