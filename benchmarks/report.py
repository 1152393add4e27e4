"""Rewrite the tables and the chart in docs/benchmarks.md from the results files.

python -m benchmarks.report
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from accel_ext.finetune.report.hardware import peak_flops

from . import results
from .workloads import SHAPES, WORKLOADS

Runs = dict[str, list[dict[str, Any]]]
_TABLES: tuple[str, ...] = (
    "memory",
    "quality",
    "pretrained",
    "overhead",
    "watcher",
    "check",
    "recipe",
    "bound",
    "counts",
    "ablation",
)
_TABLES += ("sharded", "budget")
DOCS = Path(__file__).parents[1] / "docs"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def table_of(rows: dict[str, dict[str, Any]], hardware: str) -> str:
    return _table(["on " + hardware, *next(iter(rows.values()))], ([name, *row.values()] for name, row in rows.items()))


def _finished(runs: Runs) -> Runs:
    return {name: good for name, its in runs.items() if (good := [run for run in its if "error" not in run])}


def _speed(runs: list[dict[str, Any]]) -> float:
    return median(run["tokens_per_second"] for run in runs)


def _gain(runs: list[dict[str, Any]], rivals: list[list[dict[str, Any]]]) -> str:
    """Against the fastest rival, repeat by repeat, since runs of one repeat met the same machine."""
    if not any(rivals):
        return "-"
    pairs = zip(runs, max(rivals, key=_speed), strict=False)
    ratios = [ours["tokens_per_second"] / theirs["tokens_per_second"] for ours, theirs in pairs]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{median(ratios):.2f}" + (f" ({spread})" if min(ratios) != max(ratios) else "")


def disagreeing(workload: str, runs: Runs) -> list[str]:
    """Contenders whose first loss, first gradient norm or final loss is not stock eager's."""
    work, finished = WORKLOADS[workload], _finished(runs)
    # GPT-2 has dropout, for which stock's compiled kernels and Trainer draw other masks.
    exact = work.precision == "no" and SHAPES[work.shape]["model_type"] != "gpt2"
    keys = ("first_loss", "first_norm", "final_loss") if work.accumulation == 1 else ("first_norm", "final_loss")
    return [
        name
        for name, its in finished.items()
        for reference in finished.get("stock eager", [])[:1]
        if not all(math.isclose(run[k], reference[k], rel_tol=1e-3 if exact else 3e-2) for run in its for k in keys)
    ]


def _is_a_tuned_peer(name: str) -> bool:
    is_tuned = name.startswith(("stock", "SFTTrainer,", "Trainer,", "Trainer with"))
    return is_tuned and name not in ("stock eager", "SFTTrainer, defaults")


def speed_table(workload: str, runs: Runs, hardware: str) -> str:
    work, finished = WORKLOADS[workload], _finished(runs)
    peak = peak_flops(hardware)
    header = ["contender", "tokens/s", "range", "x stock eager", "x best tuned peer", "peak GiB"]
    header += ["cold start s", "warm start s", "agrees"]
    compiled = [its for name, its in finished.items() if _is_a_tuned_peer(name)]
    rows = []
    for name, its in finished.items():
        speeds, starts = ([run[key] for run in its] for key in ("tokens_per_second", "seconds_to_steady"))
        row = [
            name,
            f"{median(speeds):,.0f}",
            f"{min(speeds):,.0f} to {max(speeds):,.0f}",
            _gain(its, [finished.get("stock eager", [])]),
            _gain(its, compiled),
        ]
        row += [f"{median(run['peak_bytes'] for run in its) / 2**30:.2f}", f"{starts[0]:.1f}"]
        row += [
            f"{median(starts[1:]):.1f}" if starts[1:] else "-",
            "NO" if name in disagreeing(workload, runs) else "yes",
        ]
        rows.append(row + ([f"{median(run['flops'] for run in its) / peak:.0%}"] if peak else []))
    precision = "fp32" if work.precision == "no" else work.precision
    title = f"**{workload}**: {work.rows} x {work.tokens} tokens, {precision}, {len(runs['stock eager'])} runs each"
    failures = [
        f"\n{name} did not run: {its[0]['error'].splitlines()[-1]}"
        for name, its in runs.items()
        if name not in finished
    ]
    return "\n".join([title, "", _table(header + ["utilisation"] * bool(peak), rows), *failures])


def _chart(speeds: dict[str, Runs], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2 * len(speeds), 3.6), layout="constrained")
    for axes, (workload, runs) in zip(figure.subplots(1, len(speeds), squeeze=False)[0], speeds.items(), strict=True):
        finished = _finished(runs)
        colours = ["#999999" if name.startswith(("stock", "Trainer", "SFT")) else "#1f6fb2" for name in finished]
        axes.barh(list(finished), [_speed(its) for its in finished.values()], color=colours)
        axes.set(title=workload, xlabel="tokens per second")
        axes.locator_params(axis="x", nbins=4)
        axes.invert_yaxis()
    figure.suptitle("accel_ext is in blue")
    figure.savefig(path, dpi=90)


def main() -> None:
    blocks: dict[str, list[str]] = {}
    for path in sorted(results.FOLDER.glob("*.json")):
        content = json.loads(path.read_text())
        versions = ", ".join(f"{name} {version}" for name, version in content["versions"].items())
        if speeds := content.get("speed"):
            _chart(speeds, DOCS / f"{path.stem}.png")
            blocks.setdefault("speed", []).append(
                f"### {content['hardware']}\n\n{versions}.\n\n![Speeds]({path.stem}.png)"
            )
            blocks["speed"] += [speed_table(name, runs, content["hardware"]) for name, runs in speeds.items()]
        for section in _TABLES:
            if rows := content.get(section):
                blocks.setdefault(section, []).append(table_of(rows, content["hardware"]))
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for section, parts in blocks.items():
        start, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
        before, _, after = re.split(f"({start}.*{end})", text, flags=re.DOTALL)
        text = "\n".join([before + start, "\n\n".join(parts), end + after])
    page.write_text(text)


if __name__ == "__main__":
    main()
