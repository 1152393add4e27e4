import pytest
import torch

from accel_ext.causal_lm.rewards.loss import LOSS_TYPES, grpo_loss, row_scales
from accel_ext.fast_paths import FastPath
from tests.support import MODES, accelerator_on, assert_same, plain_loop, tiny_lm

LENGTHS, PROMPT, MOST = torch.tensor([3, 9, 1, 6]), 40, 12


def group(seed):
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 128, (4, PROMPT + 9), generator=random)
    ids[:, :PROMPT], columns = ids[:1, :PROMPT].clone(), torch.arange(PROMPT + 9)
    real = columns < PROMPT + LENGTHS[:, None]
    counted = real & (columns >= PROMPT)
    scores = {
        name: (torch.randn(ids.shape, generator=random) * 0.3 - 5) * counted
        for name in ("old_logprobs", "reference_logprobs")
    }
    batch = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~counted, -100)}
    return batch | scores | {"advantages": torch.tensor([1.0, -0.5, 0.3, -0.8])}


def oracle(kind):
    def loss(model, batch):
        sums = []
        for ids, length, advantage, old, reference in zip(
            batch["input_ids"],
            LENGTHS,
            batch["advantages"],
            batch["old_logprobs"],
            batch["reference_logprobs"],
            strict=True,
        ):
            own = slice(PROMPT, PROMPT + length)
            logits = model(ids[None, : own.stop - 1]).logits[0, PROMPT - 1 :] / 0.7
            new = logits.log_softmax(dim=1)[range(length), ids[own]]
            ratio, gap = (new - old[own]).exp(), reference[own] - new
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.3) * advantage)
            sums.append((0.1 * (gap.exp() - gap - 1) * ratio - gain).sum())
        sums = torch.stack(sums)
        return {"dapo": sums.sum() / LENGTHS.sum(), "grpo": (sums / LENGTHS).mean(), "dr_grpo": sums.mean() / MOST}[
            kind
        ]

    return loss


@pytest.mark.parametrize(
    ("kind", "family", "mode"),
    list(zip(LOSS_TYPES, ("llama", "gemma2", "gpt2"), ("both", "eager", "capture"), strict=True)),
)
def test_the_gradient_is_the_oracles_and_the_prompt_runs_once(kind, family, mode, device):
    reference, model, accelerator = tiny_lm(family).to(device), tiny_lm(family), accelerator_on(device)
    batches = [{name: x.to(device) for name, x in group(seed).items()} for seed in range(5)]
    losses, _ = plain_loop(oracle(kind), reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = accelerator.make_step(grpo_loss(0.1, 0.7, 0.2, 0.3), *prepared, **MODES[mode])
    outputs = [step(batch | {"scales": row_scales(kind, LENGTHS, 4, 19, MOST)}) for batch in batches]
    assert [output.loss.item() for output in outputs] == pytest.approx(losses, abs=1e-5)
    assert_same(model, reference, 1e-5)
    assert sum(output.metrics["clipped_low"].sum() + output.metrics["clipped_high"].sum() for output in outputs) > 0
    assert step.last_check.status == "passed"
    assert (FastPath.SHARED_PREFIXES in step._guard.selection.used) == (family != "gemma2")  # It keeps its rows.
    assert (step.stats.replays > 0) == MODES[mode]["capture"]
