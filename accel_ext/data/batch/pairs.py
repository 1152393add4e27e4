"""Preference pairs, from conversations to batches. A row is one pair, so nothing can part its two sides."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from accel_ext.data.records.documents import Preference
from accel_ext.data.store.corpus import Corpus
from accel_ext.data.store.tokenizing import Encoder
from accel_ext.data.tally import Tally

from .loader import Batch, Loader, collate
from .packing import Row, Rows
from .splits import Splits

_FORMAT = "pairs 2"  # Change this with any change to how pairs become tokens.
_BETWEEN_SIDES = np.zeros(0, dtype=np.int32)


class PairEncoder(Encoder):
    """Labels each side as `Encoder` labels a conversation. In a pair's group, an empty array parts the two sides."""

    def version(self, chat: bool) -> Any:
        """A JSON value that changes whenever the tokens may."""
        return [_FORMAT, super().version(chat)]

    def _examples(self, documents: Iterable[Any], tally: Tally) -> Iterator[list[np.ndarray]]:
        for pair in documents:
            met = Tally()  # What happens on both sides is told once.
            chosen, rejected = (self._examples_of(side, met) for side in (pair.chosen, pair.rejected))
            if fault := _fault(pair, chosen, rejected, met):
                tally.note(fault, pair.place)
                continue
            for event in met.counts:
                tally.note(event, pair.place, *met.names.get(event, ()))
            tally.documents += 1
            yield [*chosen, _BETWEEN_SIDES, *rejected]


def _fault(pair: Preference, chosen: Row, rejected: Row, met: Tally) -> str | None:
    """Why there is nothing to learn from this pair, as an event of the tally."""
    if pair.chosen.messages == pair.rejected.messages:
        return "equal_sides"
    if "no_answer" in met.counts or not pair.has_two_replies:
        return "one_sided"
    if not pair.has_one_prompt:
        return "other_prompts"
    if not (chosen and rejected):
        return "long_prompt"
    if len(chosen) == len(rejected) and all(map(np.array_equal, chosen, rejected)):
        return "equal_when_cut" if "truncated" in met.counts else "equal_sides"
    return None


class Pair(Row):
    """The examples of both sides. A side has several if the chat template rewrites earlier turns.

    `reference` is a view of the two log-probabilities that the reference model gives the sides.
    """

    def __init__(self, chosen: Row, rejected: Row, reference: np.ndarray) -> None:
        super().__init__([*chosen, *rejected])
        self.chosen, self.rejected, self.reference = chosen, rejected, reference


class PairRows(Rows):
    """A corpus as one row for each pair."""

    def __init__(self, corpus: Corpus, block_size: int) -> None:
        super().__init__(corpus, block_size, pack=False)
        self._starts = np.append(np.flatnonzero(~corpus.continues), len(corpus))
        self._count = len(self._starts) - 1
        # NaN makes the step refuse a pair that was never scored.
        self._reference = np.full((self._count, 2), np.nan, dtype=np.float32)

    def __getitem__(self, index: int) -> Pair:
        examples = super().__getitem__(index)
        between = [len(example) for example in examples].index(0)
        return Pair(examples[:between], examples[between + 1 :], self._reference[index])

    @property
    def fill(self) -> float:
        return self.tokens / ((len(self._corpus) - self._count) * self.block_size)


class PairSplits(Splits):
    """`Splits` whose rows are preference pairs."""

    @property
    def noun(self) -> str:
        """What one record of this data is called."""
        return "pair"

    @property
    def layout(self) -> str:
        """What a row holds, in words."""
        return "one pair each, with that limit on either side"

    def lay_out(self, pack: bool) -> None:
        """Make the rows. Pairs are never packed."""
        super().lay_out(pack=False)

    def _rows(self, corpus: Corpus) -> PairRows:
        return PairRows(corpus, self.block_size)


class PairLoader(Loader):
    """Deals whole pairs out to processes. `batch_size` and `Update.labels` count pairs. A batch has these entries:

    - `input_ids`, `labels`, `attention_mask`: `[examples, tokens]`.
    - `sides`: `[examples]`, the side of each. Sides are numbered with the chosen ones first, then the rejected ones.
    - `reference_logprobs`: `[2 * batch_size]`, in that order.
    - `is_pair`: `[batch_size]`, false for the fillers that give a short batch the usual shape.
    - `chosen_tokens`: the mean number of label tokens in a chosen side, over the whole update or held-out data.
    """

    def _batches(self, rows: Iterator[Any]) -> Iterator[Batch]:
        pairs: list[Pair] = list(rows)
        tokens = sum(int((example >= 0).sum()) for pair in pairs for example in pair.chosen) / len(pairs)
        for shared, size in self.micro_batches(iter(pairs)):
            yield self.share_of(shared, size) | {"chosen_tokens": torch.tensor(tokens)}

    def _tokens_in_a_row(self, shared: list[Row]) -> int:
        return max(map(len, shared)) * self._width_for(max(len(example) for pair in shared for example in pair))

    def _weight(self, batch: Batch) -> int:
        return int(batch["is_pair"].sum())

    def share_of(self, shared: Sequence[Pair], size: int | None = None) -> Batch:
        """This process's batch of the pairs that all processes take at one time, without `chosen_tokens`."""
        data, real, size = self.data, shared[self.rank :: self.processes], size or self.batch_size
        unlabelled = [np.array([~data.pad_id])]
        pairs = [*real, *[Pair(unlabelled, unlabelled, np.zeros(2, np.float32))] * (size - len(real))]
        sides = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
        rows = [[example] for side in sides for example in side]
        lengths = torch.tensor([len(example) for (example,) in rows])
        width = int(lengths.max()) if self.pads_to_the_longest else self._width_for(int(lengths.max()))
        return collate(rows, len(rows), width, data.pad_id, packed=False) | {
            "attention_mask": (torch.arange(width) < lengths.unsqueeze(1)).long(),
            "sides": torch.tensor([index for index, side in enumerate(sides) for _ in side]),
            "reference_logprobs": torch.from_numpy(np.stack([pair.reference for pair in pairs], axis=1).ravel()),
            "is_pair": torch.arange(size) < len(real),
        }
