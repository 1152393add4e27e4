"""Part the documents into those to train on and those to hold out, before they are tokenised.

The choice goes by a hash of each document. So it is spread over the whole data, all copies fall on one side, and it
is the same for any seed, tokenizer or order of the rows.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from accel_ext.data.errors import DataError
from accel_ext.data.records.documents import Document, Text
from accel_ext.data.sources import Source
from accel_ext.data.store.tokenizing import Encoder, holds_chat
from accel_ext.data.tally import Tally

from .copies import KEYS, Copies, key_and_size, key_of_text, keys_in
from .mixing import mixed
from .passages import passages, rejoined

SAMPLE_CHARS = 8_000_000  # The share is exact within this much data. A stream is evaluated on that part alone.
_RECORD_CHARS = 32  # What a record counts beside its text, so that a sample of short ones is bounded too.
_LEAST_CHARS = 64  # Of plain text to hold out.
_TRIED_EXAMPLES = 24
_MOST_REPEATS = 5  # A line that a text has more often, such as a footer, is part of its style.


class _Cut(NamedTuple):
    """Texts of over `whole` characters become passages of about `size`, known by content or else `by_position`."""

    size: int = 4096
    whole: int = 32_768
    longest_line: int = 4096
    by_position: bool = False


class _Unit(NamedTuple):
    """A document or a passage, which falls on one side as a whole."""

    document: Document
    key: int
    size: int


class _Choice(NamedTuple):
    """How texts are cut, and for each key in the sample, whether it is held out.

    The `common_lines` of text files are trained on, even if a held-out passage has them. None stands for all lines.
    """

    cut: _Cut
    sampled: dict[int, bool]
    common_lines: set[int] | None = None


class HeldOutSplit:
    """The two sides of a run's data, as sources. Nothing is read for a side whose tokens are cached."""

    def __init__(
        self, train: Source, validation: Source | None, encoder: Encoder, percent: float, streaming: bool
    ) -> None:
        self._train, set_aside = train.for_training()
        self._set_aside = [source for source in set_aside if source is not validation]
        self._validation, self._encoder, self._streaming = validation, encoder, streaming
        self._share = 0 if validation else percent / 100
        self._chat = holds_chat(self._train)
        self.sources = [self._train, *filter(None, [validation]), *self._set_aside]
        self.others: Sequence[HeldOutSplit] = []  # of the same mixture. What they hold out is not trained on either.
        self.train: Source = _Side(train.name, self, self._train, held_out=False)
        self.held_out = validation or _Side(f"held out of {train.name}", self, self._train, held_out=True)

    def version(self) -> Any:
        sources = [source for parting in (self, *self.others) for source in parting.sources]
        return [[source.version() for source in sources], self._share]

    def held_out_documents(self) -> Iterator[Document]:
        cut = self._choice.cut
        units = self._sample(cut) if self._streaming else self._units(cut, Tally(), mix=False)
        return (unit.document for unit in units if self._holds_out(unit.key))

    def training_documents(self, tally: Tally) -> Iterator[Document]:
        told = self._held[1]
        common = {key for parting in (self, *self.others) if self.others for key in parting.common_lines}
        theirs = (key for other in self.others for text in other.held_out_documents() for key in keys_in(text))
        elsewhere = Copies(key for key in theirs if key not in common)
        for event, count in told.counts.items():
            tally.note(event, told.first_places[event], count=count)
        for document, key, _ in self._units(self._choice.cut, tally, self._streaming):
            kept = [] if self._holds_out(key) else list(elsewhere.removed_from([document], tally))
            if isinstance(document, Text):
                kept = list(self._held_lines.removed_from(kept, tally)) if document.is_file else kept
                if not kept and document.opens != document.closes:
                    kept = [replace(document, pieces=[])]  # The rest of this text keeps its BOS and EOS.
            yield from kept

    @property
    def common_lines(self) -> set[int]:
        """Lines such as a footer, which are trained on wherever they stand."""
        return self._choice.common_lines or set()

    def _holds_out(self, key: int) -> bool:
        return self._choice.sampled.get(key, not self._streaming and key < self._share * KEYS)

    @cached_property
    def _held_lines(self) -> Copies:
        """The lines of a held-out passage may stand elsewhere too, among other lines."""
        if (common := self._choice.common_lines) is None:
            return Copies([])
        return Copies(key for text in self.held_out_documents() for key in keys_in(text) if key not in common)

    @cached_property
    def _held(self) -> tuple[Copies, Tally]:
        """What the user holds out, and the count of what was set aside from the training files."""
        told = Tally()

        def keys() -> Iterator[int]:
            for document in self._validation.documents(Tally()) if self._validation else ():
                yield from keys_in(document)
            for source in self._set_aside:
                try:
                    for document in source.documents(Tally()):
                        told.note("set_aside", document.place)
                        yield from keys_in(document)
                except DataError:  # Data for a test may have no answers, and need not be fit to train on.
                    told.note("set_aside_unread", source.name)

        return Copies(keys()), told

    def _units(self, cut: _Cut, tally: Tally, mix: bool) -> Iterator[_Unit]:
        def units_of(part: Source) -> Iterator[_Unit]:
            for document in self._held[0].removed_from(part.documents(tally), tally):
                pieces = passages(document, *cut[:3]) if isinstance(document, Text) else [document]
                for index, piece in enumerate(pieces):
                    key, size = key_and_size(piece)
                    yield _Unit(piece, key_of_text(str(index)) if cut.by_position else key, size)

        if not mix:
            return units_of(self._train)
        return mixed([(units_of(part), size) for part, size in self._train.parts()], lambda unit: unit.size)

    def _sample(self, cut: _Cut) -> Iterator[_Unit]:
        read = 0
        for unit in self._units(cut, Tally(), mix=True):
            yield unit
            if (read := read + unit.size + _RECORD_CHARS) >= SAMPLE_CHARS:
                return

    @cached_property
    def _choice(self) -> _Choice:
        if not self._share:
            return _Choice(_Cut(), {})
        if not self._chat:
            return self._choice_of_text()
        weights = Counter[int]()
        for document, key, _ in self._sample(_Cut()):
            # With few examples, it matters that each side gets one that is not dropped later.
            if len(weights) >= _TRIED_EXAMPLES or key in weights or self._encoder.keeps(document):
                weights[key] += 1
        chosen = _chosen(weights, self._share * weights.total())
        return _Choice(_Cut(), self._sides(weights, chosen, "2 examples that differ"))

    def _choice_of_text(self) -> _Choice:
        cut, total, longest, lines = _Cut(), 0, 0, Counter[int]()
        for document, _, size in self._sample(cut):
            total, longest = total + size, max(longest, size)
            lines.update(keys_in(document) if isinstance(document, Text) and document.is_file else ())
        wanted = max(self._share * total, min(_LEAST_CHARS, total / 2))
        size = min(cut.size, max(_LEAST_CHARS, int(wanted / 8)))
        by_content = _Cut(size, min(cut.whole, total // 8), max(size, 512))
        # If the data is a few texts over and over, the same stretch of each is held out.
        size = max(16, int(longest * self._share / 2))
        for cut in (by_content, _Cut(size, 0, size, by_position=True)):
            weights = Counter[int]()
            for _, key, size in self._sample(cut):
                weights[key] += size
            chosen = _chosen(weights, wanted)
            if sum(weights[key] for key in chosen) >= wanted / 4:
                break
        common = None if cut.by_position else {key for key, count in lines.items() if count > _MOST_REPEATS}
        return _Choice(cut, self._sides(weights, chosen, "32 tokens"), common)

    def _sides(self, weights: Counter[int], chosen: set[int], least: str) -> dict[int, bool]:
        if len(weights) == 1:
            raise DataError(
                f"{self._train.name}: needs at least {least} to train and to hold some out; "
                "add data, or pass --validation_file"
            )
        chosen = chosen or set(sorted(weights, key=lambda key: (weights[key], key))[:1])
        return {key: key in chosen for key in weights}


def _chosen(weights: Counter[int], wanted: float) -> set[int]:
    """The lowest keys, until they weigh about `wanted`. One that is a large part of the data is left to train on."""
    chosen, taken, most = set[int](), 0, max(wanted, weights.total() / 8)
    for key in sorted(key for key, weight in weights.items() if weight <= most)[: len(weights) - 1]:
        if chosen and taken + weights[key] / 2 > wanted:
            break
        chosen.add(key)
        taken += weights[key]
    return chosen


@dataclass
class _Side(Source):
    parting: HeldOutSplit
    of: Source
    held_out: bool

    def documents(self, tally: Tally) -> Iterator[Document]:
        return rejoined(self.parting.held_out_documents() if self.held_out else self.parting.training_documents(tally))

    def first(self, tally: Tally) -> Document | None:
        return self.of.first(tally)

    def version(self) -> Any:
        return [self.parting.version(), self.held_out]
