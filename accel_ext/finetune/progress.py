"""The progress bar, metrics.jsonl and the trackers.

An update's numbers are copied to the host in the background and written an update later, so reporting never
makes the host wait for the GPU.
"""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from tqdm.auto import tqdm

from .. import Accelerator
from ..data import Update
from .hardware import device_name, memory_used, peak_flops
from .output import METRICS
from .state import RunState


def to_json(values: dict[str, Any], indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}
    return json.dumps(finite, indent=indent)


@dataclass
class _Pending:
    step: int
    learning_rate: float
    tokens_per_second: float
    numbers: torch.Tensor  # The summed loss and metrics, their weight, the gradient norm and whether it was skipped.
    copied: torch.cuda.Event | None


class Progress:
    """Reports each update, with those of the loss's metrics that `metrics` names. Use it in a `with` block."""

    def __init__(
        self,
        accelerator: Accelerator,
        state: RunState,
        folder: Path,
        updates: int,
        flops_per_token: int,
        metrics: Sequence[str] = (),
    ) -> None:
        self._metrics = metrics
        self._accelerator, self._state, self._path = accelerator, state, folder / METRICS
        self._pending: _Pending | None = None
        quiet = not accelerator.is_main_process
        self._bar = tqdm(total=updates, initial=state.step, unit="update", dynamic_ncols=True, disable=quiet)
        peak = peak_flops(device_name(accelerator.device)) if accelerator.mixed_precision != "no" else None
        self._peak_tokens_per_second = peak and peak * accelerator.num_processes / flops_per_token
        self._clock = time.perf_counter()

    def __enter__(self) -> Self:
        if self._accelerator.is_main_process:  # Lines that a killed run wrote after its last checkpoint go.
            self._path.write_text("".join(self._state.lines))
        if not self._state.step:
            self._accelerator.log(self._state.evaluation(0), step=0)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            self._bar.close()

    def record(self, update: Update, outputs: Sequence[Any], learning_rate: float) -> None:
        """Take note of the update that has just run. `outputs` are its micro-batches' `StepOutput`s."""
        self.flush()
        last = outputs[-1]
        columns = zip(*((out.loss, *(out.metrics[name] for name in self._metrics)) for out in outputs), strict=True)
        totals = [torch.stack([x * n for x, n in zip(column, update.labels, strict=True)]).sum() for column in columns]
        sums = self._accelerator.reduce(torch.stack([*totals, torch.full_like(totals[0], sum(update.labels))]), "sum")
        numbers, copied = torch.cat([sums, torch.stack([last.grad_norm.float(), last.skipped.float()])]), None
        if numbers.is_cuda:
            numbers = torch.empty(len(numbers), pin_memory=True).copy_(numbers, non_blocking=True)
            copied = torch.cuda.current_stream().record_event()
        now = time.perf_counter()
        self._pending = _Pending(self._state.step, learning_rate, update.tokens / (now - self._clock), numbers, copied)
        self._clock = now
        self._bar.update()

    def flush(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None or not self._accelerator.is_main_process:
            return
        if pending.copied is not None:
            pending.copied.synchronize()
        loss, *metrics, labels, grad_norm, skipped = pending.numbers.tolist()
        values = {
            "loss": loss / labels,
            **{name: total / labels for name, total in zip(self._metrics, metrics, strict=True)},
            "learning_rate": pending.learning_rate,
            "grad_norm": grad_norm,
            "tokens_per_second": pending.tokens_per_second,
            "skipped": bool(skipped),
        }
        if pending.step in self._state.evaluations:
            values |= self._state.evaluation(pending.step)
        self._state.lines.append(to_json({"step": pending.step} | values) + "\n")
        with self._path.open("a") as file:
            file.write(self._state.lines[-1])
        self._accelerator.log(values, step=pending.step)
        speed = pending.tokens_per_second
        status = (
            f"loss {values['loss']:.4f}, {speed:,.0f} tokens/s, {memory_used(self._accelerator.device) / 2**30:.1f} GiB"
        )
        if "accuracy" in values:
            status = f"accuracy {values['accuracy']:.0%}, {status}"
        if self._peak_tokens_per_second:
            status += f", MFU {speed / self._peak_tokens_per_second:.0%}"
        self._bar.set_postfix_str(status, refresh=False)

    def say(self, text: str) -> None:
        if self._accelerator.is_main_process:
            self._bar.write(text)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep an evaluation or a save out of the tokens per second."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start
