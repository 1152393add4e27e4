"""Put the adapter of `--adapter` on a model, to be trained further. Importing this module imports peft."""

import re
from collections.abc import Mapping, Sequence

import peft
import torch
from torch import Tensor
from transformers import PreTrainedModel

from accel_ext.errors import brief
from accel_ext.finetune.config import adapter_files
from accel_ext.finetune.config.adapter_files import OWN_WEIGHT
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.precision.layers.quantised import is_4bit

from . import models, multimodal, new_rows
from .adapter_base import check_base
from .vocabulary import Vocabulary, token_layers

WRAPPER = "base_model.model."
_MISMATCH = re.compile(r"size mismatch for (\S+):.*?Size\((\[.*?\])\).*?Size\((\[.*?\])\)")


def _misfit(options: Options, how: str) -> RecipeError:
    named = adapter_files.read_config(str(options.adapter)).base_model_name_or_path
    other = f", {named}," if named and named != options.model_name_or_path else ""
    how = how.replace(WRAPPER, "").replace(".default", "")
    return RecipeError(
        f"{options.adapter}: was made for another model{other} and does not fit {options.model_name_or_path} ({how}); "
        "pass its own base as --model_name_or_path"
    )


def _under_our_names(model: PreTrainedModel, options: Options) -> tuple[peft.LoraConfig, dict[str, Tensor]]:
    """An adapter of a multimodal checkpoint names its weights as the whole model does, or as its language model."""
    config, weights = adapter_files.read_config(str(options.adapter)), adapter_files.read_weights(str(options.adapter))
    checkpoint = models.load_config(options)
    if checkpoint.get_text_config() is checkpoint:
        return config, weights
    with torch.device("meta"):
        text = models.build_model(options, checkpoint)
        if (kind := multimodal.whole_class(checkpoint, text)) is None:
            return config, weights
        moves = multimodal.names_in_whole(text, kind(checkpoint))
    is_whole = any(name.startswith(f"{WRAPPER}{next(iter(moves.values()))}.") for name in weights)
    if is_whole == isinstance(model, kind):
        return config, weights
    moves = {new: old for old, new in moves.items()} if is_whole else moves
    # What has no place in the language model belongs to a tower. The export, which is of the whole model, keeps it.
    weights = {new: weight for name, weight in weights.items() if (new := multimodal.moved(name, moves, WRAPPER))}
    adapted = {name.removeprefix(WRAPPER).partition(".lora_")[0] for name in weights if ".lora_" in name}
    layers = {name for name, layer in model.named_modules() if hasattr(layer, "weight")}
    config.target_modules, config.exclude_modules = adapted & layers, None
    config.layers_to_transform = config.layers_pattern = None
    for field in ("trainable_token_indices", "rank_pattern", "alpha_pattern"):
        if isinstance(by_layer := getattr(config, field), dict):
            setattr(config, field, {multimodal.moved(key, moves) or key: value for key, value in by_layer.items()})
    return config, weights


def _saved_embeddings(
    layers: Mapping[str, torch.nn.Module], config: peft.LoraConfig, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The model's own embeddings and head, by the names under which the adapter holds replacements for them."""
    found = {}
    for name, layer in layers.items():
        for key in weights:
            match = OWN_WEIGHT.fullmatch(key.removeprefix(WRAPPER + name))
            # Under the plain name, a layer that trains in full has its trained copy.
            if match and (match[1] or not new_rows.is_named(name, config.modules_to_save)):
                found[key] = getattr(layer, match[3], None)
    return {key: weight for key, weight in found.items() if weight is not None}


def saved_tensors(
    adapted: peft.PeftModel, plain: PreTrainedModel, options: Options
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The adapter's weights by their names in `adapted`, and the embeddings that it replaces by those in `plain`.

    Both models are skeletons, so peft is stopped once it has found each weight's name.
    """
    config, weights = _under_our_names(plain, options)
    weights = {key: weight.clone() for key, weight in weights.items()}  # Their file may change during the run.
    names = {weight: name for name, weight in plain.named_parameters()}
    replaced = _saved_embeddings(token_layers(plain), config, weights)
    embeddings, found = {names[own]: weights.pop(key) for key, own in replaced.items()}, {}

    def intercept(module: torch.nn.Module, state: dict[str, Tensor], *_: object) -> None:
        found.update(state)
        state.clear()

    with adapted.register_load_state_dict_pre_hook(intercept):
        peft.set_peft_model_state_dict(adapted, _with_all_keys(weights, adapted))
    return {name: weight for name, weight in found.items() if not weight.is_meta}, embeddings


def _with_all_keys(weights: dict[str, Tensor], adapted: peft.PeftModel) -> dict[str, Tensor]:
    """Add the keys that the saved adapter lacks. peft insists on the rows of tokens that this run adds."""
    own = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    return {key: weight for key, weight in own.items() if ".lora_" not in key} | weights


def with_saved_lora(
    model: PreTrainedModel, options: Options, vocabulary: Vocabulary, untrained: Sequence[int]
) -> peft.PeftModel:
    """Put the saved adapter on the model. On a skeleton this checks the names and the shapes, and loads nothing."""
    config, weights = _under_our_names(model, options)
    layers = token_layers(model)
    if model.device.type == "meta":
        weights = {name: weight.to("meta") for name, weight in weights.items()}
        config.init_lora_weights = True  # Others, such as PiSSA, compute with the base's weights.
        if config.use_dora and any(map(is_4bit, model.modules())):  # So does DoRA, and a memory plan has none.
            config.use_dora = False
            weights = {name: weight for name, weight in weights.items() if "lora_magnitude" not in name}
    for key, own in _saved_embeddings(layers, config, weights).items():
        saved = weights.pop(key)
        if saved.shape[1:] != own.shape[1:] or len(saved) > len(own):
            raise _misfit(options, f"{key} is {list(saved.shape)}, and the model needs {list(own.shape)}")
        own.data = own.data.to(torch.promote_types(own.dtype, saved.dtype))
        own.data[: len(saved)] = saved
    config = new_rows.add_to_lora(config, model, vocabulary.trained, untrained, is_new=False)
    config.inference_mode, config.base_model_name_or_path = False, None
    config.revision = adapter_files.revision_of(options, options.model_name_or_path)
    try:
        adapted = new_rows.with_lora(model, config)
    except (ValueError, IndexError, TypeError) as error:
        if any(map(is_4bit, model.modules())):  # It has fitted the skeleton, which is not quantised.
            raise RecipeError(
                f"{options.adapter}: cannot be put on a quantised base ({brief(error):.200}); use the original model"
            ) from error
        raise _misfit(options, f"{brief(error):.200}") from error
    for weight in adapted.parameters():
        if weight.requires_grad and weight.is_floating_point():  # A half copy of a layer would round the masters.
            weight.data = weight.data.float()
    if vocabulary.trained or untrained:
        _extend(weights, adapted, list(layers))
    _load(adapted, weights, options)
    check_base(options)
    return adapted


def _extend(weights: dict[str, Tensor], adapted: peft.PeftModel, layers: list[str]) -> None:
    """The rows of tokens that are new to the adapter follow its own, and keep the start that they have."""
    for key, start in peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).items():
        if key.startswith(tuple(f"{WRAPPER}{name}." for name in layers)):
            saved = weights.get(key, start[:0])
            if saved.shape[1:] == start.shape[1:]:
                weights[key] = torch.cat([saved.to(start), start[len(saved) :]])


def _load(adapted: peft.PeftModel, weights: dict[str, Tensor], options: Options) -> None:
    """Load the adapter's weights, and refuse any that do not fit.

    peft would pass over a weight that has no place, and leave a missing one as it was initialised.
    """
    try:
        result = peft.set_peft_model_state_dict(adapted, weights)
    except KeyError as error:
        raise _misfit(options, f"the adapter has no {error.args[0]}") from error
    except RuntimeError as error:
        if not (found := _MISMATCH.search(str(error))):
            raise
        raise _misfit(options, "{} is {}, and the model needs {}".format(*found.groups())) from error
    if missing := [key for key in result.missing_keys if ".lora_" in key]:
        raise _misfit(options, f"the adapter has no {missing[0]}")
    # Along with the embeddings, peft saves second copies of what trains in them, and reads none of those back.
    if extra := [key for key in result.unexpected_keys if not re.search("modules_to_save|trainable_tokens", key)]:
        raise _misfit(options, f"the model has no place for {extra[0]}")
