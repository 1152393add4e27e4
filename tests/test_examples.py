"""Each script in examples/ runs on CPU, and shows what its docstring says."""

import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def load(name, folder=EXAMPLES):
    return runpy.run_path(str(folder / f"{name}.py"))


def test_every_example_has_a_test_and_is_in_the_readme():
    names, readme = [path.stem for path in EXAMPLES.glob("*.py")], (EXAMPLES.parent / "README.md").read_text()
    assert names and [n for n in names if f"test_{n}" not in globals() or f"(examples/{n}.py)" not in readme] == []


def test_stock_loop():
    model, losses = load("stock_loop")["main"]()
    assert losses[-1] < 0.7 * losses[0]
    assert model.model.norm.weight.dtype == torch.float32 and (model.model.norm.weight != 1).all()


def test_with_the_stock_import_that_loop_loses_updates(tmp_path):
    """A norm's weights start at 1, where bf16 is too coarse for an update of 1e-3."""
    source = (EXAMPLES / "stock_loop.py").read_text().replace("from accel_ext import", "from accelerate import")
    (tmp_path / "stock.py").write_text(source)
    model, _ = load("stock", tmp_path)["main"]()
    assert (model.model.norm.weight == 1).all()


def test_own_loss():
    step, outputs = load("own_loss")["main"]()
    assert outputs[0].metrics["accuracy"] < 0.5 and outputs[-1].metrics["accuracy"] > 0.85
    assert [output.updated for output in outputs] == [False, True] * 50
    assert step.stats.replays >= 95


def test_frozen_encoder():
    example = load("frozen_encoder")
    torch.manual_seed(0)
    untrained = example["Classifier"]()
    model, accuracy = example["main"]()
    assert accuracy > 0.85
    assert (model.encoder[0].weight.dtype, model.head.weight.dtype) == (torch.float16, torch.float32)
    assert torch.equal(model.encoder[0].weight, untrained.encoder[0].weight.half())


def test_token_budget():
    losses, window_sizes = load("token_budget")["main"]()
    assert losses[-1] < 0.3 * losses[0]
    assert len(set(window_sizes)) >= 3
