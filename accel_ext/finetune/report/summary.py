"""What the recipe tells the user before and after it trains, and all that `--dry_run` prints."""

import dataclasses
import itertools
import math
import sys
from collections import Counter
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_ext import Accelerator
from accel_ext.causal_lm import plan_memory
from accel_ext.data import Loader, Splits
from accel_ext.data.store.tokenizing import token_ids
from accel_ext.errors import brief
from accel_ext.finetune.config.defaults import choose_precision
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.model.adapting import adapt
from accel_ext.finetune.model.experts import quantise_experts
from accel_ext.finetune.model.models import choose_block_size, load_vocabulary
from accel_ext.finetune.run.state import RunState
from accel_ext.precision.layers.quantised import is_packed
from accel_ext.precision.policy import dtype_name

from .hardware import device_name, memory_used
from .results import perplexity

_SHOWN_TOKENS = 400


def labelled(label: str, text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"  # A sample must not end the run because the console cannot show it.
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return f"{label:<10} " + text.replace("\n", "\n" + " " * 11)


def describe_data(data: Splits, loader: Loader, updates: int) -> str:
    lines = []
    for name, read in data.read:
        tally = read.tally
        origin = " read so far (streaming)" if data.streaming else " (cached)" if read.from_cache else ""
        trained = (
            f", {tally.trained_tokens:,} of them the assistant's" if read.corpus.chat and tally.trained_tokens else ""
        )
        noun = data.noun if read.corpus.chat else "document"
        count = f"{tally.documents:,} {noun}{'s' * (tally.documents != 1)}" if tally.documents else "passages"
        counts = f"{name}: {count}, {tally.tokens:,} tokens{trained}{origin}"
        lines.append(labelled("data", "\n".join([counts, *tally.remarks()])))
    if data.weights != [1]:
        shares = zip(data.read, data.weights, data.label_shares(), strict=False)
        mixed = (f"{name}: weight {weight:g}, {share:.1%} of the label tokens" for (name, _), weight, share in shares)
        lines.append(labelled("mixture", "\n".join(mixed)))
    if data.as_version_0_2:
        began = "an earlier version began this run, so it keeps that version's held-out share and order"
        lines.append(labelled("note", f"{began}; only a new run is sure to train on no held-out row"))
    layout = data.layout + " and kept apart" * loader.documents_apart
    held_out = data.held_out_count * data.holds_out
    rows = f"{len(data.train):,} to train on{' so far' * data.streaming}, {held_out:,} held out"
    lines.append(labelled("rows", f"{rows}; {data.block_size} tokens, {layout}; {data.train.fill:.1%} real tokens"))
    epochs = "" if data.streaming else f" ({updates / loader.updates_per_epoch:.2f} epochs)"
    sizes = f"batch {loader.batch_size} x accumulation {loader.accumulation} x processes {loader.processes}"
    lines.append(labelled("updates", f"{updates:,}{epochs} of {loader.rows_per_update} rows: {sizes}"))
    return "\n".join(lines)


def describe_model(accelerator: Accelerator, model: PreTrainedModel, step: Any, options: Options) -> str:
    counts = Counter[str]()
    for weight in model.parameters():
        if is_packed(weight):  # Two 4-bit weights share a byte, in a tensor of any dtype.
            state = getattr(weight, "quant_state", None)
            counts[f"frozen in {state.quant_type if state else 'int8'}"] += math.prod((state or weight).shape)
        else:
            masters = " with fp32 masters" * (weight.requires_grad and weight.dtype != torch.float32)
            role = "trainable" if weight.requires_grad else "frozen"
            counts[f"{role} in {dtype_name(weight.dtype)}{masters}"] += weight.numel()
    weights = [f"{count:,} {kind}" for kind, count in counts.items()] + ["moments in int8"] * (
        options.moments == "int8"
    )
    device = accelerator.device
    return "\n".join(
        [
            labelled(
                "model", options.model_name_or_path or f"{options.config_name or options.model_type}, from scratch"
            ),
            *([labelled("adapter", options.adapter)] if options.adapter else []),
            labelled("weights", ", ".join(weights)),
            labelled("precision", f"mixed precision: {accelerator.mixed_precision} ({choose_precision(options).why})"),
            labelled(
                "memory", f"{memory_used(device) / 2**30:.2f} GiB in use on {device_name(device)} before training"
            ),
            labelled("mode", step.describe_modes()),
        ]
    )


def describe_evaluation(label: str, state: RunState, step: int) -> str:
    loss, metrics = state.evaluations[step], state.held_out_metrics.get(step, {})
    others = [f"perplexity {perplexity(loss):.2f}"] * state.has_perplexity()
    others += [f"{name.replace('_', ' ')} {value:.3f}" for name, value in metrics.items() if name != "reward"]
    return labelled(label, ", ".join([f"{state.score_name} {metrics.get('reward', loss):.4f}", *others]))


def describe_start(state: RunState, prompt: str) -> str:
    sample = (
        [labelled("prompt", repr(prompt)), labelled("sample", repr(state.samples[0]))] if 0 in state.samples else []
    )
    return "\n".join([describe_evaluation("before", state, 0), *sample])


def describe_end(state: RunState, chosen: int, updates: int, data: Splits, step: Any) -> str:
    notes = [remark for tally in data.tallies for remark in tally.remarks()] if data.streaming else []
    if state.step < updates:
        notes.append(f"stopped early, after update {state.step} of {updates}")
    if chosen != state.step:
        notes.append(f"the best model is that of update {chosen}")
    elif chosen and data.holds_out and (best := state.best_step) not in (0, chosen):
        end = "highest" if state.has_rewards() else "lowest"
        notes.append(f"the {state.score_name} was {end} after update {best}; --keep_best would export that model")
    if state.evaluations[chosen] > state.evaluations[0]:
        notes.append(f"training made the {state.score_name} worse; try a lower --learning_rate, or fewer updates")
    lines = [labelled("step", step.explain()), *(labelled("note", note) for note in notes)]
    lines += [describe_evaluation("before", state, 0), describe_evaluation("after", state, chosen)]
    if chosen in state.samples:
        lines.append(labelled("sample", repr(state.samples[chosen])))
    return "\n".join(lines)


def describe_example(data: Splits, tokenizer: PreTrainedTokenizerBase, seed: int) -> str:
    """The first training example as the model reads it, with the tokens that it is trained on in brackets."""
    stored = next(data.epoch(seed, 0))[0]
    shown = stored[:_SHOWN_TOKENS] if not data.chat else stored
    more = f" (and {len(stored) - len(shown):,} more tokens)" if len(shown) < len(stored) else ""
    return labelled("example", f"the model is trained on the tokens in [[ ]]\n{bracketed(shown, tokenizer)}{more}")


def bracketed(shown: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> str:
    """Stored tokens as text, with the labels in brackets."""
    marks = [index > 0 and token >= 0 for index, token in enumerate(shown.tolist())]
    text = ""
    for trained, run in itertools.groupby(zip(marks, token_ids(shown).tolist(), strict=True), key=lambda pair: pair[0]):
        words = tokenizer.decode([token for _, token in run])
        text += f"[[{words}]]" if trained else words
    return text


def memory_plan(options: Options, config: PreTrainedConfig, device: str, capacity: int, **which: Any) -> Any:
    """Plan the run's memory. `which` are the keywords of `plan_memory` that choose its rows."""
    rows, sequences = options.per_device_train_batch_size, options.sequences_per_row
    vocabulary = load_vocabulary(options)
    try:
        plan = plan_memory(
            config,
            batch_size=rows * sequences,
            block_size=choose_block_size(options, config),
            mixed_precision=str(options.mixed_precision),
            adapt=lambda model: quantise_experts(adapt(model, options, vocabulary), options),
            device=device,
            capacity=capacity,
            load_in_4bit=options.load_in_4bit,
            moments=options.moments,
            **which,
        )
    except RuntimeError as error:  # Some layers, such as those that route tokens, cannot run without data.
        raise RecipeError(
            f"no memory plan can be made for this {config.model_type} model ({brief(error):.200})"
        ) from error
    # Its advice names a batch size, which must count what the flag counts.
    return dataclasses.replace(plan, batch_size=rows, block_size=plan.block_size * sequences)
