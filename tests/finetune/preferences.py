"""Preference pairs, and their loss through plain transformers."""

import torch

from tests.data.support import CLEAN_ROWS


def pairs(count, start=0):
    """Strings of many lengths. Each answer starts with a space, so no token spans the end of the prompt."""

    def words(row, first, length):
        return " ".join(CLEAN_ROWS[row % len(CLEAN_ROWS)].split()[first : first + length])

    return [
        {
            "prompt": words(i, 0, 2 + i % 3),
            "chosen": " " + words(i, 2, 1 + i * 7 % 5),
            "rejected": " no " + words(i + 5, 1, 1 + i * 3 % 4),
        }
        for i in range(start, start + count)
    ]


TRAIN, HELD_OUT = pairs(11), pairs(5, start=20)


def as_messages(pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": pair[name].strip()}] for name, role in roles.items()}


@torch.no_grad()
def reply_logprob(model, tokenizer, question, answer):
    prompt = tokenizer(f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n").input_ids
    ids = torch.tensor(prompt + tokenizer(f"{answer}<|end|>").input_ids)
    logprobs = model.eval()(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[len(prompt) - 1 :].sum().item()


def plain_loss(policy, reference, tokenizer, rows, beta=0.1):
    def reward(row, side):
        now, before = (reply_logprob(model, tokenizer, row["prompt"], row[side]) for model in (policy, reference))
        return beta * (now - before)

    margins = torch.tensor([reward(row, "chosen") - reward(row, "rejected") for row in rows])
    return -torch.nn.functional.logsigmoid(margins).mean().item()
