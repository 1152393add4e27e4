"""Tokenise a conversation with any chat template, and find the assistant's tokens.

Few templates mark the assistant's text, and some rewrite earlier turns as a conversation grows. So a reply is
found by rendering the whole conversation again with a marker in the reply's place: what differs is the reply.
"""

import re
from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np

from .documents import Conversation, Message
from .errors import DataError, brief

_MARKER = "\U0010fffd"  # A private-use character, which no template touches.

Span = tuple[int, int]


class ChatEncoder:
    def __init__(self, tokenizer: Any, prefix: list[int], parse_special_tokens: bool) -> None:
        self._tokenizer, self._prefix, self._parse = tokenizer, prefix, parse_special_tokens
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = _any_of(special | set(tokenizer.all_special_tokens))
        # While a template is rendered, the users' look-alikes of special tokens wear a disguise of equal length.
        self._originals: dict[str, str] = {}

    def encode(self, chat: Conversation, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids, and which are trained on. Replies that start after `limit` tokens may go unmarked."""
        if not self._tokenizer.is_fast:
            raise DataError("chat data needs a tokenizer with a tokenizer.json; pass one with --tokenizer_name")
        self._originals.clear()
        messages, tools = self._disguise(chat.messages), self._disguise(chat.tools)
        if self._tokenizer.chat_template:
            try:
                return self._encode_with_template(messages, tools, chat.first_trained, limit)
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                raise DataError(f"{chat.place}: the chat template refuses this example ({brief(error)})") from error
        if chat.needs_template:
            raise DataError(
                f"{chat.place}: holds messages, but the tokenizer has no chat template; "
                "use an instruct model, or pass --chat_template FILE"
            )
        prompt, completion = (message["content"] for message in messages)
        ids, offsets = self._tokenize(prompt + completion)
        trained = _overlaps(offsets, (len(prompt), len(prompt + completion) + 1))
        return self._with_eos(np.r_[self._prefix, ids], np.r_[[False] * len(self._prefix), trained])

    def _encode_with_template(
        self, messages: list[Message], tools: Any, first_trained: int, limit: int
    ) -> tuple[np.ndarray, np.ndarray]:
        text = self._render(messages, tools)
        ids, offsets = self._tokenize(text)
        trained = np.zeros(len(ids), dtype=bool)
        closing = self._closing()
        for start, end in self._replies(text, messages, tools, first_trained):
            if text.startswith(closing, end):
                end += len(closing)
            trained |= _overlaps(offsets, (start, end))
            if trained[limit:].any():
                break
        if trained.any() and messages[-1]["role"] == "assistant" and not self._special.search(closing):
            return self._with_eos(ids, trained)  # The template gives the model no token to stop on.
        return ids, trained

    def _replies(self, text: str, messages: list[Message], tools: Any, first: int) -> Iterator[Span]:
        for index, message in enumerate(messages[first:], start=first):
            if message["role"] == "assistant" and (message["content"].strip() or message.get("tool_calls")):
                marked = [*messages[:index], {"role": "assistant", "content": _MARKER}, *messages[index + 1 :]]
                before, found, after = self._render(marked, tools).partition(_MARKER)
                if found:
                    start = _shared_start(text, before)
                    yield start, len(text) - _shared_start(text[start:][::-1], after[::-1])

    def _closing(self) -> str:
        """What the template puts after a reply, up to its end-of-turn token."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        after = self._render(exchange, None).rpartition(_MARKER)[2]
        return after[: token.end()] if (token := self._special.search(after)) else after

    def _render(self, messages: list[Message], tools: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)

    def _with_eos(self, ids: np.ndarray, trained: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.r_[ids, self._tokenizer.eos_token_id].astype(np.int32), np.r_[trained, True].astype(bool)

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return value if self._parse else self._special.sub(self._disguise_token, value)
        if isinstance(value, list):
            return [self._disguise(item) for item in value]
        if isinstance(value, dict):
            return {key: self._disguise(item) for key, item in value.items()}
        return value

    def _disguise_token(self, token: re.Match[str]) -> str:
        disguise = chr(0xF0000 + ord(token[0][0]) % 0xFFFE) + token[0][1:]
        self._originals[disguise] = token[0]
        return disguise

    def _tokenize(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return ids, and each token's (start, end) in `text`."""
        parts = [(text, False)]
        if self._originals:
            # Odd parts are the template's own special tokens. The rest is text, whatever it looks like.
            disguised = _any_of(set(self._originals))
            parts = [
                (disguised.sub(lambda match: self._originals[match[0]], part), index % 2 == 0)
                for index, part in enumerate(self._special.split(text))
            ]
        ids, offsets, at = [], [], 0
        for part, as_text in parts:
            encoded = self._tokenizer(
                part, add_special_tokens=False, return_offsets_mapping=True, split_special_tokens=as_text, verbose=False
            )
            ids += encoded["input_ids"]
            offsets += [(at + start, at + end) for start, end in encoded["offset_mapping"]]
            at += len(part)
        return np.array(ids, dtype=np.int32), np.array(offsets, dtype=np.int64).reshape(-1, 2)


def _shared_start(one: str, other: str) -> int:
    if one.startswith(other):
        return len(other)
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("(" + "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) + ")")


def _overlaps(offsets: np.ndarray, span: Span) -> np.ndarray:
    return (offsets[:, 1] > span[0]) & (offsets[:, 0] < span[1])
