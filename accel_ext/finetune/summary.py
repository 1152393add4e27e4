"""What the recipe tells the user before and after it trains, and all that `--dry_run` prints."""

import dataclasses
import itertools
import sys
from collections import Counter
from typing import Any

import numpy as np
import torch

from .. import Accelerator
from ..causal_lm import plan_memory
from ..data import Loader, Splits
from ..data.tokenizing import token_ids
from .adapting import adapt
from .defaults import choose_precision
from .errors import RecipeError, brief
from .evaluation import perplexity
from .hardware import device_name, memory_used
from .models import choose_block_size
from .options import Options
from .state import RunState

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
        trained = f", {tally.trained_tokens:,} of them the assistant's" if data.chat else ""
        noun = data.noun + "s" * (tally.documents != 1)
        counts = f"{name}: {tally.documents:,} {noun}, {tally.tokens:,} tokens{trained}{origin}"
        lines.append(labelled("data", "\n".join([counts, *tally.remarks()])))
    layout = data.layout + " and kept apart" * loader.documents_apart
    rows = f"{len(data.train):,} to train on{' so far' * data.streaming}, {data.held_out_count:,} held out"
    lines.append(labelled("rows", f"{rows}; {data.block_size} tokens, {layout}; {data.train.fill:.1%} real tokens"))
    epochs = "" if data.streaming else f" ({updates / loader.updates_per_epoch:.2f} epochs)"
    shares = f"batch {loader.batch_size} x accumulation {loader.accumulation} x processes {loader.processes}"
    lines.append(labelled("updates", f"{updates:,}{epochs} of {loader.rows_per_update} rows: {shares}"))
    return "\n".join(lines)


def describe_model(accelerator: Accelerator, model: Any, step: Any, options: Options) -> str:
    counts: Counter[tuple[bool, torch.dtype]] = Counter()
    for weight in model.parameters():
        counts[weight.requires_grad, weight.dtype] += weight.numel()
    weights = [
        f"{count:,} {'trainable' if trainable else 'frozen'} in {str(dtype).removeprefix('torch.')}"
        + " with fp32 masters" * (trainable and dtype != torch.float32)
        for (trainable, dtype), count in counts.items()
    ]
    device = accelerator.device
    return "\n".join(
        [
            labelled(
                "model", options.model_name_or_path or f"{options.config_name or options.model_type}, from scratch"
            ),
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
    others = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in metrics.items())
    return labelled(label, f"held-out loss {loss:.4f}, {others or f'perplexity {perplexity(loss):.2f}'}")


def describe_start(state: RunState, prompt: str) -> str:
    sample = (
        [labelled("prompt", repr(prompt)), labelled("sample", repr(state.samples[0]))] if 0 in state.samples else []
    )
    return "\n".join([describe_evaluation("before", state, 0), *sample])


def describe_end(state: RunState, chosen: int, updates: int, data: Splits, step: Any) -> str:
    notes = data.tally.remarks() if data.streaming else []
    if state.step < updates:
        notes.append(f"stopped early, after update {state.step} of {updates}")
    if chosen != state.step:
        notes.append(f"the best model is that of update {chosen}")
    if state.evaluations[chosen] > state.evaluations[0]:
        notes.append("training made the held-out loss worse; try a lower --learning_rate, or fewer updates")
    lines = [labelled("step", step.explain()), *(labelled("note", note) for note in notes)]
    lines += [describe_evaluation("before", state, 0), describe_evaluation("after", state, chosen)]
    if chosen in state.samples:
        lines.append(labelled("sample", repr(state.samples[chosen])))
    return "\n".join(lines)


def describe_example(data: Splits, tokenizer: Any, seed: int) -> str:
    """The first training example as the model reads it, with the tokens that it is trained on in brackets."""
    stored = next(data.epoch(seed, 0))[0]
    shown = stored[:_SHOWN_TOKENS] if not data.chat else stored
    more = f" (and {len(stored) - len(shown):,} more tokens)" if len(shown) < len(stored) else ""
    return labelled("example", f"the model is trained on the tokens in [[ ]]\n{bracketed(shown, tokenizer)}{more}")


def bracketed(shown: np.ndarray, tokenizer: Any) -> str:
    """Stored tokens as text, with the labels in brackets."""
    marks = [index > 0 and token >= 0 for index, token in enumerate(shown.tolist())]
    text = ""
    for trained, run in itertools.groupby(zip(marks, token_ids(shown).tolist(), strict=True), key=lambda pair: pair[0]):
        words = tokenizer.decode([token for _, token in run])
        text += f"[[{words}]]" if trained else words
    return text


def memory_plan(options: Options, config: Any, mixed_precision: str, device: torch.device) -> Any:
    rows, sequences = options.per_device_train_batch_size, options.sequences_per_row
    try:
        plan = plan_memory(
            config,
            batch_size=rows * sequences,
            block_size=choose_block_size(options, config),
            mixed_precision=mixed_precision,
            adapt=lambda model: adapt(model, options),
            device="cuda" if options.gpu_memory or device.type == "cuda" else "cpu",
            capacity=options.gpu_memory,
        )
    except RuntimeError as error:  # Some layers, such as those that route tokens, cannot run without data.
        raise RecipeError(
            f"no memory plan can be made for this {config.model_type} model ({brief(error):.200})"
        ) from error
    # Its advice names a batch size, which must count what the flag counts.
    return dataclasses.replace(plan, batch_size=rows, block_size=plan.block_size * sequences)
