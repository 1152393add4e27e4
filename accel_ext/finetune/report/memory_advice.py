"""Whether a run fits in memory, and if it does not, the cheapest flags that would make it fit."""

import itertools
from collections.abc import Iterator
from dataclasses import fields, replace

import torch
from accelerate.state import AcceleratorState, is_initialized
from transformers import PreTrainedConfig

from accel_ext.causal_lm.plan.memory import MemoryPlan, PlanRow
from accel_ext.errors import PrecisionError
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.model.quantised import method_of
from accel_ext.precision.layout import GIB, choose_layout, state_bytes

from .summary import memory_plan

_RANK = 16


class Fitting:
    """Plans the run, and runs like it. A plan of a large model takes seconds, so none is made twice."""

    def __init__(self, options: Options, config: PreTrainedConfig, mixed_precision: str, device: torch.device) -> None:
        self._given, self._config = replace(options, mixed_precision=mixed_precision), config
        self._on_gpu = bool(options.gpu_memory) or device.type == "cuda"
        self._device, self._rows = device, dict[Options, PlanRow]()
        self.plan: MemoryPlan = memory_plan(self._given, config, mixed_precision, device)
        for row in self.plan.rows:
            self._rows[replace(self._given, master_weights=row.layout, gradient_checkpointing=row.checkpointing)] = row

    def _planned(self, run: Options, layout: str) -> PlanRow:
        """Plan one run. The moments are those of the given run, since they change nothing else."""
        run = replace(run, master_weights=layout, moments=self._given.moments)
        if run not in self._rows:
            one_row = {"layouts": [layout], "checkpointing": [run.gradient_checkpointing]}
            (self._rows[run],) = memory_plan(run, self._config, str(run.mixed_precision), self._device, **one_row).rows
        return self._rows[run]

    def _row(self, run: Options) -> PlanRow:
        layout = run.master_weights
        if layout == "auto":  # as `prepare` chooses it
            wide, capacity = self._planned(run, "fp32"), self.plan.capacity if self._on_gpu else None
            obstacle = "it needs mixed precision" if run.mixed_precision == "no" else None
            layout, _ = choose_layout(
                wide.gradients // 4, wide.weights - wide.gradients, capacity, obstacle, run.moments
            )
        share = state_bytes(layout, run.moments).moments / state_bytes(layout, self._given.moments).moments
        row = self._planned(run, layout)
        return replace(row, moments=round(row.moments * share))

    def _fits(self, run: Options) -> bool:
        try:
            return self.plan.fits(self._row(run))
        except (RecipeError, PrecisionError, ImportError):  # Such a run would be refused, so it is no advice.
            return False

    def _methods(self) -> Iterator[Options]:
        """Yield the run, then with LoRA, then with a 4-bit base. These change what is learned, so they come last."""
        yield (run := self._given)
        if run.model_name_or_path and not run.uses_lora:
            yield (run := replace(run, lora_rank=_RANK))
        if run.uses_lora and not (run.load_in_4bit or method_of(self._config)):
            yield replace(run, load_in_4bit=True)

    @staticmethod
    def _savings(run: Options) -> list[Options]:
        """List the run with each set of flags that saves memory.

        From the cheapest: checkpointing costs time, and the others change the rounding, 8-bit moments the most.
        """
        half = "bf16" if run.mixed_precision == "no" else run.mixed_precision
        storage = [(run.mixed_precision, run.master_weights), (half, run.master_weights), (half, "compact")]
        choices = itertools.product((run.moments, "int8"), storage, (run.gradient_checkpointing, True))
        runs = (
            replace(run, moments=moments, mixed_precision=precision, master_weights=layout, gradient_checkpointing=on)
            for moments, (precision, layout), on in choices
        )
        return list(dict.fromkeys(runs))

    @staticmethod
    def _in_batches_of(run: Options, rows: int) -> Options:
        """The same updates, in smaller micro-batches."""
        steps = run.gradient_accumulation_steps * run.per_device_train_batch_size // rows
        return replace(run, per_device_train_batch_size=rows, gradient_accumulation_steps=steps)

    def _with_largest_batch(self, run: Options) -> Options:
        """Find the largest micro-batch that fits.

        `run` fits with one row at a time. Memory grows about linearly, which says where to start looking.
        """
        most = run.per_device_train_batch_size
        one, whole = (self._row(self._in_batches_of(run, rows)) for rows in (1, most))
        for rows in (rows for rows in range(most, 1, -1) if most % rows == 0):
            guess = one.activations + (whole.activations - one.activations) * (rows - 1) // (most - 1)
            if self.plan.fits(replace(one, activations=guess)) and self._fits(self._in_batches_of(run, rows)):
                return self._in_batches_of(run, rows)
        return self._in_batches_of(run, 1)

    def cheapest(self) -> Options | None:
        """The run that fits and gives up the least. A smaller micro-batch gives up nothing but some speed."""
        for runs in map(self._savings, self._methods()):
            if self._fits(self._in_batches_of(runs[-1], 1)):
                return self._with_largest_batch(next(run for run in runs if self._fits(self._in_batches_of(run, 1))))
        return None

    def _flags(self, run: Options) -> str:
        values = ((item.name, getattr(run, item.name)) for item in fields(run))
        changed = [(name, value) for name, value in values if value != getattr(self._given, name)]
        return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in changed)

    def verdict(self, ran_out: bool = False) -> str:
        """Say whether the run fits, and with which flags it would.

        `ran_out` says that the run has been out of memory, whatever the plan makes of it.
        """
        if is_initialized() and AcceleratorState().is_fsdp2:  # It refuses most of the flags that we would name.
            row = self._planned(self._given, "fp32")
            return (
                f"Unsharded, this run would need {row.total / GIB:.2f} GiB. FSDP2 divides all but the "
                f"{row.activations / GIB:.2f} GiB of activations among the GPUs, which the plan does not count. To use "
                "less, try more GPUs, --gradient_checkpointing, --lora_rank, or a lower --per_device_train_batch_size."
            )
        row = self._row(self._given)
        needs = f"This run needs {row.total / GIB:.2f} GiB"
        if self.plan.fits(row) and not ran_out:
            return f"{needs}, with {row.layout} masters, and fits."
        if self.plan.fits(row):
            return (
                f"{needs} by its plan, which should fit. See what else is using the memory, or try "
                "--gradient_checkpointing, or a lower --per_device_train_batch_size or --per_device_eval_batch_size."
            )
        if run := self.cheapest():
            size = self._row(run).total / GIB
            return f"{needs}, and will not fit. It would fit in {size:.2f} GiB with: {self._flags(run)}"
        return (
            f"{needs}, and will not fit, even with every flag that saves memory. "
            "Lower --block_size, choose a smaller model, or shard it over several GPUs with the FSDP2 profile."
        )
