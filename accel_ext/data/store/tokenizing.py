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
from transformers import PreTrainedTokenizerBase

from accel_ext.data.chat.encoder import ChatEncoder
from accel_ext.data.chat.labelling import Example
from accel_ext.data.chat.specials import any_of, special_tokens
from accel_ext.data.chat.stops import end_of_text
from accel_ext.data.errors import DataError
from accel_ext.data.records.documents import Conversation, Document, Text, Tokens
from accel_ext.data.sources import Source
from accel_ext.data.tally import Tally

_PIECE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 18
# Tokenizers start a word at its leading space, so a cut before that space changes no token.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


def token_ids(stored: np.ndarray) -> np.ndarray:
    return np.where(stored < 0, ~stored, stored)


class Encoder:
    """Tokenises a source. Plain text comes out as pieces of one stream, chat as one array for each example.

    `eos_token` ends documents and replies, in place of the tokenizer's EOS and of the token that the chat template
    ends a turn with. `template_name` is where the template came from, for error messages.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        block_size: int,
        *,
        vocab_size: int | None = None,
        parse_special_tokens: bool = False,
        eos_token: str | None = None,
        template_name: str | None = None,
    ) -> None:
        # Each call changes the tokenizer's settings, and a stream is tokenised on a thread of its own.
        self._tokenizer = copy.deepcopy(tokenizer)
        self.block_size, self.eos = block_size, end_of_text(tokenizer, eos_token)
        self._vocab_size, self.parse_special_tokens = vocab_size or len(tokenizer), parse_special_tokens
        self._special = any_of(special_tokens(tokenizer))
        bos = tokenizer.bos_token_id
        self.prefix = [bos] if self._tokenizer("a")["input_ids"][:1] == [bos] else []
        name = template_name or tokenizer.name_or_path
        template = f"the chat template of {name}" if name else "the chat template"
        self._chat = ChatEncoder(self._tokenizer, self.prefix, parse_special_tokens, eos_token, template)
        rules = (
            self._tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        )
        settings = (
            rules,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            self.prefix,
            parse_special_tokens,
            eos_token,
        )
        self._digest = hashlib.sha256(repr(settings).encode()).hexdigest()

    def version(self, chat: bool) -> Any:
        """A JSON value that changes whenever the tokens may."""
        return [self._digest, self._vocab_size, self.block_size if chat else None]

    def encode(self, source: Source, tally: Tally) -> Iterator[np.ndarray]:
        """Yield the source's tokens as int32 arrays. A token that is not trained on is stored as `~id`."""
        return itertools.chain.from_iterable(self.groups(source, tally))

    def groups(self, source: Source, tally: Tally) -> Iterator[list[np.ndarray]]:
        """The arrays of `encode`, with those of one conversation in one list."""
        chat = holds_chat(source)
        documents: Any = _of_one_kind(source.documents(tally), chat)
        for group in (
            self._examples(documents, tally) if chat else ([piece] for piece in self._stream(documents, tally))
        ):
            for stored in group:
                if len(stored) and (highest := int(token_ids(stored).max())) >= self._vocab_size:
                    raise DataError(
                        f"{source.name}: holds token {highest}, but the model has only {self._vocab_size} embeddings; "
                        "use the model's own tokenizer, name the new tokens with --add_tokens, or train all weights so "
                        "that the embeddings can grow"
                    )
                tally.tokens += len(stored)
                tally.trained_tokens += int((stored >= 0).sum())
            yield group
        if not tally.tokens:
            raise _nothing_left(source, tally)

    def keeps(self, document: Document) -> bool:
        """Whether the document gives any labels."""
        return isinstance(document, Text) or any(self._examples([document], Tally()))

    def _examples(self, documents: Iterable[Any], tally: Tally) -> Iterator[list[np.ndarray]]:
        return filter(None, (self._examples_of(document, tally) for document in documents))

    def _examples_of(self, document: Conversation | Tokens, tally: Tally) -> list[np.ndarray]:
        limit = self.block_size
        if isinstance(document, Tokens):
            examples, cut_short, nothing = [self._checked(document)], False, "no_labels"
        else:
            (examples, cut_short), nothing = self._chat.encode(document, limit), "no_answer"
        for _, trained in examples:
            trained[:1] = False  # Nothing in the example predicts its first token.
        kept = [np.where(trained, ids, ~ids)[:limit] for ids, trained in examples if trained[:limit].any()]
        if not kept:
            tally.note("long_prompt" if any(trained.any() for _, trained in examples) else nothing, document.place)
            return []
        if cut_short or any(len(ids) > limit for ids, _ in examples):
            tally.note("truncated", document.place)
        if len(kept) > 1:
            tally.note("split", document.place)
        if isinstance(document, Conversation):
            document.notes.tell(tally, document.place)
        tally.documents += 1
        return kept

    def _checked(self, tokens: Tokens) -> Example:
        if len(outside := tokens.ids[(tokens.ids < 0) | (tokens.ids >= self._vocab_size)]):
            raise DataError(
                f"{tokens.place}: holds token {outside[0]}, which is outside the model's vocabulary of "
                f"{self._vocab_size}; tokenise the data with this model's tokenizer"
            )
        return tokens.ids.astype(np.int32), tokens.trained

    def _stream(self, texts: Iterable[Text], tally: Tally) -> Iterator[np.ndarray]:
        return self._batched(part for text in texts for part in self._framed(text, tally))

    def _framed(self, text: Text, tally: Tally) -> Iterator[Sequence[Any]]:
        """A document's pieces between one BOS and one EOS. Text that is already rendered brings its own."""
        tally.documents += text.opens
        parse, end, spelled = self.parse_special_tokens, "", list[str]()
        for index, piece in enumerate(_recut(text.pieces)):
            opens = index == 0 and text.opens
            if opens and self.prefix and not (parse and piece.lstrip().startswith(self._tokenizer.bos_token)):
                yield self.prefix
            if not parse and not spelled:
                spelled = self._special.findall(piece)
            end = piece.rstrip() or end
            yield piece
        if spelled:
            tally.note("spelled_out", text.place, *spelled)
        if text.closes and not (parse and end.endswith(self._tokenizer.convert_ids_to_tokens(self.eos))):
            yield [self.eos]

    def _batched(self, parts: Iterable[Sequence[Any]]) -> Iterator[np.ndarray]:
        """Tokenise strings, and lists of ids between them, as one stream."""
        batch: list[Sequence[Any]] = []
        size = 0
        for part in parts:
            batch.append(part)
            size += len(part) + 32  # Each string costs the tokenizer some memory, however short it is.
            if size >= _BATCH_CHARS:
                yield self._join(batch)
                batch, size = [], 0
        yield self._join(batch)

    def _join(self, parts: list[Sequence[Any]]) -> np.ndarray:
        strings = [part for part in parts if isinstance(part, str)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        options["split_special_tokens"] = not self.parse_special_tokens
        encoded = iter(self._tokenizer(strings, **options)["input_ids"] if strings else ())
        ids = (next(encoded) if isinstance(part, str) else part for part in parts)
        return np.fromiter(itertools.chain.from_iterable(ids), dtype=np.int32)


def holds_chat(source: Source) -> bool:
    """Whether the source holds examples (conversations or token ids) rather than plain text. Raises if neither."""
    tally = Tally()
    first = source.first(tally)
    if first is None and tally.counts.keys() & {"marked_bad", "marked_held_out", "one_sided", "not_pairs"}:
        raise _nothing_left(source, tally)
    if first is None:
        raise DataError(f"{source.name}: is empty, or holds only blank text; pass data that has text in it")
    return not isinstance(first, Text)


def _nothing_left(source: Source, tally: Tally) -> DataError:
    remarks = tally.remarks()
    if tally.counts.keys() & {"copies", "copied_lines"}:
        remarks.append("to hold out a share of this data and train on the rest, leave out --validation_file")
    return DataError(f"{source.name}: nothing is left to train on: {'; '.join(remarks)}")


def _of_one_kind(documents: Iterable[Document], chat: bool) -> Iterator[Document]:
    for document in documents:
        if isinstance(document, Text) == chat:
            raise DataError(
                f"{document.place}: plain text and chat are mixed here; give each kind as an argument of its own"
            )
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
