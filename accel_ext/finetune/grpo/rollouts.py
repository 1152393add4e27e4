"""Sampling a group of completions for each prompt, and scoring them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn

from accel_ext import Step
from accel_ext.causal_lm.rewards.sampler import Sampler
from accel_ext.data.batch.prompts import PromptRow
from accel_ext.distributed import all_or_none
from accel_ext.finetune.config.defaults import step_modes

from .job import GRPOJob
from .rewards import RewardError, scores_of

_RESERVED = ("prompt", "completion", "completion_ids")


def _mean(values: np.ndarray) -> float:
    """Of those that are numbers."""
    return float(np.nanmean(values)) if not np.isnan(values).all() else math.nan


@dataclass
class Rollouts:
    """The completions of all processes, a group after another."""

    prompts: list[PromptRow]  # of each completion
    completions: list[list[int]]
    texts: list[str]
    scores: dict[str, np.ndarray]  # by function
    rewards: np.ndarray
    cut_off: list[bool]
    logged: dict[str, float]  # by the functions themselves

    def metrics(self) -> dict[str, float]:
        return {
            "reward": _mean(self.rewards),
            **{f"rewards/{name}/mean": _mean(scores) for name, scores in self.scores.items()},
            "completions/mean_length": float(np.mean(list(map(len, self.completions)))),
            "completions/clipped_ratio": float(np.mean(self.cut_off)),
            **self.logged,
        }

    def records(self, count: int) -> list[dict[str, Any]]:
        """The first few, for the user to read."""
        rows = list(zip(self.prompts, self.texts, self.rewards.tolist(), strict=True))[:count]
        return [{"prompt": row.record["prompt"], "completion": text, "reward": x} for row, text, x in rows]


class Roller:
    """Every process calls `roll` with the same prompts. Each samples and scores a share, and all get the whole."""

    def __init__(self, job: GRPOJob, model: nn.Module, step: Step) -> None:
        self._job, self._step, self._stops = job, step, job.sampling_stops()
        self.sampler = Sampler(model, self._stops, job.options.temperature, step_modes(job.options)["capture"])

    def _sampled(self, prompts: list[PromptRow], draws: np.ndarray) -> list[list[int]]:
        size, found = self._job.sampled_together, []
        for at in range(0, len(prompts), size):
            found += self.sampler.sample(
                [row.ids for row in prompts[at : at + size]], torch.from_numpy(draws[at : at + size])
            )
        return found

    def _scored(self, prompts: list[PromptRow], ids: list[list[int]], texts: list[str], step: int) -> tuple[Any, ...]:
        job, records, logged = self._job, [row.record for row in prompts], defaultdict(list)
        names = dict.fromkeys(name for record in records for name in record if name not in _RESERVED)
        columns: dict[str, list[Any]] = {
            name: [record.get(name) for record in records] for name in (*job.columns, *names)
        }
        replies = [
            text if isinstance(record["prompt"], str) else [{"role": "assistant", "content": text}]
            for record, text in zip(records, texts, strict=True)
        ]
        columns |= {"prompts": [record["prompt"] for record in records], "completions": replies, "completion_ids": ids}
        shared = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=job.updates),
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda name, values: None,
        }
        return {name: scores_of(name, f, columns, shared) for name, f in job.reward_functions.items()}, dict(logged)

    def roll(self, groups: Sequence[PromptRow], seed: Sequence[int], step: int) -> Rollouts:
        """`seed` alone decides the draws, so they are the same on any number of processes, and after a resume."""
        job, options, accelerator = self._job, self._job.options, self._job.accelerator
        prompts = [row for row in groups for _ in range(options.num_generations)]
        draws = np.random.default_rng([options.seed, *seed]).random((len(prompts), options.max_completion_length))
        size = -(-len(prompts) // accelerator.num_processes)
        # Under FSDP2 all must sample equally often, so a short share is filled up, and the extra is dropped.
        own = np.arange(size * accelerator.process_index, size * (accelerator.process_index + 1)) % len(prompts)
        rows = [prompts[at] for at in own]
        ids = self._sampled(rows, draws[own])
        texts = job.tokenizer.batch_decode(ids, skip_special_tokens=True)
        scored = all_or_none(lambda: self._scored(rows, ids, texts, step), (RewardError,), RewardError)
        shares = gather_object([(ids, texts, *scored)])
        ids, texts = ([x for share in shares for x in share[part]][: len(prompts)] for part in (0, 1))
        scores = {name: np.concatenate([share[2][name] for share in shares])[: len(prompts)] for name in scored[0]}
        table = np.stack(list(scores.values()), axis=1) * (options.reward_weights or 1)
        rewards = np.where(np.isnan(table).all(axis=1), np.nan, np.nansum(table, axis=1))
        names = sorted({name for share in shares for name in share[3]})
        logged = {name: float(np.mean([x for share in shares for x in share[3].get(name, ())])) for name in names}
        return Rollouts(prompts, ids, texts, scores, rewards, [x[-1] not in self._stops for x in ids], logged)
