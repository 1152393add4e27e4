"""The optimizer and its schedule."""

import json
import math

import torch
import transformers
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from accel_ext._private import hf_transformers
from accel_ext.errors import brief
from accel_ext.finetune.config.migrations import was_begun_by_0_1
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError

_DECAY_SHARE = 0.1  # of the updates, in the warmup-stable-decay schedule
# Mamba and the layers that derive from it, RecurrentGemma, and RWKV.
_RECURRENT_CONSTANTS = ("A_log", "D", "recurrent_param", "time_decay", "time_first")


def _is_norm(module: nn.Module) -> bool:
    # transformers defines a norm class for each family (LlamaRMSNorm, T5LayerNorm), and they share no base class.
    named_so = any("Norm" in kind.__name__ for kind in type(module).__mro__)
    return named_so and next(module.children(), None) is None


def _is_constant(name: str, parameter: nn.Parameter) -> bool:
    """A recurrent layer's rates and skip weights. Decay would pull them to zero, which is not their neutral value."""
    return name in _RECURRENT_CONSTANTS or getattr(parameter, hf_transformers.NO_WEIGHT_DECAY, False)


def make_optimizer(model: nn.Module, options: Options) -> torch.optim.AdamW:
    """AdamW over the trainable weights alone, so that the frozen ones can be stored in half precision."""
    spares_constants = not was_begun_by_0_1(options)
    exempt = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if _is_norm(module) or name.rpartition("_")[2] == "bias" or (spares_constants and _is_constant(name, parameter))
    }
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [weight for weight in trainable if weight not in exempt], "weight_decay": options.weight_decay},
        {"params": [weight for weight in trainable if weight in exempt], "weight_decay": 0.0},
    ]
    settings = options.learning_rate, (options.adam_beta1, options.adam_beta2), options.adam_epsilon
    return torch.optim.AdamW([group for group in groups if group["params"]], *settings)


def make_scheduler(optimizer: torch.optim.Optimizer, options: Options, updates: int) -> LambdaLR:
    """A plain scheduler: it counts updates, so it gives the same rates on any number of processes."""
    kind = options.lr_scheduler_type if options.learning_rate else "constant"
    warmup = options.num_warmup_steps or math.ceil(options.warmup_ratio * updates)
    # transformers' polynomial schedule must start above its end, 1e-7, and divides by the updates after warm-up.
    special = {"lr_end": min(1e-7, options.learning_rate / 2)} if kind == "polynomial" else {}
    special |= {"num_decay_steps": math.ceil(_DECAY_SHARE * updates)} if kind == "warmup_stable_decay" else {}
    special |= json.loads(options.lr_scheduler_kwargs or "{}")
    try:
        return transformers.get_scheduler(kind, optimizer, warmup, max(updates, warmup + 1), special)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"--lr_scheduler_kwargs does not suit the {kind} schedule ({brief(error):.200})") from error


def try_the_schedule(options: Options, updates: int) -> None:
    """Refuse its arguments now if they are wrong, before any weights are loaded."""
    schedule = make_scheduler(torch.optim.SGD([torch.zeros(())], options.learning_rate), options, updates)
    try:
        schedule.lr_lambdas[0](max(updates - 1, 0))
    except (TypeError, ValueError, ArithmeticError) as error:
        raise RecipeError(f"--lr_scheduler_kwargs has a value that cannot be used ({brief(error):.200})") from error


def refresh_rates(scheduler: LambdaLR) -> None:
    """Recompute the current rates. A checkpoint's are stale if the run has since been made longer."""
    for group, base, factor in zip(
        scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
    ):
        group["lr"] = base * factor(scheduler.last_epoch)
