"""An unpadded batch has the loss and the gradients that the model itself gives for the padded one."""

import itertools

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from accel_ext import WeightedLoss
from accel_ext.capture.inputs import layout_of
from accel_ext.causal_lm import (
    causal_lm_loss,
    enable_activation_checkpointing,
    sequence_logprobs,
    token_logprobs,
    unpad,
)
from accel_ext.causal_lm.attention import varlen
from accel_ext.causal_lm.plan.memory import LiveBytes
from benchmarks.workloads import WORKLOADS, variant
from tests.causal_lm.test_loss import FAMILIES, loss_and_gradients, model_of
from tests.support import MODES, VOCABULARY, accelerator_on, assert_same, own_loss, plain_loop, tiny_lm

pytestmark = pytest.mark.filterwarnings("error:causal_lm_loss falls back", "error:Batches keep their padding")
KINDS = ["right", "left", "left, first token labelled", "both sides, with positions", "flattened", "no mask"]
CARRY_STATE = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
}


def batch_of(kind, seed=0, device="cpu", lengths=None):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.tensor(lengths or [*torch.randint(3, 20, (3,), generator=generator).tolist(), 29])
    ids = torch.randint(3, VOCABULARY, (len(lengths), int(lengths.max())), generator=generator)
    spare = ids.shape[1] - lengths
    first = spare if kind.startswith("left") else spare // 2 if kind.startswith("both") else 0 * spare
    positions = torch.arange(ids.shape[1]) - first[:, None]
    real = (positions >= 0) & (positions < lengths[:, None])
    labelled = real if kind.endswith("labelled") or kind == "right" else real & (positions > lengths[:, None] // 3)
    batch = {"input_ids": ids * real, "labels": ids.masked_fill(~labelled, -100), "attention_mask": real.long()}
    if kind in ("no mask", "flattened"):
        del batch["attention_mask"]
    if kind.endswith("positions") or kind == "flattened":
        batch["position_ids"] = positions.masked_fill(~real, 1)
    if kind == "flattened":
        batch = {name: values[real][None] for name, values in batch.items()}
    return {name: values.to(device) for name, values in batch.items()}


def inner_of(batch):
    """The batch that the model runs on."""
    return layout.inner if (layout := layout_of(batch)) else batch


def assert_same_loss(model, batch):
    theirs = loss_and_gradients(model, lambda: own_loss(model, batch))
    unpadded = unpad(model, batch)
    assert_same(loss_and_gradients(model, lambda: causal_lm_loss(model, unpadded).loss), theirs, 1e-5)
    assert causal_lm_loss(model, unpadded).weight == (batch["labels"][:, 1:] != -100).sum()
    return inner_of(unpadded)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_equals_the_padded_batch(family, kind, device):
    model, batch = model_of(family, device, initializer_range=0.1), batch_of(kind, len(family), device)
    unpadded = assert_same_loss(model, batch)
    # Gemma 2's softcap needs its own attention, and in "no mask" a router's loss counts the padding.
    if family != "gemma2" and not (kind == "no mask" and (family == "mixtral" or device == "cuda")):
        assert len(unpadded["input_ids"]) == 1 and "segment_offsets" in unpadded


@pytest.mark.parametrize("kind", KINDS[:4])
def test_positions_that_count_real_tokens(kind):
    config = transformers.OPTConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        ffn_dim=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        dropout=0.0,
        init_std=0.1,
    )
    assert_same_loss(transformers.OPTForCausalLM(config), batch_of(kind))


@pytest.mark.parametrize(
    ("family", "kind"),
    [("eager", "right"), ("eager", "no mask"), *itertools.product([*CARRY_STATE, "eager"], KINDS[1:3])],
)
def test_models_that_cannot_be_joined_keep_their_rows(family, kind):
    model = tiny_lm(attn_implementation="eager") if family == "eager" else tiny_lm(family, **CARRY_STATE[family])
    rows, tokens = assert_same_loss(model, batch_of(kind))["input_ids"].shape
    assert (rows, tokens) == (4, 29 if family == "eager" and kind.endswith("labelled") else 32)


@pytest.mark.parametrize("seed", range(40))
def test_any_mask_and_any_labels(seed):
    """Holes, labels on padding, a row of padding alone, and a batch with no label at all."""
    generator = torch.Generator().manual_seed(seed)
    model, batch = (
        model_of(["gpt2", "mistral", "mixtral"][seed % 3], initializer_range=0.1),
        batch_of(KINDS[seed % 4], seed),
    )

    def at_random(share):
        return torch.rand(batch["labels"].shape, generator=generator) < share

    batch["attention_mask"] *= ~at_random([0, 0.1][seed // 4 % 2])
    batch["labels"] = batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"] = torch.where(at_random([0, 0.01, 0.5][seed // 8 % 3]), batch["input_ids"], batch["labels"])
    if seed % 5 == 0:
        batch["attention_mask"][1], batch["labels"][1] = 0, -100
    assert_same_loss(model, batch)
    batch["labels"] = torch.full_like(batch["labels"], -100)
    empty = causal_lm_loss(model, unpad(model, batch))
    assert empty.weight == 0 and empty.loss.isfinite()


def test_frequencies_that_depend_on_the_padded_length_are_kept():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, batch = tiny_lm(max_position_embeddings=16, rope_parameters=rope), batch_of("right")
    batch["attention_mask"][:, 20:], batch["labels"][:, 20:] = 0, -100
    assert assert_same_loss(model, batch)["input_ids"].shape == (4, 29)


def test_a_stock_flattening_collator_with_its_integers():
    rows = [{"input_ids": list(range(3, 3 + n))} for n in (9, 4, 14)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    assert all(isinstance(value, torch.Tensor) for value in assert_same_loss(tiny_lm(), batch).values())


def test_with_checkpointing_and_no_step_and_with_an_adapted_head():
    model = peft.get_peft_model(
        tiny_lm(), peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    )
    enable_activation_checkpointing(model)
    assert_same_loss(model, batch_of("left, first token labelled"))


def test_a_label_added_afterwards_counts():
    model = tiny_lm()
    batch = unpad(model, batch_of("left"))
    batch["labels"].copy_(batch["input_ids"])
    assert_same(causal_lm_loss(model, batch).loss, own_loss(model, batch), 1e-5)


def test_the_kernel_equals_a_dense_mask(device):
    for dtype in (torch.float32, torch.float16):
        assert varlen.disagreement(6, 2, 16, dtype, torch.device(device)) is None


def test_attention_dropout_on_cpu_has_the_right_mean_and_the_gradient_of_its_own_draw():
    query, key, value = (torch.randn(1, heads, 12, 8, requires_grad=True) for heads in (4, 2, 2))
    segments = varlen.Segments(torch.tensor([0, 5, 12, 12], dtype=torch.int32), torch.empty(12), None, 4)

    def attend(*inputs, dropout=0.3, seed=0):
        torch.manual_seed(seed)
        return varlen.attend(*inputs, segments, None, dropout)

    mean = torch.stack([attend(query, key, value, seed=seed) for seed in range(600)]).mean(dim=0)
    assert (mean - attend(query, key, value, dropout=0.0)).abs().mean() < 0.02
    upstream, inputs = torch.randn(1, 12, 4, 8), [query, key, value]
    for index, gradient in enumerate(torch.autograd.grad(attend(*inputs), inputs, upstream)):
        move = 1e-2 * torch.randn_like(gradient)
        ends = (attend(*(x + sign * move if i == index else x for i, x in enumerate(inputs))) for sign in (1, -1))
        assert ((next(ends) - next(ends)) * upstream).sum().item() / 2 == pytest.approx(
            (gradient * move).sum().item(), rel=0.01, abs=1e-4
        )


def logprobs_from_logits(model, batch):
    logits, labels = model(**batch, use_cache=False).logits[:, :-1].float(), batch["labels"][:, 1:]
    return torch.nn.functional.pad(-torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none"), (1, 0))


@pytest.mark.parametrize("unpadded", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, "adapted head"])
def test_logprobs_equal_those_of_the_models_own_logits(family, unpadded, device):
    model, batch = model_of(family if family in FAMILIES else "qwen2", device), batch_of("left", device=device)
    if family not in FAMILIES:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False))
    weights, advantages = torch.rand(4, 29, device=device) / 29, torch.randn(4, device=device) / 29
    given = {**batch, "weights": weights, "advantages": advantages}
    given = unpad(model, given) if unpadded else given

    def theirs():
        values = logprobs_from_logits(model, batch)
        return (values * weights).sum() + values.sum(dim=1) @ advantages

    def ours():
        return (token_logprobs(model, given) * given["weights"]).sum() + sequence_logprobs(model, given) @ given[
            "advantages"
        ]

    assert_same(loss_and_gradients(model, ours), loss_and_gradients(model, theirs), 1e-5)
    assert token_logprobs(model, given).shape == given["labels"].shape


@pytest.mark.parametrize("kind", ["right", "flattened", "no mask"])
def test_each_example_keeps_its_place(kind):
    model, lengths = tiny_lm(), [7, 2, 29, 1, 12]
    rows = batch_of("right" if kind == "right" else "no mask", lengths=lengths)
    expected, batch = logprobs_from_logits(model, rows).sum(dim=1), batch_of(kind, lengths=lengths)
    for given in (batch, unpad(model, batch)):
        assert_same(sequence_logprobs(model, given), expected, 1e-5)


def test_logprobs_never_hold_all_the_logits():
    model, batch = tiny_lm(vocab_size=8192), batch_of("right", lengths=[64] * 8)
    with LiveBytes() as live:
        token_logprobs(model, batch).sum().backward()
    assert live.largest <= 8 * 64 * 8192 * 4 / 4


def make_step(model, mode, loss_fn=causal_lm_loss, device="cpu", prepare_batch=None, **options):
    accelerator = accelerator_on(device, **options)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    return accelerator.make_step(loss_fn, model, optimizer, prepare_batch=prepare_batch, **MODES[mode])


def ragged_batches(count, device="cpu", kind="right"):
    lengths = torch.randint(2, 60, (count, 4), generator=torch.Generator().manual_seed(0)).tolist()
    return [batch_of(kind, seed, device, row) for seed, row in enumerate(lengths)]


def from_logprobs(model, batch):
    count = (batch["labels"][:, 1:] != -100).sum()
    return WeightedLoss(-sequence_logprobs(model, batch).sum() / count, count)


@pytest.mark.parametrize(
    ("family", "mode", "loss_fn", "inductor"),
    [
        ("gpt2", "capture", causal_lm_loss, False),
        ("lfm2", "both", causal_lm_loss, False),
        ("mistral", "both", from_logprobs, False),
        ("llama", "both", causal_lm_loss, True),
    ],
)
def test_a_new_size_costs_a_capture_and_no_compile(family, mode, loss_fn, inductor, device):
    options = (FAMILIES | CARRY_STATE)[family]
    reference, model, batches = (
        tiny_lm(family, **options).to(device),
        tiny_lm(family, **options),
        ragged_batches(30, device),
    )
    losses, _ = plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    if family in ("mistral", "lfm2"):
        enable_activation_checkpointing(model)
    step = make_step(model, mode, loss_fn, device, None if loss_fn is causal_lm_loss else unpad, inductor=inductor)
    ours, compiles = [step(batches[0]).loss.item()], step.stats.compiles
    ours += [step(batch).loss.item() for batch in batches[1:]]
    assert ours == pytest.approx(losses, rel=1e-5) and step.stats.compiles == compiles, step.explain()
    assert_same(model, reference, 1e-5)
    assert step.stats.captures > 4 and step.stats.replays >= 22


def test_a_loss_that_calls_the_model_itself_gets_the_padded_batch():
    reference, model, batches = tiny_lm(), tiny_lm(), ragged_batches(4)
    plain_loop(own_loss, reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    step = make_step(model, "capture", lambda model, batch: model(**batch).loss, prepare_batch=unpad)
    for batch in batches:
        step(batch)
    assert_same(model, reference, 1e-5)


def test_captured_equals_uncaptured_with_dropout(sizes_of_graphs):
    results = []
    for mode in ("eager", "capture"):
        step = make_step(model := tiny_lm("gpt2", attn_pdrop=0.2, resid_pdrop=0.1), mode, gradient_accumulation_steps=3)
        results.append(([step(batch).loss for batch in ragged_batches(24, kind="left")], model.state_dict()))
    assert_same(*results)


def test_chat_batches_replay_and_halve_the_products():
    batches = WORKLOADS[variant("qwen-0.5b-chat", device="cpu", tokens=256, updates=134)].batches()
    step = make_step(tiny_lm(vocab_size=256, num_hidden_layers=1, max_position_embeddings=256), "capture")
    for batch in batches:
        step(batch)
    assert step.stats.replays >= 0.9 * len(batches) and "past the cap" not in step.explain()

    model = tiny_lm(vocab_size=256, max_position_embeddings=256)
    unpad(model, batches[0])  # the probe is not part of a step
    with FlopCounterMode(display=False) as ours:
        [causal_lm_loss(model, unpad(model, batch)).loss.backward() for batch in batches[:20]]
    with FlopCounterMode(display=False) as theirs:
        [own_loss(model, batch).backward() for batch in batches[:20]]
    assert ours.get_total_flops() <= 0.5 * theirs.get_total_flops()


def test_evaluation_is_compiled_and_unpadded_and_leaves_the_graphs():
    batches, seen = ragged_batches(12), []
    step = make_step(model := tiny_lm(attention_dropout=0.1), "both")
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    for batch in batches:
        step(batch)
    model.eval()
    before = step.stats.compiles
    results = [step.evaluate(batch).loss for batch in batches]
    assert seen[-1] == 1 and before < step.stats.compiles <= before + 3
    assert_same(results, [own_loss(model, batch) for batch in batches], 1e-5)
    model.train()
    step(batches[-1])
    assert "Warmed up again" not in step.explain()
