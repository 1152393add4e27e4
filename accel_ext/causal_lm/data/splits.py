"""The training rows and the held-out rows of a run."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .cache import Corpus, Tokenized, default_cache_dir, tokenize_once
from .errors import DataError
from .packing import Row, Rows
from .sources import Source
from .streaming import read_ahead, windows
from .tally import Tally
from .tokenizing import Encoder, holds_chat

MIN_TOKENS = 16  # On either side of a split of plain text.


class Splits:
    """Tokenised data. With no `validation` source, the first `held_out_percent` of `train` is held out.

    When streaming, only the first window of each source is read here, and the held-out rows come from it.
    """

    def __init__(
        self,
        train: Source,
        validation: Source | None,
        encoder: Encoder,
        *,
        held_out_percent: float = 5,
        max_held_out_rows: int | None = None,
        pack: bool = True,
        streaming: bool = False,
        cache_dir: Path | None = None,
        not_before: float = 0.0,
    ) -> None:
        self._source, self._encoder, self.streaming = train, encoder, streaming
        self.block_size, self.pad_id = encoder.block_size, encoder.eos
        self.chat = holds_chat(train)
        self.packed = pack and self.chat
        if validation is not None and holds_chat(validation) != self.chat:
            raise DataError(f"{validation.name}: is not of the same kind as {train.name}: one is chat, one plain text")

        def read(source: Source) -> Tokenized:
            if streaming:
                return _first_window(source, encoder)
            return tokenize_once(source, encoder, cache_dir or default_cache_dir(), not_before)

        self.read = [(source.name, read(source)) for source in (train, validation) if source is not None]
        corpus = self.read[0][1].corpus
        self._cut = 0 if validation else _held_out_size(corpus, held_out_percent, train.name)
        self.train = self._rows(_part(corpus, self._cut, None))
        held_out = self._rows(self.read[1][1].corpus if validation else _part(corpus, 0, self._cut))
        self.held_out_count = min(len(held_out), max_held_out_rows or len(held_out))
        self._held_out = held_out
        self.digest = "+".join(tokenized.digest[:16] for _, tokenized in self.read)
        # What reading the training data has met so far. A stream adds to it as it goes.
        self.tally = self.read[0][1].tally

    def _rows(self, corpus: Corpus) -> Rows:
        return Rows(corpus, self.block_size, self.packed)

    def held_out(self) -> Iterator[Row]:
        return (self._held_out[index] for index in range(self.held_out_count))

    def epoch(self, seed: int, epoch: int, skip: int = 0) -> Iterator[Row]:
        """Every training row once, less the first `skip`, in an order that only `seed` and `epoch` decide."""
        random = np.random.default_rng([seed, epoch])
        for rows in self._windows() if self.streaming else [self.train]:
            for index in random.permutation(len(rows))[skip:]:
                yield rows[index]
            skip = max(0, skip - len(rows))

    def _windows(self) -> Iterator[Rows]:
        tally = Tally()
        later = itertools.islice(windows(self._source, self._encoder, tally), 1, None)
        for corpus in read_ahead(itertools.chain([_part(self.read[0][1].corpus, self._cut, None)], later)):
            if tally.tokens > self.tally.tokens:
                self.tally = tally
            yield self._rows(corpus)


def _first_window(source: Source, encoder: Encoder) -> Tokenized:
    tally = Tally()
    corpus = next(windows(source, encoder, tally))
    return Tokenized(corpus, tally, hashlib.sha256(corpus.tokens.tobytes()).hexdigest(), from_cache=False)


def _held_out_size(corpus: Corpus, percent: float, name: str) -> int:
    """How many examples, or tokens of plain text, to hold out."""
    total, least, unit = (
        (len(corpus.tokens), MIN_TOKENS, "tokens") if corpus.bounds is None else (len(corpus.bounds) - 1, 1, "examples")
    )
    if total < 2 * least:
        raise DataError(
            f"{name}: needs at least {2 * least} {unit} to train and to hold some out, but has {total}; "
            "add data, or pass --validation_file"
        )
    return min(max(round(total * percent / 100), least), total - least)


def _part(corpus: Corpus, start: int, stop: int | None) -> Corpus:
    if corpus.bounds is None:
        return Corpus(corpus.tokens[start:stop], None)
    return Corpus(corpus.tokens, corpus.bounds[start : None if stop is None else stop + 1])
