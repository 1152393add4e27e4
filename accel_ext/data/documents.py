"""What a record holds: plain text, a conversation, or token ids."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .messages import Message
from .tally import Notes


@dataclass
class Text:
    """One document. A text file comes in pieces, so that it never has to fit in memory."""

    place: str
    pieces: Iterable[str]


@dataclass
class Conversation:
    """Messages, and the `variables` that the chat template takes beside them, such as `tools`.

    It is a `pair` if the data gave its last two messages as plain strings, which need no template.
    """

    place: str
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    pair: bool = False
    notes: Notes = field(default_factory=Notes)


@dataclass
class Tokens:
    """An example that is already tokenised, and which of its tokens are labels."""

    place: str
    ids: np.ndarray
    trained: np.ndarray


Document = Text | Conversation | Tokens
