"""Choose what trains: LoRA adapters, or all weights but the frozen ones."""

import re
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .errors import RecipeError, brief
from .multimodal import towers
from .options import Options
from .released import continues_released_run


def adapt(model: Any, options: Options) -> Any:
    released = continues_released_run(options)
    unused = [] if released else towers(model)
    for name in unused:
        model.get_submodule(name).requires_grad_(False)
    if options.lora_rank:
        model = _with_lora(model, options, unused, released)
    parameters = dict(model.named_parameters(remove_duplicate=False))  # A tied weight answers to both its names.
    for pattern in options.freeze:
        matched = [parameter for name, parameter in parameters.items() if _matches(name, pattern)]
        if not matched:
            names = list(parameters)
            raise RecipeError(f"--freeze {pattern} matches no parameter; they run from {names[0]} to {names[-1]}")
        for parameter in matched:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise RecipeError("--freeze leaves nothing to train; use narrower patterns")
    return model


def _matches(name: str, pattern: str) -> bool:
    """Whole dotted parts match, anywhere in the name: `layers.1` is not `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _expert_weights(model: nn.Module) -> list[str]:
    """Fused experts keep each projection of all the experts in one 3-D weight, and have no linear layers."""
    return [name for name, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in name]


def frozen_experts(model: nn.Module) -> list[str]:
    """The weights of fused experts that neither train nor have an adapter."""
    modules: Any = model.modules()
    adapted = {module.get_param() for module in modules if hasattr(module, "parameter_name")}
    return [
        name.replace(".base_layer", "")
        for name in _expert_weights(model)
        if model.get_parameter(name) not in adapted and not re.search("modules_to_save|original_module", name)
    ]


def _with_lora(model: Any, options: Options, unused: list[str], released: bool) -> Any:
    import peft
    from transformers.pytorch_utils import Conv1D

    named = [name for name in options.lora_target_modules if name != "all-linear"]
    modules = [name for name, _ in model.named_modules()]
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    # Names of linear layers, such as down_proj, keep meaning those alone.
    experts = {
        name: weights
        for name in named
        if not any(f".{layer}".endswith(f".{name}") for layer in linear)
        and (weights := [weight for weight in _expert_weights(model) if _matches(weight, name)])
    }
    targets = [name for name in named if name not in experts]
    # Some routers, such as Llama 4's, are linear layers that return several tensors, which an adapter cannot wrap.
    excluded = unused + [name for name in linear if "Router" in type(model.get_submodule(name)).__name__]
    wants_all = not named or ("all-linear" in options.lora_target_modules and not (released and targets))
    if wants_all and targets:  # peft knows "all-linear" only when it stands alone.
        targets += [name for name in linear if model.get_submodule(name) is not model.get_output_embeddings()]
    # peft passes over a mistyped name as long as another one matches.
    for flag, names in (("--lora_target_modules", targets), ("--lora_modules_to_save", options.lora_modules_to_save)):
        for name in names:
            if not any(f".{module}".endswith(f".{name}") for module in modules):
                layers = {
                    name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")
                }
                raise RecipeError(f"{flag} {name} matches no module; this model has {', '.join(sorted(layers))}")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or 2 * options.lora_rank,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if wants_all and not targets else targets,
        target_parameters=sorted({".".join(w.split(".")[-2:]) for ws in experts.values() for w in ws}) or None,
        exclude_modules=f"({'|'.join(map(re.escape, excluded))})(\\..*)?" if excluded else None,
        modules_to_save=list(options.lora_modules_to_save) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise RecipeError(f"cannot add LoRA ({brief(error):.300}); check --lora_target_modules") from error
