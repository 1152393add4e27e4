import pytest
import torch

from accel_ext.finetune import Options
from accel_ext.finetune.export.exported_model import ExportedModel
from tests.finetune.support import save_model


@pytest.mark.parametrize("place", ["cpu", "cpu:0"])  # Accelerate gives the second to several CPU processes.
def test_a_block_takes_memory_only_while_it_runs(tmp_path, place):
    exported = ExportedModel(Options(), save_model(tmp_path / "model"), torch.device(place), None, ())
    with exported.loaded():
        before = [weight.untyped_storage().nbytes() for weight in exported.model.model.layers.parameters()]
        assert exported.model(torch.tensor([[1, 2]])).logits.any()
    assert set(before) == {weight.untyped_storage().nbytes() for weight in exported.model.parameters()} == {4}
