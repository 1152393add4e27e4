"""The pieces of `make gpu`, at tiny sizes on the CPU, so that no minute on a GPU is lost to a typing error."""

import json
import os

import psutil
import pytest

from benchmarks import speed
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu.pieces import PIECES, Piece
from benchmarks.gpu.profiling import Span, summarise
from benchmarks.workloads import WORKLOADS, variant

pytestmark = pytest.mark.processes


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Three packages cannot be imported, as on a bare GPU machine."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(datasets=None, pyarrow=None, matplotlib=None)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setenv("OUT", str(tmp_path / "out"))

    def run(*arguments):
        status = gpu.main([*arguments, "--device", "cpu"])
        return status, json.loads((tmp_path / "out" / gpu.REPORT).read_text())["pieces"]

    return run


SAME_ON_CPU = ("speed-135m", "speed-gpt2", "speed-0.5b")


def test_the_pieces_on_full_rows_are_one_at_tiny_sizes(tmp_path):
    """So running the first runs them all."""
    fitted = (Piece("cpu", tmp_path, tmp_path).fitted(PIECES[name].keywords["name"]) for name in SAME_ON_CPU)
    assert len({WORKLOADS[name] for name in fitted}) == len({PIECES[name].func for name in SAME_ON_CPU}) == 1


@pytest.mark.parametrize("name", [name for name in PIECES if name not in SAME_ON_CPU[1:]])
def test_each_piece_runs(name, run):
    status, pieces = run(name)
    assert status == 0, "\n".join(pieces[name]["log"])
    assert pieces[name]["results"] or " skipped" in pieces[name]["log"][-1]


def test_a_piece_that_crashes_or_hangs_is_reported_and_the_next_one_runs(run, tmp_path):
    faults = "a = ' '.join(sys.orig_argv)\nif ' memory ' in a: print('x' * 999, flush=True); os.abort()\n"
    faults += "if ' profile ' in a: os.system('sleep 77')\nif ' recipe ' in a: os._exit(0)\n"
    (tmp_path / "sitecustomize.py").write_text("import os, sys\n" + faults)
    status, pieces = run("memory", "profile", "--seconds", "3")
    assert status == 1 and "x" * 999 in pieces["memory"]["log"]
    assert not [child for child in psutil.Process().children(recursive=True) if "sleep" in child.name()]
    status, pieces = run("recipe")
    assert status == 0 and [piece["status"] for piece in pieces.values()] == ["failed", "out of time", "passed"]


def test_a_contender_that_crashes_is_a_fault_with_its_whole_error():
    workload = variant("small-llama", precision="no such precision")
    runs = speed.compare(workload, ["stock eager"], 1, float("inf"))
    assert "Traceback" in runs["stock eager"][0]["error"] and "no such precision" in speed.faults(workload, runs)[0]


def test_padded_batches_count_real_tokens_alone():
    work = WORKLOADS[variant("qwen-0.5b-chat", device="cpu")]
    timed = work.batches()[work.warm_up :]
    assert 0.4 < work.timed_tokens() / sum(batch["input_ids"].numel() for batch in timed) < 0.55
    assert all((batch["labels"][batch["attention_mask"] == 0] == -100).all() for batch in timed)


def test_idle_time_leaves_out_kernels_that_overlap():
    found = summarise([Span(0, 3000, "a"), Span(1000, 2000, "b"), Span(7000, 8000, "c")], updates=2)
    assert (found["busy ms"], found["idle ms"], found["idle before"][0]) == (2.5, 2.0, ("c", 2.0))
