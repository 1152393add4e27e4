"""Tokenise while training, a window at a time, with nothing on disk."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .cache import Corpus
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
            window = _joined(parts, chat)
            keep = size if chat else size - size % encoder.block_size
            yield Corpus(window.tokens[:keep], window.bounds)
            parts, size = [] if chat else [window.tokens[keep:]], size - keep
    if size:
        yield _joined(parts, chat)


def _joined(parts: list[np.ndarray], chat: bool) -> Corpus:
    return Corpus(np.concatenate(parts), np.cumsum([0, *map(len, parts)]) if chat else None)


def read_ahead(corpora: Iterator[Corpus]) -> Iterator[Corpus]:
    """Make the next window on a thread while this one is trained on."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        coming = pool.submit(next, corpora, None)
        while (corpus := coming.result()) is not None:
            coming = pool.submit(next, corpora, None)
            yield corpus
