"""The progress bar, metrics.jsonl and the trackers.

An update is written an update later, by a thread, so that reporting never keeps the next step waiting.
"""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from tqdm.auto import tqdm

from accel_ext import Accelerator
from accel_ext.data import Update
from accel_ext.finetune.files.file_names import METRICS
from accel_ext.finetune.run.state import RunState

from .hardware import device_name, memory_used, peak_flops


def to_json(values: dict[str, Any], indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}
    return json.dumps(finite, indent=indent)


def _sent_to_the_host(values: torch.Tensor) -> Callable[[], list[float]]:
    """Start a copy, and return a function that waits for it. `tolist` would wait for later kernels too."""
    if not values.is_cuda:
        return values.tolist
    copy = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()
    return lambda: copied.synchronize() or copy.tolist()


class _Pending(NamedTuple):
    step: int
    learning_rate: float | None
    tokens_per_second: float
    # The summed loss and metrics, their weight, the gradient norm and whether it was skipped.
    numbers: Callable[[], list[float]]
    values: dict[str, float]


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
        self._writer, self._writing = ThreadPoolExecutor(max_workers=1), list[Future[tuple[int, dict[str, Any]]]]()
        self._is_quiet = quiet = not accelerator.is_main_process
        # A GPU's kernels and a collective must be started in turn. With neither, the thread can do the sums too.
        self._sums_at_once = accelerator.device.type != "cpu" or accelerator.num_processes > 1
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
            self._writer.shutdown()
            self._bar.close()

    def record(self, update: Update, outputs: Sequence[Any], learning_rate: float | None) -> None:
        """Take note of the update that has just run. `outputs` are its micro-batches' `StepOutput`s."""

        def numbers() -> list[float]:
            return self._sums(update, outputs).tolist()

        now, earlier = time.perf_counter(), self._pending
        read = _sent_to_the_host(self._sums(update, outputs)) if self._sums_at_once else numbers
        self._pending = _Pending(
            self._state.step, learning_rate, update.tokens / (now - self._clock), read, update.values
        )
        self._clock = now
        self._hand_over(earlier)

    def _sums(self, update: Update, outputs: Sequence[Any]) -> torch.Tensor:
        last = outputs[-1]
        columns = zip(*((out.loss, *(out.metrics[name] for name in self._metrics)) for out in outputs), strict=True)
        totals = [torch.stack([x * n for x, n in zip(column, update.labels, strict=True)]).sum() for column in columns]
        sums = self._accelerator.reduce(torch.stack([*totals, torch.full_like(totals[0], sum(update.labels))]), "sum")
        return torch.cat([sums, torch.stack([last.grad_norm.float(), last.skipped.float()])])

    def _hand_over(self, pending: _Pending | None) -> None:
        """Start writing an update, and log the one before.

        Trackers are called from this thread, since some keep their state by thread.
        """
        if self._writing:
            step, values = self._writing.pop().result()
            if self._accelerator.trackers:
                self._accelerator.log(values, step=step)
        if pending is not None and not self._is_quiet:
            self._writing.append(self._writer.submit(self._write, pending))

    def flush(self) -> None:
        """Write all that has been recorded."""
        pending, self._pending = self._pending, None
        self._hand_over(pending)
        self._hand_over(None)

    def _write(self, pending: _Pending) -> tuple[int, dict[str, Any]]:
        loss, *metrics, labels, grad_norm, skipped = pending.numbers()
        values = {
            **pending.values,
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
        # A full disk must not stop one process alone. Each checkpoint has the lines, and so will the export.
        with suppress(OSError), self._path.open("a") as file:
            file.write(self._state.lines[-1])
        speed = pending.tokens_per_second
        status = (
            f"loss {values['loss']:.4f}, {speed:,.0f} tokens/s, {memory_used(self._accelerator.device) / 2**30:.1f} GiB"
        )
        status = f"reward {values['reward']:.3f}, {status}" if "reward" in values else status
        if "accuracy" in values:
            status = f"accuracy {values['accuracy']:.0%}, {status}"
        if self._peak_tokens_per_second:
            status += f", MFU {speed / self._peak_tokens_per_second:.0%}"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        return pending.step, values

    def say(self, text: str) -> None:
        if self._accelerator.is_main_process:
            self._bar.write(text)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep an evaluation or a save out of the tokens per second."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start
