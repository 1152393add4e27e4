import gc

import pytest
import torch

from tests import compiling
from tests.support import reset_accelerate

gc.set_threshold(10_000)  # tracing makes so many objects that the default of 700 slows it


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Accelerate collects garbage at each `free_memory`, and would walk all that was imported or compiled before."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its state in singletons."""
    reset_accelerate()
    torch.manual_seed(0)
    # Accelerate turns TF32 on for a compiled run on a GPU, and a later test in fp32 would miss its tolerance.
    tf32 = torch.backends.cuda.matmul.allow_tf32
    yield
    torch.backends.cuda.matmul.allow_tf32 = tf32
    reset_accelerate()


@pytest.fixture(autouse=True)
def quick_compiles(request, monkeypatch):
    compiling.reuse_traced_graphs(monkeypatch)
    if not request.node.get_closest_marker("traces_updates"):
        compiling.run_updates_as_dynamo_graphs(monkeypatch)


@pytest.fixture
def sizes_of_graphs(monkeypatch):
    """An uncaptured step gets a captured one's filler, so that the two can be compared bit for bit."""
    monkeypatch.setattr("accel_ext.step.step.Step._has_few_sizes", True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Tests that take this run on CUDA too, when there is one."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param
