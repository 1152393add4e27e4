"""The training rows and the held-out rows of a run."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from accel_ext.data.errors import DataError
from accel_ext.data.held_out.parting import HeldOutSplit
from accel_ext.data.sources import Source
from accel_ext.data.store.cache import Tokenized, default_cache_dir, tokenize_once
from accel_ext.data.store.corpus import Corpus
from accel_ext.data.store.streaming import windows
from accel_ext.data.store.tokenizing import Encoder, holds_chat
from accel_ext.data.tally import Tally

from .packing import Row, Rows
from .read_ahead import read_ahead

RULES = "2:"  # Starts the digest of data that is parted and ordered by today's rules.
_LEAST_TOKENS = 32


class Splits:
    """Tokenised data. With no `validation` source, `held_out_percent` of `train` is held out.

    No copy of a held-out document is trained on. When streaming, the files are mixed, and only the first window of
    each side is tokenised here. `as_version_0_2` holds out the start of the data and mixes nothing, as that version
    did, so that a run which it began can be resumed.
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
        as_version_0_2: bool = False,
    ) -> None:
        self._encoder, self.streaming, self.as_version_0_2 = encoder, streaming, as_version_0_2
        parting = None if as_version_0_2 else HeldOutSplit(train, validation, encoder, held_out_percent, streaming)
        self._sources = [parting.train, parting.held_out] if parting else [*filter(None, (train, validation))]
        self._streamed_labels: set[int] = set()
        self.block_size, self.pad_id = encoder.block_size, encoder.eos
        self.chat = holds_chat(self._sources[0])
        if validation is not None and holds_chat(validation) != self.chat:
            raise DataError(f"{validation.name}: is not of the same kind as {train.name}: one is chat, one plain text")

        def read(source: Source) -> Tokenized:
            if streaming:
                return _first_window(source, encoder)
            return tokenize_once(source, encoder, cache_dir or default_cache_dir(), not_before)

        self.read = [(source.name, read(source)) for source in self._sources]
        train_corpus, held_out_corpus = self.read[0][1].corpus, self.read[-1][1].corpus
        if len(self.read) == 1:
            held_out_corpus, train_corpus = train_corpus.split(_first_share(train_corpus, held_out_percent))
        if validation is None and not self.chat and (total := len(train_corpus) + len(held_out_corpus)) < _LEAST_TOKENS:
            raise DataError(
                f"{train.name}: needs at least {_LEAST_TOKENS} tokens to train and to hold some out, but has {total}; "
                "add data, or pass --validation_file"
            )
        self._spreads = parting is not None and validation is None
        self._corpora, self._max_held_out_rows = (train_corpus, held_out_corpus), max_held_out_rows
        self.lay_out(pack)
        self.digest = "+".join(tokenized.digest[:16] for _, tokenized in self.read)
        if parting:
            contents = [source.contents() for source in parting.sources] if streaming else []
            self.digest = RULES + hashlib.sha256(json.dumps([self.digest, contents]).encode()).hexdigest()[:32]
        # What reading the training data has met so far. A stream adds to it as it goes.
        self.tally = self.read[0][1].tally

    @property
    def noun(self) -> str:
        """What one record of this data is called."""
        return "example" if self.chat else "document"

    @property
    def layout(self) -> str:
        """What a row holds, in words."""
        return "packed" if self.packed else "one example each" if self.chat else "documents joined with EOS"

    def label_ids(self) -> set[int]:
        """The ids of the tokens that are labels in the training rows. For a stream, in what has been read so far.

        This reads the stored tokens once, and tokenises nothing.
        """
        return self._corpora[0].label_ids() | self._streamed_labels

    def lay_out(self, pack: bool) -> None:
        """Make the rows, with chat examples packed or one to a row. This tokenises nothing."""
        self.packed = pack and self.chat
        self.train, self._held_out = map(self._rows, self._corpora)
        self.held_out_count = min(len(self._held_out), self._max_held_out_rows or len(self._held_out))

    def _rows(self, corpus: Corpus) -> Rows:
        return Rows(corpus, self.block_size, self.packed)

    def held_out(self) -> Iterator[Row]:
        """Yield the held-out rows, at most `max_held_out_rows` of them."""
        among = len(self._held_out) if self._spreads else self.held_out_count  # The data may be sorted.
        return (self._held_out[index * among // self.held_out_count] for index in range(self.held_out_count))

    def epoch(self, seed: int, epoch: int, skip: int = 0) -> Iterator[Row]:
        """Every training row once, less the first `skip`, in an order that only `seed` and `epoch` decide."""
        random = np.random.default_rng([seed, epoch])
        for rows in self._windows() if self.streaming else [self.train]:
            for index in random.permutation(len(rows))[skip:]:
                yield rows[index]
            skip = max(0, skip - len(rows))

    def _windows(self) -> Iterator[Rows]:
        tally = Tally()
        later = itertools.islice(windows(self._sources[0], self._encoder, tally), 1, None)
        laid_out = ((self._rows(window), window.label_ids()) for window in later)
        for rows, labels in read_ahead(itertools.chain([(self.train, set[int]())], laid_out)):
            if tally.tokens > self.tally.tokens:
                self.tally = tally
            self._streamed_labels = self._streamed_labels | labels  # A new set, since another thread may read it.
            yield rows


def _first_share(corpus: Corpus, percent: float) -> int:
    """Return how many examples, or tokens of plain text, version 0.2.0 held out from the start of the data."""
    starts = np.flatnonzero(~corpus.continues)
    total, least = (len(starts), 1) if corpus.chat else (len(corpus), 16)
    size = max(min(max(round(total * percent / 100), least), total - least), 0)
    return int(starts[size]) if corpus.chat else size


def _first_window(source: Source, encoder: Encoder) -> Tokenized:
    tally = Tally()
    corpus = next(windows(source, encoder, tally))
    return Tokenized(
        corpus, tally, hashlib.sha256(corpus.tokens[0 : corpus.bounds[-1]].tobytes()).hexdigest(), from_cache=False
    )
