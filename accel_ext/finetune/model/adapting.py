"""Choose what trains: LoRA adapters, or all weights but the frozen ones."""

import copy
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedModel

from accel_ext.errors import brief
from accel_ext.finetune.config.migrations import rules_of, was_begun_by_0_1
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.precision.layers.quantised import is_4bit, is_quantised

from .experts import expert_weights
from .models import load_vocabulary
from .multimodal import towers
from .vocabulary import ROWS, Vocabulary, resize

if TYPE_CHECKING:
    from peft import LoraConfig


def adapt(
    model: PreTrainedModel,
    options: Options,
    vocabulary: Vocabulary | None = None,
    untrained: Sequence[int] = (),
    is_for_export: bool = False,
) -> Any:
    """Add LoRA and freeze what the options ask.

    `model` comes from `load_model`, or is a skeleton. Given the run's `vocabulary`, no tokenizer is loaded.

    LoRA also trains the rows of the `untrained` tokens. `is_for_export` says that the run trains only the language
    model inside this one.
    """
    begun_by_0_1, vocabulary = was_begun_by_0_1(options) and not is_for_export, vocabulary or load_vocabulary(options)
    resize(model, vocabulary)
    unused = [] if begun_by_0_1 else towers(model)
    unreached = [model.get_submodule(name) for name in unused]
    if options.adapter:  # It may have layers in a tower, which are frozen with the tower.
        model = _carried_on(model, options, vocabulary, untrained, unused)
    for module in unreached:
        module.requires_grad_(False)
    if options.lora_rank and not options.adapter:
        model = _with_lora(model, options, vocabulary, untrained, unused, begun_by_0_1)
    parameters = dict(model.named_parameters(remove_duplicate=False))  # A tied weight answers to both its names.
    for pattern in options.freeze:
        matched = [name for name in parameters if _matches(name, pattern)]
        if not matched:
            names = list(parameters)
            raise RecipeError(f"--freeze {pattern} matches no parameter; they run from {names[0]} to {names[-1]}")
        for name in matched:
            if not ((vocabulary.trained or untrained) and ROWS in name):
                parameters[name].requires_grad_(False)
    if vocabulary.trained or untrained or options.adapter:
        from . import new_rows

        if not options.uses_lora:
            new_rows.add_to_frozen(model, vocabulary.trained)
        new_rows.use_our_layers(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RecipeError("--freeze leaves nothing to train; use narrower patterns")
    return model


def _matches(name: str, pattern: str) -> bool:
    """Whether a name matches a pattern.

    Whole dotted parts match, anywhere in the name: `layers.1` is not `layers.10`.
    """
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _lora_config(model: PreTrainedModel, options: Options, unused: list[str], begun_by_0_1: bool) -> "LoraConfig":
    import peft
    from transformers.pytorch_utils import Conv1D

    from .new_rows import is_named

    named = [name for name in options.lora_target_modules if name != "all-linear"]
    modules = [name for name, _ in model.named_modules()]
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    # Names of linear layers, such as down_proj, keep meaning those alone.
    experts = {
        name: weights
        for name in named
        if not any(is_named(layer, [name]) for layer in linear)
        and (weights := [weight for weight in expert_weights(model) if _matches(weight, name)])
    }
    targets = [name for name in named if name not in experts]
    if not options.lora_target_modules and rules_of(options) >= 3 and not options.use_dora:
        left_out = [*unused, *options.lora_modules_to_save]
        experts[""] = [weight for weight in expert_weights(model) if not any(_matches(weight, n) for n in left_out)]
    # Some routers, such as Llama 4's, are linear layers that return several tensors, which an adapter cannot wrap.
    excluded = unused + [name for name in linear if "Router" in type(model.get_submodule(name)).__name__]
    wants_all = not named or ("all-linear" in options.lora_target_modules and not (begun_by_0_1 and targets))
    if wants_all and targets:  # peft knows "all-linear" only when it stands alone.
        targets += [name for name in linear if model.get_submodule(name) is not model.get_output_embeddings()]
    # peft passes over a mistyped name as long as another one matches.
    for flag, names in (("--lora_target_modules", targets), ("--lora_modules_to_save", options.lora_modules_to_save)):
        for name in names:
            if not any(is_named(module, [name]) for module in modules):
                layers = {
                    name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")
                }
                raise RecipeError(f"{flag} {name} matches no module; this model has {', '.join(sorted(layers))}")
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or 2 * options.lora_rank,
        lora_dropout=options.lora_dropout,
        # DoRA starts from the base's values, which a memory plan's 4-bit layers lack.
        use_dora=options.use_dora and not (model.device.type == "meta" and any(map(is_4bit, model.modules()))),
        use_rslora=options.use_rslora,
        revision=options.model_revision,
        target_modules="all-linear" if wants_all and not targets else targets,
        target_parameters=sorted({".".join(w.split(".")[-2:]) for ws in experts.values() for w in ws}) or None,
        exclude_modules=f"({'|'.join(map(re.escape, excluded))})(\\..*)?" if excluded else None,
        modules_to_save=list(options.lora_modules_to_save) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def _with_lora(
    model: PreTrainedModel,
    options: Options,
    vocabulary: Vocabulary,
    untrained: Sequence[int],
    unused: list[str],
    begun_by_0_1: bool,
) -> Any:
    from . import new_rows

    config = _lora_config(model, options, unused, begun_by_0_1)
    _refuse_quantised(model, config.modules_to_save, "leave it out of --lora_modules_to_save")
    config = new_rows.add_to_lora(config, model, vocabulary.trained, untrained, is_new=True)
    if config.target_parameters:  # peft refuses a config with dropout, which it cannot apply to fused experts.
        config.lora_dropout = 0.0
    try:
        model = new_rows.with_lora(model, config)
    except (ValueError, TypeError) as error:
        raise RecipeError(f"cannot add LoRA ({brief(error):.300}); check --lora_target_modules") from error
    for layer in list(model.modules()) if config.lora_dropout != options.lora_dropout else ():
        if isinstance(getattr(layer, "lora_dropout", None), nn.ModuleDict) and not hasattr(layer, "parameter_name"):
            layer.lora_dropout["default"] = nn.Dropout(options.lora_dropout)
    return model


def _refuse_quantised(model: nn.Module, saved: list[str] | None, fix: str) -> None:
    for name, layer in model.named_modules():
        if is_quantised(layer) and any(_matches(name, module) for module in saved or ()):
            raise RecipeError(f"{name} is quantised, so it cannot be trained in full; {fix}")


def _carried_on(
    model: PreTrainedModel, options: Options, vocabulary: Vocabulary, untrained: Sequence[int], unused: list[str]
) -> Any:
    from accel_ext.finetune.config import adapter_files

    from . import saved_adapter

    saved = adapter_files.read_config(str(options.adapter)).modules_to_save
    _refuse_quantised(model, saved, "this adapter needs a base that is not quantised")
    wanted = None
    if options.lora_target_modules or options.lora_modules_to_save:
        wanted = _parts(_with_lora(_skeleton_of(model), options, Vocabulary(), (), unused, False))
    model = saved_adapter.with_saved_lora(model, options, vocabulary, untrained)
    for flag, own in _parts(model).items() if wanted else ():
        if wanted and getattr(options, flag) and (odd := sorted(own ^ wanted[flag])):
            raise RecipeError(
                f"--{flag} contradicts the adapter, which {'has' if odd[0] in own else 'lacks'} {odd[0]}; "
                "leave the flag out"
            )
    return model


def _skeleton_of(model: PreTrainedModel) -> Any:
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def _parts(model: PreTrainedModel) -> dict[str, set[str]]:
    """The layers with adapters and those that train in full, by the option that names them."""
    layers = dict(model.get_base_model().named_modules())
    return {
        "lora_target_modules": {name for name, layer in layers.items() if hasattr(layer, "lora_A")},
        "lora_modules_to_save": {name for name, layer in layers.items() if hasattr(layer, "modules_to_save")},
    }
