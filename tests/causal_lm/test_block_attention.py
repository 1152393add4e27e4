"""Packed documents and sliding windows without a dense mask.

Flex attention has no backward on CPU. So there these tests check the mask, Inductor's forward kernel, and a whole step
through torch's reference implementation. Only the CUDA tests run the kernels that training uses.
"""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import flex_attention as flex

from accel_ext.causal_lm import block_attention, causal_lm_loss, enable_activation_checkpointing
from accel_ext.causal_lm.block_attention import BLOCK, attend, block_mask, dense_mask, first_keys
from tests.support import MODES, accelerator_on, own_loss, plain_loop, tiny_lm, token_batches

pytestmark = pytest.mark.filterwarnings("error:Attention uses a dense mask")


def random_documents(seed, tokens, rows=2):
    generator = torch.Generator().manual_seed(seed)
    starts = torch.rand(rows, tokens, generator=generator) < [0.0, 0.002, 0.01, 0.3][seed % 4]
    starts[0, BLOCK + seed % 3 - 1] = True  # on a block's edge, and either side of it
    return starts.cumsum(1)


def visible_pairs(documents, window):
    distance = torch.arange(documents.shape[1])[:, None] - torch.arange(documents.shape[1])
    return (documents[:, :, None] == documents[:, None, :]) & (distance >= 0) & (distance < (window or 10**9))


def blocks_in(counts, indices):
    return [sorted(row[:n].tolist()) for n, row in zip(counts.flatten(), indices.flatten(0, -2), strict=True)]


@pytest.mark.parametrize("window", [None, 1, BLOCK, BLOCK + 1, 300])
def test_mask_equals_the_one_that_torch_builds_from_every_pair(window):
    for seed in range(12):
        documents = random_documents(seed, 5 * BLOCK)
        pairs, ours = visible_pairs(documents, window), block_mask(first_keys(documents, window))
        theirs = flex.create_block_mask(lambda b, h, q, k: pairs[b, q, k], 2, None, *pairs.shape[1:], "cpu")  # noqa: B023
        assert torch.equal(dense_mask(ours)[:, 0], pairs)
        for name in ("kv", "full_kv", "q", "full_q"):
            lists = [[getattr(mask, f"{name}_{part}") for part in ("num_blocks", "indices")] for mask in (ours, theirs)]
            assert blocks_in(*lists[0]) == blocks_in(*lists[1])
            assert [(x.shape, x.stride(-1), x.dtype) for x in lists[0]] == [(x.shape, 1, x.dtype) for x in lists[1]]


def test_inductors_forward_kernel_equals_a_dense_mask(device):
    documents = random_documents(2, 3 * BLOCK)
    query, key, value = (torch.randn(2, heads, 3 * BLOCK, 16, device=device) for heads in (6, 2, 2))
    mask = block_mask(first_keys(documents.to(device), 200))
    pairs = visible_pairs(documents, 200)[:, None].to(device)
    expected = F.scaled_dot_product_attention(query, key, value, pairs, scale=0.3, enable_gqa=True)
    output, code = run_and_get_code(torch.compile(attend, dynamic=False), query, key, value, mask, 0.3)
    assert "flex_attention" in code[0] and "bmm(" not in code[0]
    torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def block_masks(monkeypatch, device):
    """The block masks that were built. On CPU, torch's reference implementation stands in for the kernel."""
    if device == "cpu":
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
        monkeypatch.setattr(block_attention, "_DEVICES", ("cpu",))
        monkeypatch.setattr(block_attention, "_BACKENDS", ("aot_eager",))
    built = []
    monkeypatch.setattr(block_attention, "block_mask", lambda first: built.append(block_mask(first)) or built[-1])
    return built


def packed_batches(count, device, tokens=2 * BLOCK):
    batches = token_batches(count, 2, tokens, device)
    for seed, batch in enumerate(batches, 1):
        positions = torch.arange(tokens) - first_keys(random_documents(seed, tokens), None)
        batch["position_ids"] = positions.to(device)
        batch["labels"][batch["position_ids"] == 0] = -100
    return batches


def train_beside_a_plain_loop(family, overrides, batches, device, mode="compile", checkpointing=False):
    options = {"max_position_embeddings": 512, "head_dim": 16, "initializer_range": 0.2} | overrides
    reference, model = tiny_lm(family, **options).to(device), tiny_lm(family, **options)
    torch.manual_seed(0)
    losses, norms = plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches, None, "fp16")
    if checkpointing:
        enable_activation_checkpointing(model)
    accelerator = accelerator_on(device, "fp16", inductor=device == "cuda")
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, prepare_batch=lambda _, batch: batch, **MODES[mode])
    torch.manual_seed(0)
    outputs = [step(batch) for batch in batches]
    assert [out.loss.item() for out in outputs] == pytest.approx(losses, rel=1e-3)
    assert [out.grad_norm.item() for out in outputs] == pytest.approx(norms, rel=5e-3)
    assert model.config._attn_implementation == "sdpa"
    return step


@pytest.mark.parametrize(
    ("family", "overrides", "mode", "checkpointing"),
    [
        ("llama", {}, "both", False),
        ("qwen2", {}, "compile", True),
        ("gemma3_text", {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]}, "both", False),
    ],
)
def test_packed_step_equals_a_plain_loop(family, overrides, mode, checkpointing, device, block_masks):
    mode = mode if device == "cuda" else "compile"  # the tape cannot record the reference implementation
    step = train_beside_a_plain_loop(family, overrides, packed_batches(4, device), device, mode, checkpointing)
    assert len(block_masks) > 3 and "Graph break" not in step.explain()
    assert family == "gemma3_text" or "Recompile" not in step.explain()


def test_sliding_window_without_packing(device, block_masks):
    train_beside_a_plain_loop("mistral", {"sliding_window": 50}, token_batches(2, 2, 2 * BLOCK, device), device)
    assert len(block_masks) == 5  # the trial's, the check's two, and one for each batch


def test_dropout_and_other_shapes_keep_the_dense_mask(device, block_masks):
    train_beside_a_plain_loop("llama", {"attention_dropout": 0.1}, packed_batches(1, device), device)
    assert not block_masks
    batches = [packed_batches(1, device, tokens)[0] for tokens in (2 * BLOCK, 3 * BLOCK, 200, 2 * BLOCK)]
    train_beside_a_plain_loop("llama", {}, batches, device)
    assert [mask.shape[-1] for mask in block_masks] == [2 * BLOCK] * 5


def test_the_kernel_gets_fixed_sizes_after_other_shapes():
    sizes = []

    def backend(graph, _):
        calls = [node for node in graph.graph.nodes if node.target is block_attention._flex]
        sizes.extend(size for call in calls for size in call.meta["example_value"].shape)
        return graph.forward

    compiled = torch.compile(lambda x, mask: x * 2 if mask is None else attend(x, x, x, mask, None), backend=backend)
    compiled(torch.ones(3, 2, 200, 16), None)
    compiled(torch.ones(2, 2, 2 * BLOCK, 16), block_mask(first_keys(random_documents(0, 2 * BLOCK), None)))
    assert len(sizes) == 4 and all(type(size) is int or size.node.expr.is_number for size in sizes)


def test_a_kernel_that_fails_its_trial_is_not_used(device, block_masks, monkeypatch):
    monkeypatch.setattr(block_attention, "attend", lambda *arguments: attend(*arguments) * 1.1)
    with pytest.warns(UserWarning, match="dense mask.*differs"):
        train_beside_a_plain_loop("llama", {}, packed_batches(2, device), device)
    assert len(block_masks) == 1
