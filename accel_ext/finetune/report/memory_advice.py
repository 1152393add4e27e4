"""Making a run fit in memory: what it chooses itself, and the flags that it can only advise."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import NamedTuple

import psutil
from accelerate.utils import gather_object
from transformers import PreTrainedConfig

from accel_ext import Accelerator, distributed
from accel_ext.causal_lm.plan.memory import USABLE_SHARE, MemoryPlan, PlanRow
from accel_ext.errors import PrecisionError
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.model.models import choose_block_size
from accel_ext.finetune.model.quantised import method_of
from accel_ext.memory.savers import Savers
from accel_ext.precision.layout import GIB, card_memory, choose_layout, state_bytes

from .summary import memory_plan

_RANK = 16
_CARDS = (2, 4, 8)
_SHARE_OF_THE_HOST = 0.7


class Choice(NamedTuple):
    """What a run does to fit. None of it changes the update."""

    rows: int  # of full length, in a micro-batch
    savers: Savers
    planned: PlanRow


class Fitting:
    """Plans the run, and runs like it. A plan of a large model takes seconds, so none is made twice.

    `beside` bytes are taken by something else. With `together`, every process makes one, and all plan for the least
    memory that any of them has.
    """

    def __init__(
        self,
        options: Options,
        config: PreTrainedConfig,
        accelerator: Accelerator,
        beside: int = 0,
        together: bool = False,
    ) -> None:
        self._given, self._config = replace(options, mixed_precision=accelerator.mixed_precision), config
        self._shards = options.num_gpus or distributed.shard_count(accelerator) or 1
        self._card = (options.gpu_memory if options.dry_run else None) or card_memory(accelerator.device)
        host = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        sizes = [(options.gpu_memory or self._card or host, host)]
        self.capacity, self._host = map(min, zip(*(gather_object(sizes) if together else sizes), strict=True))
        self._beside = beside
        self._rows: dict[tuple[Options, int, Savers], PlanRow] = {}

    def _plan(self, run: Options, **which: object) -> MemoryPlan:
        return memory_plan(run, self._config, "cuda" if self._card else "cpu", self.capacity, **which)

    def table(self) -> MemoryPlan:
        """Each layout of the masters, with and without checkpointing."""
        plan = self._plan(self._given, shards=self._shards)
        for row in plan.rows if self._shards == 1 else ():
            run = replace(self._given, master_weights=row.layout)
            self._rows[run, run.per_device_train_batch_size, Savers(row.blocks * row.checkpointing)] = row
        return plan

    def _planned(self, run: Options, layout: str, rows: int, savers: Savers) -> PlanRow:
        """Plan one run on one card. The moments are those of the given run, since they change nothing else."""
        run = replace(run, master_weights=layout, moments=self._given.moments)
        if (run, rows, savers) not in self._rows:
            one_row = {"layouts": [layout], "checkpointing": [savers.checkpointed]}
            smaller = replace(run, per_device_train_batch_size=rows)
            plan = self._plan(smaller, **one_row, tile=savers.tile, offload=savers.offload)
            (self._rows[run, rows, savers],) = plan.rows
        return self._rows[run, rows, savers]

    def _row(self, run: Options, rows: int, savers: Savers, shards: int | None = None) -> PlanRow:
        layout, shards = run.master_weights, shards or self._shards
        if layout == "auto":  # as `prepare` chooses it
            wide = self._planned(run, "fp32", run.per_device_train_batch_size, Savers())
            obstacle = "it needs mixed precision" if run.mixed_precision == "no" else None
            sizes = wide.gradients // 4 // shards, (wide.weights - wide.gradients) // shards
            layout, _ = choose_layout(*sizes, self._card, obstacle, run.moments)
        share = state_bytes(layout, run.moments).moments / state_bytes(layout, self._given.moments).moments
        row = self._planned(run, layout, rows, savers)
        row = replace(row, moments=round(row.moments * share)).sharded(shards, self.capacity)
        return replace(row, weights=row.weights + self._beside)

    @property
    def _room(self) -> float:
        return USABLE_SHARE * self.capacity

    def _fits(self, row: PlanRow) -> bool:
        return row.total <= self._room and row.host <= _SHARE_OF_THE_HOST * self._host

    def _as_given(self, run: Options) -> Choice:
        rows = run.per_device_train_batch_size
        savers = Savers(self._row(run, rows, Savers()).blocks if run.gradient_checkpointing else 0)
        return Choice(rows, savers, self._row(run, rows, savers))

    def _between(self, run: Options, fits: Choice, too_large: Choice) -> Choice:
        """The choice nearest to `too_large` that fits. They differ in rows or in blocks, and memory is about linear."""
        while True:
            rows, blocks = too_large.rows - fits.rows, too_large.savers.checkpointed - fits.savers.checkpointed
            if (distance := abs(rows + blocks)) <= 1:
                return fits
            share = (self._room - fits.planned.total) / (too_large.planned.total - fits.planned.total)
            steps = min(max(math.floor(share * distance), 1), distance - 1)
            place = fits.rows + steps * bool(rows), Savers(fits.savers.checkpointed - steps * bool(blocks))
            tried = Choice(*place, self._row(run, *place))
            fits, too_large = (tried, too_large) if self._fits(tried.planned) else (fits, tried)

    def choose(self, run: Options | None = None) -> Choice:
        """The cheapest choice that fits, or else the one that needs the least."""
        last = self._as_given(run := run or self._given)
        ladder = [last.savers]
        if run.gradient_checkpointing is not False and (blocks := last.planned.blocks):
            ladder.append(Savers(blocks))
            while more := ladder[-1].following(blocks, may_offload=bool(self._card)):
                ladder.append(more)
        for savers in dict.fromkeys(ladder):
            if self._fits(last.planned):
                break
            before, last = last, Choice(1, savers, self._row(run, 1, savers))
            if self._fits(last.planned) and not savers.for_long_sequences:
                return self._between(run, last, before)
        return last

    def fits(self, choice: Choice) -> bool:
        return self._fits(choice.planned)

    def tokens_of(self, choice: Choice) -> int | None:
        """The most tokens in a micro-batch, padding included, if it has to be cut."""
        length = choose_block_size(self._given, self._config) * self._given.sequences_per_row
        return choice.rows * length if choice.rows < self._given.per_device_train_batch_size else None

    def describe(self, choice: Choice) -> str:
        parts = [f"micro-batches of at most {tokens:,} tokens"] if (tokens := self.tokens_of(choice)) else []
        parts += choice.savers.describe(choice.planned.blocks)
        host = f" and {choice.planned.host / GIB:.2f} GiB of main memory" * bool(choice.planned.host)
        each = f" on each of {self._shards} cards" * (self._shards > 1)
        needs = f"This run needs {choice.planned.total / GIB:.2f} GiB{each}{host}"
        return f"{needs}, with {', '.join([f'{choice.planned.layout} masters', *parts])}"

    def _methods(self) -> Iterator[Options]:
        """Yield the run, then with LoRA, then with a 4-bit base. These change what is learned, so they come last."""
        run = self._given
        yield (run := replace(run, gradient_checkpointing=True) if run.gradient_checkpointing is False else run)
        if run.model_name_or_path and not run.uses_lora:
            yield (run := replace(run, lora_rank=_RANK))
        if run.uses_lora and not (run.load_in_4bit or method_of(self._config)):
            yield replace(run, load_in_4bit=True)

    @staticmethod
    def _roundings(run: Options) -> list[Options]:
        """List the run with each set of flags that changes its rounding, of which 8-bit moments do the most."""
        half = "bf16" if run.mixed_precision == "no" else run.mixed_precision
        storage = [(run.mixed_precision, run.master_weights), (half, run.master_weights), (half, "compact")]
        choices = itertools.product((run.moments, "int8"), storage)
        return list(
            dict.fromkeys(replace(run, moments=m, mixed_precision=p, master_weights=w) for m, (p, w) in choices)
        )

    def _can_fit(self, run: Options) -> bool:
        try:
            lightest = self._row(run, run.per_device_train_batch_size, Savers())
            return lightest.total - lightest.activations < self._room and self.fits(self.choose(run))
        except (RecipeError, PrecisionError, ImportError):  # Such a run would be refused, so it is no advice.
            return False

    def _flags(self, run: Options) -> str:
        values = ((item.name, getattr(run, item.name)) for item in fields(run))
        changed = [(name, value) for name, value in values if value != getattr(self._given, name)]
        return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in changed)

    def on_several_cards(self) -> str:
        choice = self.choose()
        sizes = (f"{self._row(self._given, *choice[:2], n).total / GIB:.2f} GiB on {n}" for n in _CARDS)
        return f"Under FSDP2 each card would need {', '.join(sizes)}. --num_gpus plans for one such number."

    def verdict(self, ran_out: bool = False) -> str:
        """Say whether the run fits, and with which flags it would.

        `ran_out` says that the run has been out of memory, whatever the plan makes of it.
        """
        needs = self.describe(choice := self.choose())
        if self.fits(choice) and ran_out:
            return f"{needs}, which should fit. See what else is using the memory, or pass a lower --gpu_memory."
        if self.fits(choice):
            return f"{needs}, and fits."
        least = f"{needs}, and will not fit in {self.capacity / GIB:.2f} GiB"
        if choice.planned.total <= self._room:
            least = f"{needs}, and will not fit, as each process has {self._host / GIB:.2f} GiB of main memory"
        for runs in map(self._roundings, self._methods()):
            if self._can_fit(runs[-1]):
                run = next(filter(self._can_fit, runs))
                return (
                    f"{least}. It would fit in {self.choose(run).planned.total / GIB:.2f} GiB with: {self._flags(run)}"
                )
        return (
            f"{least}, even with every flag that saves memory. "
            "Lower --block_size, choose a smaller model, or shard it over more GPUs with the FSDP2 profile."
        )
