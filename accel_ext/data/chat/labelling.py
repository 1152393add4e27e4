"""Tokenise a rendered example, and mark the tokens of its replies."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from .specials import Disguise

_WORD_START = re.compile(r"(?<=\S) \S")  # Tokenizers start a word at its leading space.
_CHARS_PER_TOKEN = 16  # A first guess, from above.
_SPARE_TOKENS = 64  # Those next to a cut may differ from the whole text's.

Example = tuple[np.ndarray, np.ndarray]  # Token ids, and which of them are labels.


@dataclass(frozen=True)
class Span:
    """Where a reply stands in a text. `stop` is where the token that ends it starts."""

    start: int
    stop: int
    end: int


@dataclass
class Draft:
    """An example as text."""

    text: str
    spans: list[Span] = field(default_factory=list)

    def add(self, prompt: str, reply: str, stop: str) -> None:
        """Make the text `prompt + reply`, where `prompt` goes on from the text so far and `reply` ends with `stop`."""
        self.text = prompt + reply
        self.spans.append(Span(len(prompt), len(self.text) - len(stop), len(self.text)))


class Labeller:
    """Uses a fast tokenizer's backend directly, which is quicker, and changes its settings."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # Some trim the spaces off each token's offsets.
        self._added = set(tokenizer.added_tokens_decoder)
        self._adds_space = "".join(self._encode("a", True).tokens).startswith(("▁", "Ġ"))

    def count(self, text: str, disguise: Disguise, limit: int) -> int:
        """The number of tokens, or some number above `limit` if there are more."""
        return len(self._start_of(text, disguise, limit)[1])

    def _start_of(self, text: str, disguise: Disguise, limit: int) -> tuple[str, np.ndarray, np.ndarray]:
        """Tokenise enough of the text for `limit` tokens. The tokenizer takes some 300 bytes for each character."""
        size = _CHARS_PER_TOKEN * (enough := limit + _SPARE_TOKENS)
        while True:
            ids, offsets = self._tokenize(text[:size], disguise)
            if size >= len(text) or len(ids) > enough:
                return text[:size], ids, offsets
            size *= 2

    def label(self, draft: Draft, disguise: Disguise, limit: int) -> tuple[Example, list[int], bool]:
        """Return the example, each whole reply's last token, and whether a token spanned the start of a reply.

        Such a token is avoided by tokenising the prompt and the reply apart, as they are in serving.
        The example may end anywhere after `limit` tokens.
        """
        text, ids, offsets = self._start_of(draft.text, disguise, limit)
        whole = [span for span in draft.spans if span.end <= len(text)]
        # A reply beyond the end keeps the last token, which shows that the example has one.
        rest = [Span(min(span.start, len(text) - 1), len(text), len(text)) for span in draft.spans[len(whole) :][:1]]
        draft = Draft(text, whole + rest)
        starts = self._inside_tokens([span.start for span in draft.spans], ids, offsets)
        stops = self._inside_tokens([at for span in draft.spans for at in (span.stop, span.end)], ids, offsets)
        cuts = sorted({*starts, *stops})
        for place in cuts:
            ids, offsets = self._cut(draft.text, disguise, ids, offsets, place, cuts)
        trained = np.zeros(len(ids), dtype=bool)
        last_tokens = []
        for span in draft.spans:
            first = int(np.searchsorted(offsets[:, 1], span.start, side="right"))
            if first < len(ids) and offsets[first, 0] < span.start and ids[first] in self._added:
                first += 1  # It belongs to the prompt, and only swallowed the white space that follows.
            end = int(np.searchsorted(offsets[:, 0], span.end))
            trained[first:end] = True
            last_tokens.append(int(ids[end - 1]))
        return (ids, trained), last_tokens[: len(whole)], bool(starts)

    def _inside_tokens(self, places: list[int], ids: np.ndarray, offsets: np.ndarray) -> list[int]:
        following = np.searchsorted(offsets[:, 1], places, side="right").tolist()
        return [
            place
            for place, index in zip(places, following, strict=True)
            if index < len(ids) and offsets[index, 0] < place and ids[index] not in self._added
        ]

    def _cut(
        self, text: str, disguise: Disguise, ids: np.ndarray, offsets: np.ndarray, place: int, cuts: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tokenise the words around `place` again, with no token across `cuts`, unless that would change the text."""

        def starts_word(index: int) -> bool:
            at = offsets[index, 0]
            return at == offsets[index - 1, 1] and (ids[index] in self._added or bool(_WORD_START.match(text, at)))

        inside = int(np.searchsorted(offsets[:, 1], place, side="right"))
        first = next(filter(starts_word, range(inside - 1, 0, -1)), 0)
        end = next(filter(starts_word, range(inside + 2, len(ids))), len(ids))
        left, right = int(offsets[first, 0]) if first else 0, int(offsets[end, 0]) if end < len(ids) else len(text)
        apart, places = self._tokenize(text, disguise, [left, *(cut for cut in cuts if left < cut < right), right])
        if self._decode(apart) != self._decode(ids[first:end]):
            return ids, offsets
        return np.concatenate([ids[:first], apart, ids[end:]]), np.concatenate([offsets[:first], places, offsets[end:]])

    def _tokenize(self, text: str, disguise: Disguise, edges: list[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return ids, and each token's (start, end) in `text`: all of it, or each stretch between two `edges`."""
        ids, offsets = [], []
        for start, end in itertools.pairwise(edges or [0, len(text)]):
            at = start
            for part, as_text in disguise.parts(text[start:end]):
                # SentencePiece puts a space before a text. After a cut, a line break takes that space with it.
                lead = "\n" if self._adds_space and part and 0 < start == at else ""
                encoded = self._encode(lead + part, as_text)
                places = np.fromiter(itertools.chain.from_iterable(encoded.offsets), np.int64).reshape(-1, 2) - len(
                    lead
                )
                skipped = int((places[:, 1] <= 0).sum()) if lead else 0
                ids += encoded.ids[skipped:]
                offsets.append(places[skipped:] + at)
                at += len(part)
        return np.array(ids, dtype=np.int32), np.concatenate(offsets)

    def _encode(self, text: str, as_text: bool) -> Any:
        self._backend.encode_special_tokens = as_text
        return self._backend.encode(text, add_special_tokens=False)

    def _decode(self, ids: np.ndarray) -> str:
        return self._backend.decode(ids.tolist(), skip_special_tokens=False)
