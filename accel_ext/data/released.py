"""The share that released versions held out, and the digest that version 0.1.0 gave. None of this may change.

Version 0.1.0's checkpoints know their data only by a digest of its tokens and labels. Where its labels were wrong,
the same data now has another digest. Making the old labels again is the only way to tell that from other data.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jinja2
import numpy as np

from . import streaming
from .cells import as_list, as_text, fold
from .corpus import Corpus
from .documents import Text
from .files import format_of
from .readers import Record, read_records
from .sources import Files, Source, Split
from .specials import Disguise, any_of, special_tokens
from .tally import Tally
from .template import shared_start
from .tokenizing import Encoder, recut

_MARKER = "\U0010fffd"


class _Chat(NamedTuple):
    messages: list[dict[str, Any]]
    first_trained: int
    tools: Any


def first_share(corpus: Corpus, percent: float) -> int:
    """How many examples, or tokens of plain text, were held out from the start of the data."""
    starts = np.flatnonzero(~corpus.continues)
    total, least = (len(starts), 1) if corpus.chat else (len(corpus), 16)
    size = max(min(max(round(total * percent / 100), least), total - least), 0)
    return int(starts[size]) if corpus.chat else size


def released_digest(source: Source, encoder: Encoder, streamed: bool) -> str | None:
    """Return the digest of the source's tokens, or of a stream's first window. None if that version refused them."""
    digest, size = hashlib.sha256(), 0
    try:
        documents = _documents(source)
        first = next(documents)
        every: Any = itertools.chain([first], documents)
        chat = isinstance(first, _Chat)
        for stored in _examples(every, encoder) if chat else _stream(every, encoder):
            size += len(stored)
            full = streamed and size >= max(streaming.WINDOW_TOKENS, encoder.block_size)
            spare = size % encoder.block_size if full and not chat else 0
            digest.update(stored[: len(stored) - spare].tobytes())
            if full:
                break
    except (StopIteration, jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError):
        return None
    return digest.hexdigest()


def _documents(source: Source) -> Iterator[Any]:
    if isinstance(source, Split):
        yield from _in_records(source.records(), source.columns.text_column)
    elif isinstance(source, Files):
        for path in source.paths:
            if format_of(path) == "text":
                yield from source.text_file(path, Tally())
            else:
                records = read_records(
                    path, source.encoding, lambda names: bool(_columns(names, source.columns.text_column))
                )
                yield from _in_records(records, source.columns.text_column)
    else:
        yield from source.documents(Tally())


def _columns(names: Iterable[str], text_column: str | None) -> list[str]:
    given = list(names)
    spellings = {fold(name): name for name in given}
    for layout in [(text_column,)] if text_column else [("messages",), ("prompt", "completion"), ("text",)]:
        if all(fold(name) in spellings for name in layout):
            return [name if name in given else spellings[fold(name)] for name in layout]
    return []


def _in_records(records: Iterator[Record], text_column: str | None) -> Iterator[Text | _Chat]:
    seen = known = False
    for place, row in records:
        seen = True
        if not (columns := _columns(row, text_column)):
            continue
        known = True
        *prompts, last = (row[column] for column in columns)
        if last is None or last == [] or (isinstance(last, str) and not last.strip()):
            continue
        if not prompts and not isinstance(last, list) and fold(columns[0]) != "messages":
            yield Text(place, [as_text(last, place, "text")])
            continue
        tools = as_list(row["tools"], place, "tools") if row.get("tools") else None
        prompt = _turns(prompts[0], "user") if prompts else []
        replies = _turns(last if prompts else as_list(last, place, "messages"), "assistant")
        yield _Chat(prompt + replies, len(prompt), tools)
    if seen and not known:
        raise ValueError("no known layout")


def _turns(value: Any, role: str) -> list[dict[str, Any]]:
    turns = []
    for item in value if isinstance(value, list) else [{"role": role, "content": value}]:
        content = "" if item.get("content") is None else item["content"]
        text = "".join(part["text"] for part in content) if isinstance(content, list) else str(content)
        present = {key: value for key, value in item.items() if value is not None}
        turns.append(present | {"role": fold(item["role"]), "content": text})
    return turns


def _stream(texts: Iterable[Text], encoder: Encoder) -> Iterator[np.ndarray]:
    end = [encoder.copy_tokenizer().eos_token_id]
    framed = (itertools.chain([encoder.prefix], recut(text.pieces), [end]) for text in texts)
    return encoder.batched(itertools.chain.from_iterable(framed))


def _examples(chats: Iterable[_Chat], encoder: Encoder) -> Iterator[np.ndarray]:
    labeller = _Labeller(encoder)
    for chat in chats:
        ids, trained = labeller.encode(chat)
        trained[:1] = False
        if trained[: encoder.block_size].any():
            yield np.where(trained, ids, ~ids)[: encoder.block_size].astype(np.int32)


class _Labeller:
    """Finds a reply by rendering the whole conversation again with a marker in the reply's place."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._tokenizer = encoder, encoder.copy_tokenizer()
        self._special = any_of(special_tokens(self._tokenizer))

    def encode(self, chat: _Chat) -> tuple[np.ndarray, np.ndarray]:
        disguise, prefix = Disguise(self._special), self._encoder.prefix
        messages, tools = chat.messages, chat.tools
        if not self._encoder.parse_special_tokens:
            messages, tools = disguise.hide([messages, tools])
        if not self._tokenizer.chat_template:
            prompt, completion = (message["content"] for message in messages)
            ids, offsets = self._tokenize(prompt + completion, disguise)
            trained = _overlaps(offsets, len(prompt), len(prompt + completion) + 1)
            return self._with_eos(np.r_[prefix, ids], np.r_[[False] * len(prefix), trained])

        text = self._render(messages, tools)
        ids, offsets = self._tokenize(text, disguise)
        trained = np.zeros(len(ids), dtype=bool)
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        closing = self._render(exchange, None).rpartition(_MARKER)[2]
        closing = closing[: token.end()] if (token := self._special.search(closing)) else closing
        for index, message in enumerate(messages[chat.first_trained :], start=chat.first_trained):
            if message["role"] != "assistant" or not (message["content"].strip() or message.get("tool_calls")):
                continue
            marked = [*messages[:index], {"role": "assistant", "content": _MARKER}, *messages[index + 1 :]]
            before, found, after = self._render(marked, tools).partition(_MARKER)
            if found:
                start = len(shared_start(text, before))
                end = len(text) - len(shared_start(text[start:][::-1], after[::-1]))
                trained |= _overlaps(offsets, start, end + len(closing) * text.startswith(closing, end))
                if trained[self._encoder.block_size :].any():
                    break
        if trained.any() and messages[-1]["role"] == "assistant" and not token:
            return self._with_eos(ids, trained)
        return ids, trained

    def _render(self, messages: list[dict[str, Any]], tools: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)

    def _with_eos(self, ids: np.ndarray, trained: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.r_[ids, self._tokenizer.eos_token_id].astype(np.int32), np.r_[trained, True].astype(bool)

    def _tokenize(self, text: str, disguise: Disguise) -> tuple[np.ndarray, np.ndarray]:
        ids, offsets, at = [], [], 0
        for part, split in disguise.parts(text):
            encoded = self._tokenizer(
                part, add_special_tokens=False, return_offsets_mapping=True, split_special_tokens=split, verbose=False
            )
            ids += encoded["input_ids"]
            offsets += [(at + start, at + end) for start, end in encoded["offset_mapping"]]
            at += len(part)
        return np.array(ids, dtype=np.int32), np.array(offsets, dtype=np.int64).reshape(-1, 2)


def _overlaps(offsets: np.ndarray, start: int, end: int) -> np.ndarray:
    return (offsets[:, 1] > start) & (offsets[:, 0] < end)
