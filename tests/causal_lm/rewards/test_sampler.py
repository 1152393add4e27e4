import pytest
import torch

from accel_ext.causal_lm.rewards.sampler import Sampler
from tests.quantised import with_lora
from tests.support import tiny_lm

PROMPTS = [[5, 9, 17, 33, 8], [5, 9, 17, 33, 8], [40, 3], [7, 7, 90, 4, 11, 60, 21], [12], [99, 100, 3]]
STOPS = list(range(0, 128, 9))
MODELS = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0.5},
    "mistral": {"sliding_window": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def draws(rows, tokens, seed=0):
    return torch.rand(rows, tokens, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("family", MODELS)
def test_greedy_samples_are_those_of_generate(family, capture, device):
    model = with_lora(tiny_lm(family, initializer_range=0.3, **MODELS[family])).to(device)
    sampler = Sampler(model, STOPS, temperature=0, capture=capture)
    found = sampler.sample(PROMPTS, draws(len(PROMPTS), 20))
    assert model.training and len(set(map(len, found))) > 1
    for prompt, completion in zip(PROMPTS, found, strict=True):
        ids = torch.tensor([prompt], device=device)
        whole = model.eval().generate(
            input_ids=ids, max_new_tokens=20, do_sample=False, eos_token_id=STOPS, pad_token_id=0
        )
        assert completion == whole[0, len(prompt) :].tolist()
    assert (sampler.replays > 0) == (capture and family in ("llama", "gpt2")), sampler.why_not_replayed


def test_samples_follow_the_models_distribution_at_the_temperature_and_not_its_generation_config():
    model = tiny_lm(initializer_range=0.3)
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1)
    evenly = (torch.arange(2000, dtype=torch.float64)[:, None] + 0.5) / 2000
    found = torch.tensor(Sampler(model, [], temperature=1.5).sample(PROMPTS[:1] * 2000, evenly))
    expected = (model(torch.tensor(PROMPTS[:1])).logits[0, -1] / 1.5).softmax(dim=0)
    torch.testing.assert_close(found[:, 0].bincount(minlength=128) / 2000, expected, rtol=0, atol=1e-3)


def test_a_prompt_runs_once_finished_samples_leave_and_each_depends_only_on_its_own_draws():
    model, shapes, prompts, random = tiny_lm(initializer_range=0.3), [], PROMPTS[:1] * 8, draws(8, 16)
    sampler = Sampler(model, STOPS, capture=False)
    alone = [sampler.sample(prompts[:1], row[None])[0] for row in random]
    model.lm_head.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[:2]))
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[:2]))
    assert sampler.sample(prompts, random) == alone
    assert shapes[:2] == [(1, 5), (1, 1)] and sum(rows for rows, _ in shapes[2::2]) == sum(map(len, alone)) - 8


def test_a_replay_that_is_wrong_is_noticed(monkeypatch):
    model, random = tiny_lm(initializer_range=0.3), draws(len(PROMPTS), 8)
    expected = Sampler(model, [], capture=False).sample(PROMPTS, random)
    monkeypatch.setattr("accel_ext.capture.backends.tape.Tape.record", lambda _, step: ((x := step()).clone, x))
    sampler = Sampler(model, [], capture=True)
    assert sampler.sample(PROMPTS, random) == expected and "a replay gave other" in sampler.why_not_replayed
