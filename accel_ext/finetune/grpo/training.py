"""What happens around the GRPO loop: sampling each update's completions, and scoring held-out prompts."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from accel_ext import Step, WeightedLoss
from accel_ext._private import hf_peft
from accel_ext._swap import swapped
from accel_ext.causal_lm import token_logprobs, unpad
from accel_ext.data import Update
from accel_ext.data.batch.loader import Batch
from accel_ext.finetune.files.file_names import COMPLETIONS
from accel_ext.finetune.report.progress import to_json
from accel_ext.finetune.report.summary import labelled
from accel_ext.finetune.run.evaluation import Evaluator, keys_of
from accel_ext.finetune.training import Training
from accel_ext.step.context import Promises, promising

from .batches import micro_batches
from .job import GRPOJob
from .rewards import RewardError, advantages_of
from .rollouts import Roller, Rollouts

_HELD_OUT_SHOWN = 32
_UPDATES_TO_NOTICE = 10
_NO_SIGNAL = "no group's rewards differed, so they taught nothing; check the functions, or raise --temperature"


class _RewardEvaluator(Evaluator):
    """Its loss is minus the mean reward. Each evaluation uses the same draws, so two differ only by the weights."""

    can_measure_the_export = False
    training: "GRPOTraining"

    def scores(self) -> dict[str, float]:
        data, owner = self.loader.data, self.training
        prompts: list[Any] = [list(data.held_out(at)) for at in range(len(data.held_out_names))]
        parts = [owner.roller.roll(rows, [0, 0, at], self.state.step) for at, rows in enumerate(prompts)]
        owner.show("held-out", parts[0], _HELD_OUT_SHOWN, self.state.step)
        counts, metrics = [len(part.prompts) for part in parts], [part.metrics() for part in parts]
        scores = {}
        for name in metrics[0]:
            values = np.ma.masked_invalid([part.get(name, np.nan) for part in metrics])
            scores[name] = float(np.ma.average(values, weights=counts)) if values.count() else np.nan
        if np.isnan(scores["reward"]):
            raise RewardError("every reward function returned None for every held-out prompt; one must apply")
        for key, part in zip(keys_of(data.held_out_names), metrics, strict=True) if len(parts) > 1 else ():
            scores[f"{key}_reward"] = part["reward"]
        return {"loss": -scores["reward"]} | scores


class GRPOTraining(Training):
    """`Training` whose updates are made of completions that the model has just sampled."""

    _job: GRPOJob
    _evaluator_class = _RewardEvaluator

    def __init__(self, job: GRPOJob, model: nn.Module, step: Step) -> None:
        super().__init__(job, model, step, held_out_loss=None)
        self.roller, self._reference = Roller(job, model, step), job.load_reference()
        self.evaluator.training = self  # type: ignore[attr-defined]
        self._shown: list[str] | None = []  # until the run's folder is ready

    def show(self, split: str, rollouts: Rollouts, count: int, step: int) -> None:
        """Add some completions to the run's file of them."""
        lines = [to_json({"step": step, "split": split} | record) + "\n" for record in rollouts.records(count)]
        if self._shown is not None:
            self._shown += lines
        elif self._job.accelerator.is_main_process:
            with contextlib.suppress(OSError), (self._job.output.folder / COMPLETIONS).open("a") as file:
                file.writelines(lines)

    def __enter__(self) -> "GRPOTraining":
        super().__enter__()
        path, step = self._job.output.folder / COMPLETIONS, self.state.step
        if self._job.accelerator.is_main_process:  # What a killed run wrote after its last checkpoint goes.
            earlier = path.read_text().splitlines(keepends=True) if step and path.is_file() else []
            kept = [line for line in earlier if line.endswith("\n") and json.loads(line)["step"] <= step]
            path.write_text("".join([*kept, *(self._shown or ())]))
        self._shown = None
        return self

    def _with_reference(self, batch: Batch) -> Batch:
        temperature = self._job.options.temperature

        @promising(Promises(compiles_itself=True, never_differentiates=True, prepare_batch=unpad))
        def score(model: nn.Module, batch: Any) -> WeightedLoss:
            logprobs = token_logprobs(model, batch, temperature)
            return WeightedLoss(logprobs.sum(), metrics={"logprobs": logprobs})

        if self._reference is None:
            with swapped(hf_peft.adapters_off(self._model)):
                scores = self._step.evaluate(batch, score).metrics["logprobs"]
        else:
            moved = {name: value.to(self._job.accelerator.device) for name, value in batch.items()}
            with torch.no_grad(), self._job.accelerator.autocast():
                scores = token_logprobs(self._reference, unpad(self._reference, moved), temperature)
        return batch | {"reference_logprobs": scores.cpu()}

    @functools.cached_property
    def _coming(self) -> Iterator[Update]:
        updates = self._open.enter_context(contextlib.closing(self._job.loader.updates(self.state.position)))
        return map(self._sampled, updates)

    def _sampled(self, update: Update) -> Update:
        options, step = self._job.options, self.state.step
        prompts: Any = update.batches[0]["prompts"]
        rollouts = self.roller.roll(prompts, [1, step], step)
        self.show("train", rollouts, options.num_generations, step + 1)
        groups = advantages_of(rollouts.rewards.reshape(len(prompts), -1), options.scale_rewards == "group")
        batches = micro_batches(self._job, rollouts, groups.ravel())
        batches = list(map(self._with_reference, batches)) if options.beta else batches
        tokens = sum(map(len, rollouts.completions)) + sum(len(row.ids) for row in prompts)
        values = rollouts.metrics() | {"frac_reward_zero_std": float(np.mean(~groups.any(axis=1)))}
        return dataclasses.replace(update, batches=batches, labels=[1] * len(batches), tokens=tokens, values=values)

    def _has_no_signal(self) -> bool:
        self._progress.flush()
        return bool(self.state.lines) and all(json.loads(x)["frac_reward_zero_std"] == 1 for x in self.state.lines)

    def record(self, update: Update, outputs: Any) -> None:
        """As in `Training`. It also says so if no group's rewards differ, in the first updates or in the whole run."""
        super().record(update, outputs)
        if self.state.step in (_UPDATES_TO_NOTICE, self._job.updates) and self._has_no_signal():
            self._progress.say(labelled("note", f"in {self.state.step} updates {_NO_SIGNAL}"))

    def __exit__(self, kind: type[BaseException] | None, error: Any = None, *rest: object) -> bool:
        if kind is not RewardError:
            return super().__exit__(kind, error, *rest)
        with self._open:
            self._save()
        raise RewardError(f"{error}; {self._checkpoints.whereabouts(self.state.step)}") from error
