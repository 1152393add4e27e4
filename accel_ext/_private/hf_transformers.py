"""The private APIs of transformers, and of the `kernels` package that it loads."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

ATTENTION_NAME = "_attn_implementation_internal"
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
LOSS_FUNCTION = "_loss_function"
GPT_NEO_ATTENTION = "_attn"
KERNEL_SOURCE = "_kernel_repo"
NO_WEIGHT_DECAY = "_no_weight_decay"


def modules_kept_in_fp32(module: nn.Module, dtype: torch.dtype) -> list[str]:
    """Names that a transformers or diffusers model asks to keep in fp32 when the rest is `dtype`."""
    names = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16 or hasattr(module, "_internal_dict"):  # diffusers asks it of bf16 as well
        names += getattr(module, "_keep_in_fp32_modules", None) or ()
    return names


def swaps_kernels(module: nn.Module) -> bool:
    """Whether this is a transformers model that chooses its kernels again in `train()` and `eval()`."""
    return vars(module).get("_use_kernels", False)


def stop_swapping_kernels(model: nn.Module) -> None:
    """Keep the kernels that the model has now. Setting `use_kernels` would also reset each layer's `forward`."""
    for module in filter(swaps_kernels, model.modules()):
        vars(module).update(_use_kernels=False, _kernels_mode=None)


def kernel_functions(module: nn.Module) -> list[nn.Module]:
    """The hidden modules through which a layer calls functions that could have a kernel."""
    return list(vars(module).get("_kernel_funcs", {}).values())


def loaded_kernels() -> list[Any]:
    """The layer classes that the `kernels` package has loaded."""
    import kernels

    return list(sys.modules[kernels.LayerRepository.__module__]._CACHED_LAYER.values())


def before_trainer_resumes(accelerator: Any, action: Callable[[nn.Module], None]) -> None:
    """Have the `Trainer` that owns this accelerator call `action(model)` before it loads a checkpoint's weights.

    An accelerator has no reference to its trainer, and the trainer does not call it before that load.
    """
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    trainers = [item for item in gc.get_objects() if issubclass(type(item), kind)] if kind else []
    for trainer in (item for item in trainers if getattr(item, "accelerator", None) is accelerator):

        def load(*args: Any, trainer: Any = trainer, stock: Any = trainer._load_from_checkpoint, **kwargs: Any) -> Any:
            action(trainer.model)
            return stock(*args, **kwargs)

        trainer._load_from_checkpoint = load


def experts_implementation(module: nn.Module) -> str | None:
    return getattr(getattr(module, "config", None), "_experts_implementation", None)


def file_if_present(source: str, name: str) -> str | None:
    """A file of a model's folder or Hub repository."""
    from transformers.utils import cached_file

    return cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    """Whether this is torch's wrapper for activation checkpointing, which FSDP2 uses."""
    return "_checkpoint_wrapped_module" in module._modules


def is_recomputed(module: nn.Module) -> bool:
    """Whether activation checkpointing, transformers' or FSDP2's, runs this module again in backward."""
    return bool(getattr(module, "gradient_checkpointing", False)) or is_checkpoint_wrapper(module)


def checkpointing_switch(model: Any) -> Callable[..., None]:
    """Return the method that turns on activation checkpointing. Its name differs between transformers 5.17 and 5.27."""
    return getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
