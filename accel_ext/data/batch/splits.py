"""The training rows and the held-out rows of a run."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from accel_ext.data.errors import DataError
from accel_ext.data.held_out.parting import HeldOutSplit
from accel_ext.data.sources import Joined, Source
from accel_ext.data.store import streaming as streams
from accel_ext.data.store.cache import Tokenized, default_cache_dir, tokenize_once
from accel_ext.data.store.corpus import Corpus
from accel_ext.data.store.streaming import windows
from accel_ext.data.store.tokenizing import Encoder, holds_chat
from accel_ext.data.tally import Tally

from .mixture import MixedRows, Share, epoch_of
from .packing import Row, Rows
from .read_ahead import read_ahead

RULES = "2:"  # Starts the digest of data that is parted and ordered by today's rules.
_LEAST_TOKENS = 32
_SAMPLED_ROWS = 16
_CHARS_IN_A_TOKEN = 4


def _listed(sources: Source | Sequence[Source] | None) -> list[Source]:
    return [sources] if isinstance(sources, Source) else list(sources or ())


class Splits:
    """Tokenised data. With no `validation` source, `held_out_percent` of `train` is held out.

    Several `train` sources are mixed, and an epoch sees each `weights` times. They may be of both kinds, chat and plain
    text. Each `validation` source, or the held-out share of each `train` source, is a part of the held-out data. If
    nothing is held out, `holds_out` is false, and a few training rows stand in for the held-out ones.

    No copy of a held-out document is trained on. When streaming, the files are mixed, and only the first window of
    each side is tokenised here. `as_version_0_2` holds out the start of the data and mixes nothing, as that version
    did, so that a run which it began can be resumed.
    """

    def __init__(
        self,
        train: Source | Sequence[Source],
        validation: Source | Sequence[Source] | None,
        encoder: Encoder,
        *,
        weights: Sequence[float] = (),
        held_out_percent: float = 5,
        max_held_out_rows: int | None = None,
        pack: bool = True,
        streaming: bool = False,
        cache_dir: Path | None = None,
        not_before: float = 0.0,
        as_version_0_2: bool = False,
    ) -> None:
        self._encoder, self.streaming, self.as_version_0_2 = encoder, streaming, as_version_0_2
        self._sources, held = _listed(train), _listed(validation)
        self.weights, self.holds_out = list(weights) or [1.0] * len(self._sources), bool(held or held_out_percent)
        self._sizes = [sum(size for _, size in source.parts()) for source in self._sources] if streaming else []
        self._spreads, partings = not (as_version_0_2 or held), []
        if not as_version_0_2:
            joined = Joined("the held-out data", held) if len(held) > 1 else next(iter(held), None)
            partings = [HeldOutSplit(source, joined, encoder, held_out_percent, streaming) for source in self._sources]
            self._sources = [parting.train for parting in partings]
        if self._spreads and self.holds_out:
            held = [parting.held_out for parting in partings]
            for parting in partings:
                parting.others = [other for other in partings if other is not parting]
        self._streamed_labels: set[int] = set()
        self.block_size, self.pad_id = encoder.block_size, encoder.eos
        kinds = set(map(holds_chat, (*self._sources, *held)))
        self.chat, self.has_text = True in kinds, False in kinds

        def read(source: Source) -> Tokenized:
            if streaming:
                return _first_window(source, encoder)
            return tokenize_once(source, encoder, cache_dir or default_cache_dir(), not_before)

        self.read = [(source.name, read(source)) for source in (*self._sources, *held)]
        corpora, count = [tokenized.corpus for _, tokenized in self.read], len(self._sources)
        self._corpora, self._held_corpora = corpora[:count], corpora[count:] or corpora
        self.held_out_names = [source.name for source in held or self._sources]
        if as_version_0_2 and not held:
            first, rest = corpora[0].split(_first_share(corpora[0], held_out_percent))
            self._corpora, self._held_corpora = [rest], [first]
        total = sum(map(len, (*self._corpora, *self._held_corpora)))
        if not validation and self.holds_out and not self.chat and total < _LEAST_TOKENS:
            raise DataError(
                f"{self.read[0][0]}: needs at least {_LEAST_TOKENS} tokens to train and to hold some out, but has "
                f"{total}; add data, or pass --validation_file"
            )
        self._max_held_out_rows = max_held_out_rows or (None if self.holds_out else _SAMPLED_ROWS)
        self.lay_out(pack)
        self.digest = "+".join(tokenized.digest[:16] for _, tokenized in self.read)
        if partings:
            contents = [source.contents() for parting in partings for source in parting.sources] if streaming else []
            self.digest = RULES + hashlib.sha256(json.dumps([self.digest, contents]).encode()).hexdigest()[:32]
        # What reading each training source has met so far. A stream adds to it as it goes.
        self.tallies = [tokenized.tally for _, tokenized in self.read[:count]]

    @property
    def tally(self) -> Tally:
        """What reading the first training source has met so far."""
        return self.tallies[0]

    @property
    def noun(self) -> str:
        """What one record of this data is called."""
        return "example" if self.chat else "document"

    @property
    def layout(self) -> str:
        """What a row holds, in words."""
        chat = ["packed" if self.packed else "one example each"] * self.chat
        return ", or ".join(chat + ["documents joined with EOS"] * self.has_text)

    def label_ids(self) -> set[int]:
        """The ids of the tokens that are labels in the training rows. For a stream, in what has been read so far.

        This reads the stored tokens once, and tokenises nothing.
        """
        return self._streamed_labels.union(*(corpus.label_ids() for corpus in self._corpora))

    def label_shares(self) -> list[float]:
        """Each training source's share of an epoch's label tokens. For a long stream it is an estimate."""
        parts = zip(self._parts, self._shares(), self.read, strict=False)
        labels = [
            (read.tally.trained_tokens or len(rows)) * share.weight * share.rows / len(rows)
            for rows, share, (_, read) in parts
        ]
        return [count / sum(labels) for count in labels]

    def lay_out(self, pack: bool) -> None:
        """Make the rows, with chat examples packed or one to a row. This tokenises nothing."""
        self.packed = pack and self.chat
        self._parts, self._held_out = list(map(self._rows, self._corpora)), list(map(self._rows, self._held_corpora))
        self.train = MixedRows(self._parts, self.weights)
        most = self._max_held_out_rows and max(1, self._max_held_out_rows // len(self._held_out))
        self.held_out_counts = [min(len(rows), most or len(rows)) for rows in self._held_out]
        self.held_out_count = sum(self.held_out_counts)

    def _rows(self, corpus: Corpus) -> Rows:
        return Rows(corpus, self.block_size, self.packed)

    def held_out(self, part: int | None = None) -> Iterator[Row]:
        """Yield the held-out rows, or those of one part. All parts together have at most `max_held_out_rows`."""
        for index in range(len(self._held_out)) if part is None else [part]:
            rows, count = self._held_out[index], self.held_out_counts[index]
            among = len(rows) if self._spreads else count  # The data may be sorted.
            yield from (rows[at * among // count] for at in range(count))

    def epoch(self, seed: int, epoch: int, skip: int = 0) -> Iterator[Row]:
        """The training rows of one epoch, less the first `skip`, in an order that only `seed` and `epoch` decide."""
        return epoch_of(self._shares(), seed, epoch, skip)

    def _shares(self) -> list[Share]:
        def count(index: int) -> int:
            rows = self._parts[index]
            is_whole = not self.streaming or self.read[index][1].tally.tokens < streams.WINDOW_TOKENS
            return (
                len(rows)
                if is_whole
                else max(len(rows), self._sizes[index] * len(rows) // _CHARS_IN_A_TOKEN // rows.tokens)
            )

        return [Share(functools.partial(self._windows, index), w, count(index)) for index, w in enumerate(self.weights)]

    def _windows(self, index: int) -> Iterator[Rows]:
        if not self.streaming:
            yield self._parts[index]
            return
        tally = Tally()
        later = itertools.islice(windows(self._sources[index], self._encoder, tally), 1, None)
        laid_out = ((self._rows(window), window.label_ids()) for window in later)
        for rows, labels in read_ahead(itertools.chain([(self._parts[index], set[int]())], laid_out)):
            if tally.tokens > self.tallies[index].tokens:
                self.tallies[index] = tally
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
