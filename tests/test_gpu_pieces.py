"""The pieces of `make gpu`, at tiny sizes on the CPU, so that no minute on a GPU is lost to a typing error."""

import json
import os

import psutil
import pytest

from benchmarks import speed
from benchmarks.contenders import CONTENDERS
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu.pieces import PIECES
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


# At tiny sizes, each of the others repeats one of these with another number, flag or recipe.
DISTINCT = ["recipe-fp16", "check-tests", "speed-chat: stock eager", "speed-chat: both", "memory"]


def test_the_pieces_run(run, capsys):
    status, pieces = run(*DISTINCT, "profile-chat", "--jobs", "2")
    assert status == 0, "\n".join(line for piece in pieces.values() for line in piece["log"])
    assert " skipped" in pieces.pop("check-tests")["log"][-1]
    assert all(piece["results"] for piece in pieces.values())
    assert pieces["profile-chat"]["results"]["ms without unpadding"] > 0
    assert "| capture |" in capsys.readouterr().out


def test_every_timed_piece_names_a_contender():
    assert {name.partition(": ")[2] for name in PIECES if name.startswith("speed")} <= CONTENDERS.keys()


def test_a_piece_that_crashes_or_hangs_is_reported_and_the_next_one_runs(run, tmp_path):
    faults = "a = ' '.join(sys.orig_argv)\nif ' memory ' in a: print('x' * 999, flush=True); os.abort()\n"
    faults += "if ' profile' in a: os.system('sleep 77')\nif ' recipe-' in a: os._exit(0)\n"
    (tmp_path / "sitecustomize.py").write_text("import os, sys\n" + faults)
    status, pieces = run("memory", "recipe-bf16", "profile-chat", "parity", "--seconds", "4", "--jobs", "1")
    assert status == 1 and "x" * 999 in pieces["memory"]["log"]
    assert not [child for child in psutil.Process().children(recursive=True) if "sleep" in child.name()]
    assert [piece["status"] for piece in pieces.values()] == ["failed", "passed", "out of time", "not started"]
    status, pieces = run("recipe-dpo")
    assert status == 0 and len(pieces) == 5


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
