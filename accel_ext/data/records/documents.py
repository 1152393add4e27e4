"""What a record holds: plain text, a conversation, token ids, a preference pair, or a prompt."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel_ext.data.tally import Notes

from .messages import Message


@dataclass
class Text:
    """One document. A text file comes in pieces, so that it never has to fit in memory.

    A part of a document says whether it `opens` and `closes` that. The second is known once its pieces are read.
    """

    place: str
    pieces: Iterable[str]
    is_file: bool = False
    opens: bool = True
    closes: bool = True


@dataclass
class Conversation:
    """Messages, and the `variables` that the chat template takes beside them, such as `tools`.

    It is a `pair` if the data gave its last two messages as plain strings, which need no template. If it is also
    `raw`, they are two parts of one text, and no template is applied.
    """

    place: str
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    pair: bool = False
    notes: Notes = field(default_factory=Notes)
    raw: bool = False


@dataclass
class Tokens:
    """An example that is already tokenised, and which of its tokens are labels."""

    place: str
    ids: np.ndarray
    trained: np.ndarray


@dataclass
class Preference:
    """Two conversations with the same prompt, of which the first has the better replies."""

    place: str
    chosen: Conversation
    rejected: Conversation

    @property
    def has_two_replies(self) -> bool:
        """Whether each side has a reply to train on."""
        sides = (self.chosen.messages, self.rejected.messages)
        return all(any(message.trained and not message.is_empty for message in side) for side in sides)

    @property
    def has_one_prompt(self) -> bool:
        """Whether the sides start alike, with something to reply to, and first differ in what the assistant says."""
        turns = list(zip(self.chosen.messages, self.rejected.messages, strict=False))
        start = next((at for at, (a, b) in enumerate(turns) if a != b), len(turns))
        shared = self.chosen.messages[:start]
        questions = [message for message in shared if message.role == "user"] or shared
        is_asked = any(not message.is_empty for message in questions)
        return is_asked and start < len(turns) and all(message.role == "assistant" for message in turns[start])


@dataclass
class Prompt:
    """Text to be continued or messages to be answered, and the whole `record` as JSON, for the reward functions."""

    place: str
    content: str | list[Message]
    record: str


Document = Text | Conversation | Tokens | Preference | Prompt
