"""Choose what trains: LoRA adapters, or all weights but the frozen ones."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .errors import RecipeError, brief
from .options import Options


def adapt(model: Any, options: Options) -> Any:
    if options.lora_rank:
        model = _with_lora(model, options)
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


def _with_lora(model: nn.Module, options: Options) -> Any:
    import peft
    from transformers.pytorch_utils import Conv1D

    targets = [name for name in options.lora_target_modules if name != "all-linear"]
    # peft passes over a mistyped name as long as another one matches.
    modules = [name for name, _ in model.named_modules()]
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
        target_modules=targets or "all-linear",
        modules_to_save=list(options.lora_modules_to_save) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise RecipeError(f"cannot add LoRA ({brief(error):.300}); check --lora_target_modules") from error
