"""Write a model that `from_pretrained` loads."""

import copy
import dataclasses
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from .. import Accelerator, DivergenceError, _compat
from ..precision.policy import HALF_DTYPES
from ..precision.quantised import is_packed
from . import multimodal, quantised
from .adapting import adapt
from .loading import loading
from .models import build_model, load_model, vocabulary_of
from .options import Options
from .output import MODEL_FILES
from .rescue import Weights, kept_on_failure
from .stopping import stop_on
from .vocabulary import ROWS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def trained_weights(accelerator: Accelerator, model: Any) -> Weights:
    """A host copy of all but the frozen weights, with the masters in fp32. Every process calls this; main gets it."""
    state = accelerator.get_state_dict(model)
    if not accelerator.is_main_process:
        return {}
    plain = accelerator.unwrap_model(model, keep_torch_compile=False)
    # A frozen part of an adapter is kept: it was drawn at random, so it cannot be loaded again.
    named = dict(plain.named_parameters(remove_duplicate=False))
    frozen = {name for name, weight in named.items() if not weight.requires_grad and ".lora_" not in name}
    # Beside its parameters, a quantised layer has scales and settings in the state dict.
    quantised_layers = tuple(name.removesuffix("weight") for name, weight in named.items() if is_packed(weight))
    return {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in state.items()
        if name not in frozen and (name in named or not name.startswith(quantised_layers))
    }


def is_adapter_only(options: Options) -> bool:
    return options.uses_lora and not options.merge_lora


def saved_dtype(options: Options, config: Any) -> str:
    """`--save_dtype`, with `auto` decided."""
    if options.save_dtype != "auto":
        return options.save_dtype
    if not (options.merge_lora and quantised.bits_of(options, config)):
        return "fp32"
    return "fp16" if config.dtype == torch.float16 else "bf16"


def loaded_dtype(options: Options, config: Any) -> torch.dtype | str:
    """A base that was too large to train unquantised stays in its own dtype. Each merged weight is rounded once."""
    is_large = quantised.bits_of(options, config) and saved_dtype(options, config) != "fp32"
    return "auto" if is_adapter_only(options) or is_large else torch.float32


def _with_weights(weights: Weights, options: Options, config: Any, tokenizer: Any) -> Any:
    """A fresh model of the checkpoint's own class, with the trained weights in it."""
    with torch.device("meta"):
        text = build_model(options, config)
    kind = multimodal.whole_class(config, text) if options.model_name_or_path else None
    vocabulary, dtype = vocabulary_of(options, config, tokenizer), loaded_dtype(options, config)
    model = load_model(dataclasses.replace(options, load_in_4bit=False), config, tokenizer, dtype, kind, on_host=True)
    if quantised.method_of(config) and not is_adapter_only(options):
        model = quantised.plain_copy(model, config)
    if kind is not None:
        moves, wrapper = multimodal.names_in_whole(text, model), "base_model.model." * options.uses_lora
        weights = {multimodal.moved(name, moves, wrapper) or name: weight for name, weight in weights.items()}
    if options.adapter:  # Its frozen parts were rounded for training, and its own files have them whole.
        weights = {name: weight for name, weight in weights.items() if weight.dtype not in HALF_DTYPES}
    if options.uses_lora:
        # --freeze may be written for other names, and only the weights that trained are given.
        unfrozen = {"freeze": (), "resume_from_checkpoint": None} if kind else {"freeze": ()}
        model = adapt(model, dataclasses.replace(options, **unfrozen), vocabulary)
        if kind:  # With no task, peft records the class, and its Auto classes load the adapter on that.
            model.active_peft_config.task_type = None
    else:
        weights = _without_row_layers(weights, model, list(vocabulary.trained))
    for name, weight in model.named_parameters():
        if weight.requires_grad or name in weights:
            weight.data = weight.data.float()
    if unexpected := model.load_state_dict(weights, strict=False).unexpected_keys:
        raise RuntimeError(f"the trained weights {unexpected} have no place in the model")
    return model


def _without_row_layers(weights: Weights, model: Any, tokens: list[int]) -> Weights:
    """Write the rows that trained in a frozen layer into the plain model, and return the other weights."""
    others = {}
    for name, weight in weights.items():
        layer, is_rows, _ = name.partition(f".{ROWS}.")
        if is_rows:
            model.get_submodule(layer).weight.data[tokens] = weight.float()
        else:
            others[name.replace(".base_layer.", ".")] = weight
    return others


def merged(model: Any) -> Any:
    """An adapter on the head or on the embeddings changes only that one, so the two can no longer share a weight."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embeddings.weight is head.weight and any(hasattr(layer, "base_layer") for layer in (embeddings, head)):
        getattr(head, "base_layer", head).weight = copy.deepcopy(head.weight)
    model = model.merge_and_unload()
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def write_settings(model: Any, options: Options, config: Any, tokenizer: Any, folder: Path, stops: list[int]) -> None:
    """Write all but the weights and their config. This also makes the model's config stop on `stops`."""
    if options.adapter and _compat.file_if_present(options.adapter, "generation_config.json"):
        with loading("generation config", options.adapter, "its generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(options.adapter)
    if stops:
        tokenizer = copy.deepcopy(tokenizer)
        stop_on(stops, model, tokenizer)
    folder.mkdir(exist_ok=True)
    # Not `save_pretrained`: it refuses settings that transformers loads, such as a temperature with no sampling.
    model.generation_config.to_json_file(folder / "generation_config.json")
    if options.model_name_or_path and config.get_text_config() is not config:
        multimodal.copy_processor(options.model_name_or_path, folder)
    tokenizer.save_pretrained(folder)


def _round(model: Any, options: Options, config: Any) -> str:
    """Give the weights that are saved their dtype, and return its name."""
    saved = [weight for weight in model.parameters() if weight.requires_grad or not is_adapter_only(options)]
    dtype = saved_dtype(options, config)
    if not all(weight.to(DTYPES[dtype]).isfinite().all() for weight in saved):
        warnings.warn(f"some weights are too large for --save_dtype {dtype}, so all are saved in fp32", stacklevel=1)
        dtype = "fp32"
    for weight in saved:  # Not `model.to`, which would round buffers such as RoPE's frequencies too.
        weight.data = weight.data.to(DTYPES[dtype])
    return dtype


def _saves_embeddings(options: Options, config: Any) -> bool:
    if not options.adapter:
        return False
    from .continuing import saves_embeddings

    with torch.device("meta"):
        return saves_embeddings(build_model(options, config), options)


def _write(weights: Weights, options: Options, config: Any, tokenizer: Any, folder: Path, stops: list[int]) -> str:
    model = _with_weights(weights, options, config, tokenizer)
    if options.merge_lora:
        model = merged(model)
    dtype, staging = _round(model, options, config), folder / ".export"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        write_settings(model, options, config, tokenizer, staging, stops)
        if is_adapter_only(options):
            model.save_pretrained(staging, save_embedding_layers=_saves_embeddings(options, config))
        else:
            generation, model.generation_config = model.generation_config, GenerationConfig()
            model.save_pretrained(staging)
            generation.to_json_file(staging / "generation_config.json")
        (staging / "README.md").unlink(missing_ok=True)  # peft's blank model card would replace the user's own.
        # An earlier run's adapter or shards would be loaded in place of this model.
        for stale in (path for name in MODEL_FILES for path in list(folder.glob(name))):
            stale.unlink()
        for path in staging.iterdir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return dtype


def export(
    weights: Weights,
    options: Options,
    config: Any,
    tokenizer: Any,
    folder: Path,
    stops: list[int] | None = None,
    skeleton: Any = None,
) -> str:
    """Write the trained `weights` and the tokenizer to `folder`, and say what was written.

    `stops` are the tokens on which generation must end. If the export fails, the weights are left on disk, and given
    the adapted model's `skeleton`, those of a LoRA run are left as an adapter.

    The model is loaded afresh on the host and given the trained weights. So frozen weights are exported as
    they came, not as they were rounded for training, and no wrapper leaves a mark on the files.
    """
    if spoilt := next((name for name, tensor in weights.items() if not tensor.isfinite().all()), None):
        raise DivergenceError(f"the run diverged: {spoilt} is not finite; lower --learning_rate")
    with kept_on_failure(weights, options, tokenizer, folder, skeleton):
        dtype = _write(weights, options, config, tokenizer, folder, stops or [])
    if not options.merge_lora:
        return f"{'LoRA adapter' if options.uses_lora else 'model'} ({dtype})"
    if quantised.method_of(config):
        return f"merged model ({dtype}, merged into the dequantised weights)"
    return f"merged model ({dtype}{', merged into the original weights' * options.load_in_4bit})"
