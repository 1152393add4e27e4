"""Where the time of our step goes: kernels by time, and the gaps in which the device waits."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Span(NamedTuple):
    start: float  # microseconds
    end: float
    name: str


def summarise(spans: list[Span], updates: int) -> dict[str, Any]:
    """Milliseconds per update. A gap is named after the kernel that ends it."""
    busy: Counter[str] = Counter()
    gaps: Counter[str] = Counter()
    reached = min((span.start for span in spans), default=0)
    for span in sorted(spans):
        busy[span.name] += span.end - span.start  # type: ignore[assignment]
        gaps[span.name] += max(span.start - reached, 0)  # type: ignore[assignment]
        reached = max(reached, span.end)

    def per_update(microseconds: float) -> float:
        return round(microseconds / updates / 1e3, 3)

    return {
        "launches": len(spans) / updates,
        "busy ms": per_update(busy.total()),
        "idle ms": per_update(gaps.total()),
        "kernels": [(name[:120], per_update(time)) for name, time in busy.most_common(40)],
        "idle before": [(name[:120], per_update(time)) for name, time in gaps.most_common(10)],
    }


def profile(train: Callable[[], None], updates: int, device: str) -> dict[str, Any]:
    """`train` makes this many updates."""
    with torch.profiler.profile() as profiler:
        train()
        torch.get_device_module(device).synchronize()
    events: Any = profiler.events()
    kernels = (e for e in events if e.device_type.name == device.upper() and e.cpu_parent is None)
    return summarise([Span(e.time_range.start, e.time_range.end, e.name) for e in kernels], updates)
