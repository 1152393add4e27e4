"""The CPU's attention over packed rows refuses what the GPU's kernels refuse, and `unpad` keeps to those rules."""

import random

import pytest
import torch

from accel_ext.causal_lm.attention import varlen
from accel_ext.causal_lm.attention.varlen import Segments, attend
from tests.causal_lm.unpadding.test_unpad import KINDS, assert_same_loss, batch_of
from tests.support import tiny_lm


def run(device, dtype=torch.float32, width=8, key_heads=2, longest=40, offsets=(0, 30, 40), index=torch.int32, step=1):
    query, key, value = (
        torch.randn(1, heads, 40, width * step, dtype=dtype, device=device, requires_grad=True)[..., ::step]
        for heads in (4, key_heads, key_heads)
    )
    segments = Segments(torch.tensor(offsets, dtype=index, device=device), torch.empty(longest), None, None)
    output = attend(query, key, value, segments, None, 0.0)
    return torch.autograd.grad(output.sum(), [query, key, value])


@pytest.mark.parametrize(
    "changes",
    [
        {"longest": 64},
        {"width": 6},
        {"key_heads": 3},
        {"index": torch.int64},
        {"dtype": torch.float16, "width": 12},
        {"dtype": torch.float16, "width": 264},
        {"dtype": torch.float16, "step": 2},
    ],
    ids=str,
)
def test_both_devices_refuse(changes, device):
    if device == "cuda" and "dtype" in changes and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("these are the flash kernel's rules")
    assert all(x.isfinite().all() for x in run(device, changes.get("dtype", torch.float32)))
    with pytest.raises(RuntimeError):
        run(device, **changes)


@pytest.mark.parametrize("changes", [{"longest": 16}, {"offsets": (0, 30, 39)}, {"offsets": (0, 30, 20, 40)}], ids=str)
def test_the_cpu_refuses_what_a_gpu_would_get_wrong(changes):
    with pytest.raises(RuntimeError, match="offsets must"):
        run("cpu", **changes)


@pytest.mark.parametrize("seed", range(24))
def test_the_layout_for_the_memory_efficient_kernel_keeps_the_rules(seed, monkeypatch):
    """A T4 takes it, and any card in fp32. One long example makes a power of two overshoot the row."""
    monkeypatch.setattr(varlen, "pays_for_the_longest", lambda *_: True)
    draws = random.Random(seed)
    lengths = [draws.randrange(33, 64), *draws.choices(range(3, 9), k=draws.randrange(1, 4))]
    unpadded = assert_same_loss(tiny_lm(initializer_range=0.1), batch_of(KINDS[seed % 5], seed, lengths=lengths))
    assert len(unpadded["segment_offsets"]) == 16


def test_the_kernels_trial_runs_in_inference_mode(device):
    with torch.inference_mode():
        assert varlen.works.__wrapped__(4, 2, 16, torch.float32, torch.device(device))
