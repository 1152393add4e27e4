"""Tokenise while training, a window at a time, with nothing on disk."""

from collections.abc import Iterator

import numpy as np

from accel_ext.data.sources import Source
from accel_ext.data.tally import Tally

from .corpus import Corpus
from .tokenizing import Encoder, holds_chat

WINDOW_TOKENS = 2_000_000


def windows(source: Source, encoder: Encoder, tally: Tally) -> Iterator[Corpus]:
    """Yield the source in windows of about `WINDOW_TOKENS`. Every window of text but the last is whole blocks."""
    chat = holds_chat(source)
    parts: list[np.ndarray] = []
    continues: list[bool] = []
    size = 0
    for group in encoder.groups(source, tally):
        parts += group
        continues += [index > 0 for index in range(len(group))]
        size += sum(map(len, group))
        if size >= max(WINDOW_TOKENS, encoder.block_size):
            window, spare = _joined(parts, continues, chat), 0 if chat else size % encoder.block_size
            yield window.split(len(window) - spare)[0]
            parts, continues, size = [window.tokens[size - spare : size]] if spare else [], [], spare
    if size:
        yield _joined(parts, continues, chat)


def _joined(parts: list[np.ndarray], continues: list[bool], chat: bool) -> Corpus:
    bounds = np.cumsum([0, *map(len, parts)])
    return Corpus(np.concatenate(parts), bounds if chat else bounds[[0, -1]], chat, np.array(continues, dtype=bool))
