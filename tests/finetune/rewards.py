"""Prompts and reward functions for the GRPO recipe."""

import asyncio
import math

PROMPTS = [{"prompt": [{"role": "user", "content": f"Say something, {index}."}], "limit": 64} for index in range(24)]


def low_tokens(completion_ids, limit, prompts, completions, **_):
    assert prompts[0][0]["role"] == "user" and completions[0][0]["role"] == "assistant"
    return [sum(token < most for token in ids) / len(ids) for ids, most in zip(completion_ids, limit, strict=True)]


LOOPS = set()


async def seldom(prompts, log_metric, trainer_state, **_):
    LOOPS.add(asyncio.get_running_loop())
    assert len(LOOPS) == 1, "a client that was made in one loop does not work in the next"
    log_metric("asked", 1)
    if trainer_state.global_step:
        log_metric("only later", 1)
    return [0.5 if "1" in prompt[0]["content"] else None for prompt in prompts]


def constant(prompts, **_):
    return [1] * len(prompts)


def failing_with(fault):
    def reward(prompts, trainer_state, completion_ids, **_):
        if trainer_state.global_step == 2:
            return fault(prompts)
        return [ids[0] for ids in completion_ids]

    return reward


raises = failing_with(lambda prompts: 1 / 0)
gives_nan = failing_with(lambda prompts: [math.nan] * len(prompts))
gives_text = failing_with(lambda prompts: ["1"] * len(prompts))
gives_too_few = failing_with(lambda prompts: [1.0])
