"""What a run will not be able to learn, found from the model's skeleton so that `--dry_run` can say it too."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from ..data import Splits
from .adapting import frozen_experts
from .models import load_config
from .multimodal import whole_class
from .options import Options
from .stopping import as_list, trained_stops


def _own_stops(options: Options, model: Any) -> set[int]:
    stops = as_list(getattr(model.config.get_text_config(), "eos_token_id", None))
    with contextlib.suppress(OSError):  # it has no generation config
        stops = as_list(GenerationConfig.from_pretrained(options.model_name_or_path or "").eos_token_id) or stops
    return set(stops)


def _blank_rows(head: Any, ids: list[int]) -> set[int]:
    """Rows that pretraining never touched are zero, or copies of each other."""
    weight = head.weight.detach()
    if weight.is_meta or type(weight) is not torch.Tensor or not ids:
        return set()
    rows = weight[ids].float()
    _, group, counts = rows.unique(dim=0, return_inverse=True, return_counts=True)
    blank = (counts[group] > 1) | (rows.norm(dim=1) < 1e-6)
    return {token for token, is_blank in zip(ids, blank.tolist(), strict=True) if is_blank}


def _unlearnable_tokens(options: Options, data: Splits, model: Any, tokenizer: Any, is_base: bool) -> Iterator[str]:
    head = model.get_output_embeddings()
    if any(weight.requires_grad for weight in head.parameters()):
        return
    special = sorted(tokenizer.added_tokens_decoder.keys() & data.label_ids())
    # A model that does not stop at the end of a turn was never trained with the template's tokens.
    suspects = set(special) - _own_stops(options, model) if is_base else _blank_rows(head, special)
    if suspects:
        names = ", ".join(tokenizer.convert_ids_to_tokens(sorted(suspects)[:4]))
        fix = "pass --lora_modules_to_save lm_head" if options.lora_rank else "leave the head out of --freeze"
        yield (
            f"{len(suspects)} special token(s) in the labels ({names}) seem never to have been trained in this model, "
            f"and their rows in its head are frozen, so it may not learn to write them; {fix}, or start from an "
            "instruction-tuned model"
        )


def cautions(options: Options, data: Splits, model: Any, tokenizer: Any) -> Iterator[str]:
    """`model` has been through `adapt`. With weights in it, a little more can be found."""
    is_base = not set(trained_stops(options, data, tokenizer)) <= _own_stops(options, model)
    yield from _unlearnable_tokens(options, data, model, tokenizer, is_base)
    if is_base and options.lora_rank and not options.merge_lora:
        yield (
            "an adapter is loaded with its base model's generation config, which does not stop at the end of a turn; "
            "give generate the GenerationConfig saved beside the adapter, or pass --merge_lora"
        )
    if options.lora_rank and not options.merge_lora and (kind := whole_class(load_config(options), model)):
        yield (
            f"load this adapter on {kind.__name__}, or with AutoPeftModelForCausalLM; on the language model alone, "
            "which AutoModelForCausalLM gives, its weights have other names and may not be found"
        )
    if options.lora_rank and (experts := frozen_experts(model)):
        yield (
            f"{len(experts)} weights of fused experts get no adapter, the first being {experts[0]}; to adapt them too, "
            "pass --lora_target_modules all-linear experts"
        )
