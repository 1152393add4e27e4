"""Build every kernel of the step for GPUs that are only described, and count what a step would launch and move.

python -m benchmarks.offline                    # everything
python -m benchmarks.offline --cards sm_75 --shapes smollm2 --no_counts

It needs the CUDA build of torch and a C compiler, and no GPU. Nothing is computed or timed, so all results are counts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from .. import report, results
from ..workloads import WORKLOADS, variant
from .cards import CARDS, build_runtime, environment
from .recipes import RECIPES

SHAPES = {"smollm2": "smollm2-bf16", "gpt2": "gpt2", "qwen-0.5b": "qwen-0.5b"}
_SMALL = {"layers": 2, "updates": 2, "rows": 2, "on_host": True}  # on the device, a batch would read as zeros
_CHAT = {"chat": True, "rows": 8, "tokens": 512, "updates": 16}
COUNTED_ON = "sm_90"
COUNTED = {"stock torch.compile": "stock compiled", "accel_ext": "compile"}


class Case(NamedTuple):
    card: str
    label: str
    workload: str
    contender: str


def builds(card: str, shape: str) -> Iterator[Case]:
    """Two blocks are enough, since all blocks share their kernels."""
    for precision in CARDS[card].precisions:
        ways: dict[str, tuple[str, dict[str, Any]]] = {
            "fp32 masters": ("both", {}),
            "compact masters, packed": ("both, compact", {"packed": True}),
            "padded chat": ("both", _CHAT),
        }
        if shape == "smollm2":
            ways["LoRA"] = "both", {"lora": True}
            ways["compact masters, 8-bit moments"] = "both, int8", {}
        if shape == "smollm2" and precision == CARDS[card].precisions[0]:
            ways |= {name: (name, _CHAT) for name in (*RECIPES, "our Trainer", "our SFTTrainer, defaults")}
        for way, (contender, changes) in ways.items():
            workload = variant(SHAPES[shape], precision=precision, **_SMALL | changes)
            yield Case(card, f"{shape}, {precision}, {way}", workload, contender)


def run(case: Case, runtime: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.offline.case", case.workload, case.contender]
    done = subprocess.run(command, env=environment(CARDS[case.card], runtime), capture_output=True, text=True)
    found = (
        json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else {"faults": done.stderr.splitlines()[-40:]}
    )
    verdict = "\n".join(["FAILED", *found["faults"]]) if found["faults"] else f"{found['built']} Triton kernels built"
    print(f"{case.card}, {case.label}: {verdict}", flush=True)
    return found


def as_row(found: dict[str, Any]) -> dict[str, Any]:
    sizes = {"in products": "products", "in attention": "attention", "elsewhere": "other"}
    moved = {f"GB moved {place}": round(found[key] / 1e9, 1) for place, key in sizes.items()}
    return {"kernels launched": found["launches"], **moved, "attention kernel": found["kernel"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cards", nargs="*", choices=CARDS, default=list(CARDS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--only", default="", help="build only the cases whose name has this text, such as recipe")
    parser.add_argument("--no_counts", action="store_true", help="only build; counting compiles whole stock models")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    args = parser.parse_args()
    cases = [case for card in args.cards for shape in args.shapes for case in builds(card, shape)]
    cases = [case for case in cases if args.only in case.label]
    counted = [
        Case(COUNTED_ON, f"{shape}, {work.rows} x {work.tokens}, {name}", variant(SHAPES[shape], updates=1), contender)
        for shape in ([] if args.no_counts else args.shapes)
        for work in [WORKLOADS[SHAPES[shape]]]
        for name, contender in COUNTED.items()
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        runtime = build_runtime(Path(folder))
        found = dict(zip(cases + counted, pool.map(lambda case: run(case, runtime), cases + counted), strict=True))
    hardware = f"a described {CARDS[COUNTED_ON].name}"
    if rows := {case.label: as_row(found[case]) for case in counted if not found[case]["faults"]}:
        print(f"\nCounts for one update in bf16. They are not measurements.\n\n{report.table_of(rows, hardware)}")
        for label, row in rows.items():
            results.record_for(hardware, args.output, "counts", label, row)
    failed = sum(bool(result["faults"]) for result in found.values())
    sys.exit(f"{failed} of {len(found)} cases failed." if failed else 0)


if __name__ == "__main__":
    main()
