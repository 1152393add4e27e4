"""Know a document again, whatever its file, layout or white space, and keep held-out ones from training."""

import bisect
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from accel_ext.data.records.documents import Conversation, Document, Preference, Prompt, Text, Tokens
from accel_ext.data.records.messages import function_of
from accel_ext.data.tally import Tally

from .passages import lines

KEYS = 1 << 64  # Keys are spread evenly below this.
_TELLING_LETTERS = 64  # Shared lines with fewer, such as a heading or a table's rule, are no copy.
_LETTER = re.compile(r"\w")


def key_of_text(*texts: str) -> int:
    return _key(text.encode().translate(None, b" \t\r\n") for text in texts)


def _key(parts: Iterable[bytes]) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(parts), digest_size=8).digest())


def _texts(document: Conversation | Preference) -> list[str]:
    if isinstance(document, Preference):  # The same two replies, whichever is preferred.
        return [text for side in sorted(map(_texts, (document.chosen, document.rejected))) for text in side]
    texts = []
    for message in document.messages:
        calls = [[function["name"], function.get("arguments")] for function in map(function_of, message.calls)]
        texts += [message.role, message.content, message.reasoning, json.dumps(calls, sort_keys=True) if calls else ""]
    return texts


def key_and_size(document: Document) -> tuple[int, int]:
    """A number that all copies of the document share, and about how many characters it has."""
    if isinstance(document, Prompt):
        said = [document.content] if isinstance(document.content, str) else [m.content for m in document.content]
        return key_of_text(*said), sum(map(len, said))
    if isinstance(document, Tokens):
        return _key([document.ids.tobytes()]), 4 * len(document.ids)
    texts = ["".join(document.pieces)] if isinstance(document, Text) else _texts(document)
    return key_of_text(*texts), sum(map(len, texts))


def keys_in(document: Document) -> Iterable[int]:
    """Return the keys by which a document is known.

    Plain text is known line by line, since a text file may hold many rows, or a part of another file.
    """
    return map(key_of_text, lines(document.pieces)) if isinstance(document, Text) else key_and_size(document)[:1]


class Copies:
    """Finds the copies of held-out documents. It takes 8 bytes for each of their `keys_in`."""

    def __init__(self, keys: Iterable[int]) -> None:
        self._keys = np.unique(np.fromiter(itertools.chain([key_of_text("")], keys), np.uint64)).data

    def _has(self, key: int) -> bool:
        at = bisect.bisect_left(self._keys, key)
        return at < len(self._keys) and self._keys[at] == key

    def removed_from(self, documents: Iterable[Document], tally: Tally) -> Iterator[Document]:
        """Yield the documents that are no copies. A text file loses just the lines that are."""
        for document in documents:
            if len(self._keys) == 1:
                yield document
            elif isinstance(document, Text) and document.is_file:
                kept = self._other_lines(document, tally)
                if (first := next(kept, None)) is not None:
                    yield replace(document, pieces=itertools.chain([first], kept))
            elif all(map(self._has, keys_in(document))):
                tally.note("copies", document.place)
            else:
                yield document

    def _other_lines(self, text: Text, tally: Tally) -> Iterator[str]:
        waiting: list[str] = []  # Lines that are held out too, until it is known whether they make a copy.
        letters, is_alone = 0, True
        for line in lines(text.pieces):
            if not self._has(key_of_text(line)):
                yield from waiting
                yield line
                waiting, letters, is_alone = [], 0, False
                continue
            waiting.append(line)
            letters += letters < _TELLING_LETTERS and len(_LETTER.findall(line))
            if letters >= _TELLING_LETTERS:
                tally.note("copied_lines", text.place, count=len(waiting))
                waiting = []
        if is_alone:
            tally.note("copied_lines", text.place, count=len(waiting))
        else:
            yield from waiting
