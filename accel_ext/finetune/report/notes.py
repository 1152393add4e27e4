"""What a run will not be able to learn, found from the model's skeleton so that `--dry_run` can say it too."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_ext.data import Splits
from accel_ext.data.chat.specials import special_tokens
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.model.adapter_base import check_base
from accel_ext.finetune.model.experts import expert_weights, frozen_experts, quantises_experts
from accel_ext.finetune.model.models import load_config
from accel_ext.finetune.model.multimodal import lacks_processor, whole_class
from accel_ext.finetune.model.quantised import WIDENED, bits_of, method_of
from accel_ext.finetune.model.stopping import as_list, trained_stops
from accel_ext.finetune.model.vocabulary import ROWS


def _own_stops(options: Options, model: PreTrainedModel) -> set[int]:
    stops = as_list(getattr(model.config.get_text_config(), "eos_token_id", None))
    with contextlib.suppress(OSError):  # it has no generation config
        stops = as_list(GenerationConfig.from_pretrained(options.model_name_or_path or "").eos_token_id) or stops
    return set(stops)


def _blank_rows(head: Any, ids: list[int]) -> set[int]:
    """Find the rows that pretraining never touched, which are zero or copies of each other."""
    weight = head.weight.detach()
    if weight.is_meta or type(weight) is not torch.Tensor or not ids:
        return set()
    rows = weight[ids].float()
    _, group, counts = rows.unique(dim=0, return_inverse=True, return_counts=True)
    blank = (counts[group] > 1) | (rows.norm(dim=1) < 1e-6)
    return {token for token, is_blank in zip(ids, blank.tolist(), strict=True) if is_blank}


def _trained_rows(head: Any) -> set[int]:
    by_adapter = (getattr(layer, "token_indices", {}) for layer in head.modules())
    return {token for indices in by_adapter for tokens in indices.values() for token in tokens}


def _unlearnable_tokens(
    options: Options, data: Splits, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, is_base: bool
) -> Iterator[str]:
    head = model.get_output_embeddings()
    if options.uses_lora:  # It trains such rows by itself.
        return
    if any(weight.requires_grad and ROWS not in name for name, weight in head.named_parameters()):
        return
    special = sorted((tokenizer.added_tokens_decoder.keys() & data.label_ids()) - _trained_rows(head))
    # A model that does not stop at the end of a turn was never trained with the template's tokens.
    suspects = set(special) - _own_stops(options, model) if is_base else _blank_rows(head, special)
    if suspects:
        tokens = tokenizer.convert_ids_to_tokens(sorted(suspects))
        fix = f"pass --add_tokens {shlex.join(tokens[:16])} to train just those rows, or leave the head out of --freeze"
        yield (
            f"{len(suspects)} special token(s) in the labels ({', '.join(tokens[:4])}) seem never to have been trained "
            f"in this model, and their rows in its head are frozen, so it may not learn to write them; {fix}"
        )


def _unused_tokens(options: Options, data: Splits, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    labels, special = data.label_ids() if options.add_tokens else set(), special_tokens(tokenizer)
    unused = [t for t in options.add_tokens if t not in special and tokenizer.convert_tokens_to_ids(t) not in labels]
    if unused:
        yield (
            f"{len(unused)} of --add_tokens ({shlex.join(unused[:4])}) are in none of the labels"
            f"{' read so far' * data.streaming}, so the model will not learn to write them; check their spelling"
        )


def _on_the_adapter(config: PreTrainedConfig, model: PreTrainedModel, is_base: bool) -> Iterator[str]:
    """What a user must know to load the exported adapter."""
    if is_base:
        yield (
            "peft takes the base's generation config, which does not stop at the end of a turn; "
            "load the adapter as its README.md shows, or pass --merge_lora"
        )
    if kind := whole_class(config, model):
        yield (
            f"load this adapter on {kind.__name__}, or with AutoPeftModelForCausalLM; on the language model alone, "
            "which AutoModelForCausalLM gives, its weights have other names and may not be found"
        )
    if (rows := model.config.get_text_config().vocab_size) != config.get_text_config().vocab_size:
        yield (
            f"this adapter needs embeddings of {rows} rows; call resize_token_embeddings({rows}) on the base before "
            "you load it (AutoPeftModelForCausalLM grows them to fit the tokenizer), or pass --merge_lora"
        )


def notes_on_the_run(
    options: Options, data: Splits, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> Iterator[str]:
    """Yield what the user should know about the run.

    `model` has been through `adapt`. With weights in it, a little more can be found.
    """
    config = load_config(options)
    is_base = not set(trained_stops(options, data, tokenizer)) <= _own_stops(options, model)
    if options.adapter and (doubt := check_base(options)):
        yield doubt
    if (method := method_of(config)) in WIDENED:
        yield f"the checkpoint is quantised with {method}, which has no backward pass, so it is dequantised as it loads"
    if bits_of(options, config) and not quantises_experts(model, options) and (experts := expert_weights(model)):
        yield f"{len(experts)} weights of fused experts keep their size; --load_in_4bit quantises them in a new run"
    if options.dry_run and options.use_dora and bits_of(options, config) == 4:
        yield "on a 4-bit base, the memory plan counts DoRA as plain LoRA, which needs less"
    yield from _unlearnable_tokens(options, data, model, tokenizer, is_base)
    yield from _unused_tokens(options, data, tokenizer)
    if options.uses_lora and not options.merge_lora:
        yield from _on_the_adapter(config, model, is_base)
    if options.lora_rank and not options.adapter and (experts := frozen_experts(model)):
        yield (
            f"{len(experts)} weights of fused experts get no adapter, the first being {experts[0]}; to adapt them too, "
            "pass --lora_target_modules all-linear experts"
        )
    if config.get_text_config() is not config and lacks_processor(options.model_name_or_path):
        yield "this multimodal checkpoint has no processor files, so the export will have none, and takes text alone"
