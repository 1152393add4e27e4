"""Write a model that `from_pretrained` loads."""

import copy
import dataclasses
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from .. import Accelerator, DivergenceError
from . import multimodal
from .adapting import adapt
from .models import build_model, load_model
from .options import Options
from .output import MODEL_FILES
from .stopping import stop_on

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Weights = dict[str, torch.Tensor]


def trained_weights(accelerator: Accelerator, model: Any) -> Weights:
    """A host copy of all but the frozen weights, with the masters in fp32. Every process calls this; main gets it."""
    state = accelerator.get_state_dict(model)
    if not accelerator.is_main_process:
        return {}
    plain = accelerator.unwrap_model(model, keep_torch_compile=False)
    frozen = {name for name, weight in plain.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items() if name not in frozen}


def _fresh_model(weights: Weights, options: Options, config: Any, tokenizer: Any, dtype: Any) -> tuple[Any, Weights]:
    """The model of the checkpoint's own class, and the trained weights under the names that it has for them."""
    with torch.device("meta"):
        text = build_model(options, config)
    kind = multimodal.whole_class(config, text) if options.model_name_or_path else None
    model = load_model(options, config, tokenizer, dtype, kind)
    if kind is None:
        return adapt(model, options), weights
    wrapper = "base_model.model." if options.lora_rank else ""
    moves = [(f"{wrapper}{old}.", f"{wrapper}{new}.") for old, new in multimodal.names_in_whole(text, model).items()]

    def renamed(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in moves if name.startswith(old)), name)

    # --freeze was written for the other names, and only the weights that trained are given.
    model = adapt(model, dataclasses.replace(options, freeze=(), resume_from_checkpoint=None))
    if options.lora_rank:  # With no task, peft records the class, and its Auto classes load the adapter on that.
        model.active_peft_config.task_type = None
    return model, {renamed(name): weight for name, weight in weights.items()}


def _merged(model: Any) -> Any:
    """An adapter on the head or on the embeddings changes only that one, so the two can no longer share a weight."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embeddings.weight is head.weight and any(hasattr(layer, "base_layer") for layer in (embeddings, head)):
        getattr(head, "base_layer", head).weight = copy.deepcopy(head.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def export(
    weights: Weights, options: Options, config: Any, tokenizer: Any, folder: Path, stops: list[int] | None = None
) -> str:
    """Write the trained `weights` and the tokenizer to `folder`, and say what was written.

    `stops` are the tokens on which generation must end.

    The model is loaded afresh on the host and given the trained weights. So frozen weights are exported as
    they came, not as they were rounded for training, and no wrapper leaves a mark on the files.
    """
    if spoilt := next((name for name, tensor in weights.items() if not tensor.isfinite().all()), None):
        raise DivergenceError(f"the run diverged: {spoilt} is not finite; lower --learning_rate")
    adapter_only = bool(options.lora_rank) and not options.merge_lora
    model, weights = _fresh_model(weights, options, config, tokenizer, "auto" if adapter_only else torch.float32)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    if unexpected := model.load_state_dict(weights, strict=False).unexpected_keys:
        raise RuntimeError(f"the trained weights {unexpected} have no place in the model")
    if options.merge_lora:
        model = _merged(model)

    saved = [weight for weight in model.parameters() if weight.requires_grad or not adapter_only]
    dtype = options.save_dtype
    if not all(weight.to(_DTYPES[dtype]).isfinite().all() for weight in saved):
        warnings.warn(f"some weights are too large for --save_dtype {dtype}, so all are saved in fp32", stacklevel=1)
        dtype = "fp32"
    for weight in saved:  # Not `model.to`, which would round buffers such as RoPE's frequencies too.
        weight.data = weight.data.to(_DTYPES[dtype])

    if stops:
        tokenizer = copy.deepcopy(tokenizer)
        stop_on(stops, model, tokenizer)

    staging = folder / ".export"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        generation = model.generation_config
        if adapter_only:
            model.save_pretrained(staging, save_embedding_layers=False)
        else:
            # transformers 5.17 loads settings that it refuses to save, such as a temperature with no sampling.
            model.generation_config = GenerationConfig()
            model.save_pretrained(staging)
        generation.to_json_file(staging / "generation_config.json")
        if options.model_name_or_path and config.get_text_config() is not config:
            multimodal.copy_processor(options.model_name_or_path, staging)
        tokenizer.save_pretrained(staging)
        (staging / "README.md").unlink(missing_ok=True)  # peft's blank model card would replace the user's own.
        # An earlier run's adapter or shards would be loaded in place of this model.
        for stale in (path for name in MODEL_FILES for path in list(folder.glob(name))):
            stale.unlink()
        for path in staging.iterdir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return f"{'LoRA adapter' if adapter_only else 'merged model' if options.merge_lora else 'model'} ({dtype})"
