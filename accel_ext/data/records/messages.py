"""One message of a conversation, in a form that depends on neither the data's layout nor the template."""

from dataclasses import dataclass, field
from typing import Any

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# A tool call as the data has it, with or without OpenAI's "function" level. Its arguments are an object.
Call = dict[str, Any]


@dataclass
class Message:
    """`parts` is the content: one text, several, or none where it is null. `extra` goes to the template unread."""

    role: str
    parts: list[str]
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    trained: bool = True

    @property
    def content(self) -> str:
        return "\n".join(self.parts)

    @property
    def is_empty(self) -> bool:
        # Some data has its tool calls as ready-made text, under "function_calls".
        return not (self.content.strip() or self.calls or self.reasoning or self.extra.get("function_calls"))


def function_of(call: Call) -> dict[str, Any]:
    """The part of a tool call that holds its name and arguments."""
    return call.get("function", call)
