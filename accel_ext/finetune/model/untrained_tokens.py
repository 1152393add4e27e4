"""Find the special tokens that a run must teach its model to write, and that LoRA on a frozen head could not.

A base model has rows for a chat template's tokens, but has never been trained to write them. The rows may be zero,
copies of each other, or as random as trained ones, so the model itself is asked.
"""

import itertools
import math

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from accel_ext._swap import swapped
from accel_ext.data import Splits
from accel_ext.data.store.tokenizing import token_ids
from accel_ext.precision.layers.quantised import is_packed, without_repacking

_ROWS_SEARCHED, _TRIES, _CONTEXT = 512, 4, 256


def _occasions(data: Splits, tokens: set[int]) -> dict[int, list[np.ndarray]]:
    """For each token, a few short stretches of the data that it should follow."""
    found: dict[int, list[np.ndarray]] = {}
    for index in range(0, len(data.train), max(1, len(data.train) // _ROWS_SEARCHED)):
        for example in data.train[index]:
            for at in np.flatnonzero(np.isin(example[1:], list(tokens)))[:_TRIES] + 1:
                found.setdefault(int(example[at]), []).append(token_ids(example[max(0, at - _CONTEXT) : at]))
    return {token: sorted(stretches, key=len)[:_TRIES] for token, stretches in found.items()}


def _fits(model: PreTrainedModel, device: torch.device) -> bool:
    size = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
    return device.type == "cuda" and 1.2 * size < torch.cuda.mem_get_info(device)[0]


@torch.no_grad()
def untrained_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, data: Splits, stops: list[int], device: torch.device
) -> list[int]:
    """The added tokens among the labels that the model all but never expects where the data has them."""
    marks = {at for at, token in tokenizer.added_tokens_decoder.items() if token.special or str(token)[:1] in "<["}
    occasions = _occasions(data, ({*stops} | marks) & data.label_ids() - {tokenizer.unk_token_id})
    is_placed = model.device == device or any(map(is_packed, model.parameters()))
    moves = bool(occasions) and not is_placed and _fits(model, device)

    def is_expected(token: int, stretch: np.ndarray) -> bool:
        ids = torch.tensor(stretch, dtype=torch.long, device=model.device)
        logprobs = model(input_ids=ids[None], use_cache=False).logits[0, -1].float().log_softmax(dim=0)
        return bool(logprobs[token] > -math.log(len(logprobs)) / 2)  # halfway from a blind guess to certainty

    try:
        model.eval().to(device) if moves else model.eval()
        with swapped(without_repacking(model)):
            return sorted(token for token, found in occasions.items() if not any(is_expected(token, x) for x in found))
    finally:
        model.train().cpu() if moves else model.train()
