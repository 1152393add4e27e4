"""The starting model's log-probabilities of every pair, computed once and cached.

In half precision a reply's log-probability depends on the batch that it is in, and on the kernels that ran. The
difference would look like a reward. So each pair is scored in the very batch in which the run first meets it, by the
same compiled code, and the first rewards are exactly zero.
"""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch import nn
from tqdm.auto import tqdm

from accel_ext import DivergenceError, Step, WeightedLoss
from accel_ext._swap import swapped
from accel_ext.causal_lm.unpadding.batches import unpad_for_sums
from accel_ext.data.batch.loader import Batch
from accel_ext.data.batch.pairs import PairLoader
from accel_ext.data.store.cache import default_cache_dir
from accel_ext.errors import brief
from accel_ext.finetune.report.summary import labelled
from accel_ext.finetune.run.evaluation import Evaluator
from accel_ext.step.context import Promises, StepContext, current_step, promising, running
from accel_ext.types import LossFunction

from .job import DPOJob
from .loss import side_logprobs

_FORMAT = 1
_CHECKSUM_BYTES = 32
_SCORING = Promises(compiles_itself=True, never_differentiates=True, prepare_batch=unpad_for_sums)


@promising(_SCORING)
def _as_evaluated(model: nn.Module, batch: Batch) -> WeightedLoss:
    logprobs = side_logprobs(model, batch).detach()
    return WeightedLoss(logprobs.sum(), metrics={"logprobs": logprobs})


@promising(_SCORING)
def _as_trained(model: nn.Module, batch: Batch) -> WeightedLoss:
    """Score a batch as training will.

    With gradients on, this runs the training step's own compiled forward pass, and costs no compile of its own.
    """
    step = current_step.get() or StepContext()
    with contextlib.ExitStack() as scope, running(step._replace(until_backward_ends=scope)), torch.enable_grad():
        return _as_evaluated(model, batch)


def score_pairs(job: DPOJob, step: Step, evaluator: Evaluator) -> None:
    """Give each pair that the run will meet its `reference`. The model must still have its starting weights."""
    options, data, accelerator = job.options, job.data, job.accelerator
    train, held_out = job.loader, job.held_out
    assert isinstance(train, PairLoader) and isinstance(held_out, PairLoader)
    facts = [
        *(_FORMAT, job.starting_weights, job.config.to_json_string(), options.load_in_4bit),
        *(accelerator.mixed_precision, options.master_weights, options.compile, accelerator.device.type),
        *(data.digest, len(data.train), accelerator.num_processes),
    ]

    def first_epochs() -> Iterator[Any]:
        return itertools.chain.from_iterable(data.epoch(options.seed, epoch) for epoch in itertools.count())

    # A fault in a fast path must be found before it is in the scores.
    batch = train.share_of(*next(train.micro_batches(data.epoch(options.seed, 0))))
    step.check(
        batch | {"reference_logprobs": batch["reference_logprobs"].nan_to_num(), "chosen_tokens": torch.ones(())}
    )
    training = _Pass(job, step, train, first_epochs, job.pairs_trained_on, _as_trained)
    quiet = (
        [(accelerator.unwrap_model(evaluator.model).get_input_embeddings(), "training", False)]
        if options.neftune_noise_alpha
        else []
    )
    with swapped(quiet):
        told = [training.run("training", [*facts, options.seed, data.weights])] if training.count else []
    with evaluator.evaluating():
        for part, count in enumerate(data.held_out_counts):
            evaluation = _Pass(job, step, held_out, functools.partial(data.held_out, part), count, _as_evaluated)
            told.append(evaluation.run("held-out", [*facts, options.eval_precision, part, count]))
    accelerator.print(labelled("reference", "\n".join(told)))


@dataclass
class _Pass:
    """Scores the first `count` of `pairs()`. Values are `[pairs, 2]`, in that order, and the same on every process."""

    job: DPOJob
    step: Step
    loader: PairLoader
    pairs: Callable[[], Iterator[Any]]
    count: int
    score: LossFunction

    def run(self, name: str, facts: list[Any]) -> str:
        """Score the pairs, or read their cached scores.

        `facts` are all that the values depend on. Returns what was done, in words.
        """
        options, is_main = self.job.options, self.job.accelerator.is_main_process
        key = hashlib.sha256(
            json.dumps([name, self.loader.batch_size, self.loader.most_tokens, facts]).encode()
        ).hexdigest()[:32]
        folder = Path(options.cache_dir).expanduser() if options.cache_dir else default_cache_dir()
        path = folder / f"reference-{key}.bin"
        # Only the main process uses the file, so the processes agree even if they do not share a disk.
        (cached,) = broadcast_object_list([_read(path) if is_main and not options.overwrite_cache else None])
        # No key can hold all that changes a result, such as a library's version. One batch is always scored to see.
        values = self._scored(0, min(self.count, self.loader.batch_size * self.loader.processes))
        is_good = cached is not None and np.array_equal(cached[: len(values)], values)
        values = cached if is_good else values
        reused = min(len(values), self.count) * is_good
        if len(values) < self.count:
            values = np.concatenate([values, self._scored(len(values), self.count)])
        for pair, value in zip(self.pairs(), values[: self.count], strict=False):
            pair.reference[:] = value
        told = f"{self.count:,} {name} pair{'s' * (self.count != 1)}"
        if reused == self.count:
            return f"{told} (cached)"
        told += " scored" + f" ({reused:,} of them cached)" * is_good
        try:
            if is_main:
                _write(path, values)
        except OSError as error:
            return f"{told}, but not cached ({brief(error)})"
        return told

    def _scored(self, start: int, end: int) -> np.ndarray:
        loader, accelerator = self.loader, self.job.accelerator
        results, counts = [], []
        quiet = not accelerator.is_main_process
        with tqdm(
            desc="Reference", unit=" pairs", initial=start, total=end, leave=False, delay=1, disable=quiet
        ) as bar:
            for shared, size in loader.micro_batches(itertools.islice(self.pairs(), start, end)):
                results.append(self.step.evaluate(loader.share_of(shared, size), self.score).metrics["logprobs"])
                counts.append(len(shared))
                bar.update(len(shared))
        everywhere = gather_object([[result.view(2, -1).numpy(force=True) for result in results]])
        batches = (np.stack(shares).transpose(2, 0, 1).reshape(-1, 2) for shares in zip(*everywhere, strict=True))
        values = np.concatenate([batch[:count] for batch, count in zip(batches, counts, strict=True)])
        if not np.isfinite(values).all():
            raise DivergenceError(
                "the starting model gives a reply a log-probability that is not finite; check the weights, or use "
                "--mixed_precision bf16 or no"
            )
        return values


def _read(path: Path) -> np.ndarray | None:
    """Read cached scores. Returns `None` if the file is missing or damaged, as it is while another run writes it."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return np.frombuffer(body, np.float32).reshape(-1, 2) if checksum == hashlib.sha256(body).digest() else None


def _write(path: Path, values: np.ndarray) -> None:
    body = values.tobytes()
    path.write_bytes(hashlib.sha256(body).digest() + body)
