"""Tokenise while training, a window at a time, with nothing on disk."""

from collections.abc import Iterator

import numpy as np

from .corpus import Corpus
from .sources import Source
from .tally import Tally
from .tokenizing import Encoder, holds_chat

WINDOW_TOKENS = 2_000_000


def windows(source: Source, encoder: Encoder, tally: Tally) -> Iterator[Corpus]:
    """Yield the source in windows of about `WINDOW_TOKENS`. Every window of text but the last is whole blocks."""
    chat = holds_chat(source)
    parts: list[np.ndarray] = []
    size = 0
    for stored in encoder.encode(source, tally):
        parts.append(stored)
        size += len(stored)
        if size >= max(WINDOW_TOKENS, encoder.block_size):
            window, spare = _joined(parts, chat), 0 if chat else size % encoder.block_size
            yield window.split(len(window) - spare)[0]
            parts, size = [window.tokens[size - spare : size]] if spare else [], spare
    if size:
        yield _joined(parts, chat)


def _joined(parts: list[np.ndarray], chat: bool) -> Corpus:
    bounds = np.cumsum([0, *map(len, parts)])
    return Corpus(np.concatenate(parts), bounds if chat else bounds[[0, -1]], chat)
