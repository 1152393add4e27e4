"""From documents to token arrays.

An array is int32. A token that is read but not trained on is stored as `~id`, so one array gives inputs and labels.
"""

import copy
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .chat import ChatEncoder
from .documents import Conversation, Document, Text
from .errors import DataError
from .sources import Source
from .tally import Tally

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PIECE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 18
# Tokenizers start a word at its leading space, so a cut before that space changes no token.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


def token_ids(stored: np.ndarray) -> np.ndarray:
    return np.where(stored < 0, ~stored, stored)


class Encoder:
    """Tokenises a source. Plain text comes out as pieces of one stream, chat as one array for each example."""

    def __init__(
        self, tokenizer: Any, block_size: int, *, vocab_size: int | None = None, parse_special_tokens: bool = False
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise DataError("the tokenizer has no EOS token to end documents with; pass another with --tokenizer_name")
        # Each call changes the tokenizer's settings, and a stream is tokenised on a thread of its own.
        self._tokenizer = copy.deepcopy(tokenizer)
        self.block_size, self.eos = block_size, tokenizer.eos_token_id
        self._vocab_size, self._parse = vocab_size or len(tokenizer), parse_special_tokens
        bos = tokenizer.bos_token_id
        self._prefix = [bos] if self._tokenizer("a")["input_ids"][:1] == [bos] else []
        self._chat = ChatEncoder(self._tokenizer, self._prefix, parse_special_tokens)
        rules = (
            self._tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        )
        settings = (rules, tokenizer.chat_template, tokenizer.special_tokens_map, self._prefix, self._parse)
        self._digest = hashlib.sha256(repr(settings).encode()).hexdigest()

    def version(self, chat: bool) -> Any:
        """A JSON value that changes whenever the tokens may."""
        return [self._digest, self._vocab_size, self.block_size if chat else None]

    def encode(self, source: Source, tally: Tally) -> Iterator[np.ndarray]:
        chat = holds_chat(source)
        documents: Any = _of_one_kind(source.documents(tally), chat)
        for stored in self._examples(documents, tally) if chat else self._stream(documents, tally):
            if len(stored) and (highest := int(token_ids(stored).max())) >= self._vocab_size:
                raise DataError(
                    f"{source.name}: holds token {highest}, but the model has only {self._vocab_size} embeddings; "
                    "use the model's own tokenizer, or train all weights so that the embeddings can grow"
                )
            tally.tokens += len(stored)
            tally.trained_tokens += int((stored >= 0).sum())
            yield stored
        if not tally.tokens:
            raise DataError(f"{source.name}: nothing is left to train on: {'; '.join(tally.remarks())}")

    def _examples(self, chats: Iterable[Conversation], tally: Tally) -> Iterator[np.ndarray]:
        for chat in chats:
            ids, trained = self._chat.encode(chat, self.block_size)
            trained[:1] = False  # Nothing in the example predicts its first token.
            if not trained[: self.block_size].any():
                tally.note("long_prompt" if trained.any() else "no_answer", chat.place)
                continue
            if len(ids) > self.block_size:
                tally.note("truncated", chat.place)
            if any(message["role"] not in _ROLES for message in chat.messages):
                tally.note("odd_role", chat.place)
            if not all(message["content"] or "tool_calls" in message for message in chat.messages):
                tally.note("empty_turn", chat.place)
            tally.documents += 1
            yield np.where(trained, ids, ~ids)[: self.block_size]

    def _stream(self, texts: Iterable[Text], tally: Tally) -> Iterator[np.ndarray]:
        batch: list[Sequence[Any]] = []
        size = 0
        for text in texts:
            tally.documents += 1
            for part in itertools.chain([self._prefix], _recut(text.pieces), [[self.eos]]):
                batch.append(part)
                size += len(part) + 32  # Each string costs the tokenizer some memory, however short it is.
                if size >= _BATCH_CHARS:
                    yield self._join(batch)
                    batch, size = [], 0
        yield self._join(batch)

    def _join(self, parts: list[Sequence[Any]]) -> np.ndarray:
        strings = [part for part in parts if isinstance(part, str)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = iter(
            self._tokenizer(strings, split_special_tokens=not self._parse, **options)["input_ids"] if strings else ()
        )
        ids = (next(encoded) if isinstance(part, str) else part for part in parts)
        return np.fromiter(itertools.chain.from_iterable(ids), dtype=np.int32)


def holds_chat(source: Source) -> bool:
    """Whether the source holds conversations rather than plain text. Raises if it holds neither."""
    first = next(source.documents(Tally()), None)
    if first is None:
        raise DataError(f"{source.name}: is empty, or holds only blank text; pass data that has text in it")
    return isinstance(first, Conversation)


def _of_one_kind(documents: Iterable[Document], chat: bool) -> Iterator[Document]:
    for document in documents:
        if isinstance(document, Conversation) != chat:
            raise DataError(f"{document.place}: plain text and chat are mixed here; train on one kind at a time")
        yield document


def _recut(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, in pieces of bounded size that end between words."""
    rest = ""
    for piece in pieces:
        text, at = rest + piece, 0
        while len(text) - at > _PIECE_CHARS:
            cuts = (cut.match(text, at, at + _PIECE_CHARS) for cut in _CUTS)
            end = next((match.end() for match in cuts if match), at + _PIECE_CHARS)
            yield text[at:end]
            at = end
        rest = text[at:]
    yield rest
