"""The table that `Accelerator.precision_report()` returns."""

import re
from collections import Counter
from collections.abc import Sequence

from .casting import Decision
from .policy import dtype_name


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def precision_table(models: Sequence[tuple[str, Sequence[Decision]]], layout_note: str) -> str:
    """One row per submodule and outcome. The numbered blocks of a stack share a row, as `layers.*.mlp`."""
    sizes: Counter[tuple[str, ...]] = Counter()
    for model_name, decisions in models:
        for d in decisions:
            module = re.sub(r"(?<=\.)\d+(?=\.)", "*", d.name).rpartition(".")[0]
            key = (
                f"{model_name}.{module}".rstrip("."),
                "trainable" if d.trainable else "frozen",
                dtype_name(d.before),
                dtype_name(d.after),
                d.why.format(dtype=dtype_name(d.before)),
            )
            sizes[key] += d.parameter.numel() * (4 if d.is_compact else d.after.itemsize)
    rows = [("module", "role", "before", "after", "why", "bytes")]
    rows += [(*key, f"{size:,}") for key, size in sizes.items()]  # type: ignore[misc]
    rows.append(("total", "", "", "", "", f"{sizes.total():,}"))
    return f"{format_table(rows)}\n{layout_note}".rstrip()
