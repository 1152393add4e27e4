"""Making a model's own ways of saving give whole masters, whatever their layout."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import compact


def give_masters(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A `state_dict` hook that puts fp32 masters in place of compact weights. Tied weights stay one tensor."""
    for name, parameter in module.named_parameters(recurse=False):
        if compact.is_compact(parameter) and state.get(prefix + name, parameter) is not parameter:
            remainder = compact.remainder_of(parameter)
            earlier = remainder.last_given()
            is_tied = earlier is not None and any(value is earlier for value in state.values())
            state[prefix + name] = master = earlier if is_tied else compact.master_of(parameter)
            remainder.last_given = weakref.ref(master)


def declaring_masters(call: Callable[..., Any], model: Any, /, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """Have `save_pretrained` note fp32.

    `save_pretrained` notes the dtype of the first weight, and loading would round every master to that.
    """
    given = kwargs.get("state_dict")
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad or compact.is_compact(p))
    dtypes = {
        getattr(given.get(name), "dtype", None) if given else torch.float32 if compact.is_compact(p) else p.dtype
        for name, p in trained
    }
    result = call(model, save_directory, *args, **kwargs)
    is_main = kwargs.get("is_main_process", True) and not hasattr(model, "peft_config")
    if is_main and torch.float32 in dtypes and model.dtype != torch.float32:
        config = copy.deepcopy(model.config)
        for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
            part.dtype = torch.float32
        config.save_pretrained(save_directory)
    return result
