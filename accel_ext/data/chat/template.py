"""Render messages with a chat template, in the form that this template reads.

Templates disagree: content is a string or a list of parts, and a tool call's arguments are an object or JSON text.
Given the wrong form, many write nothing and raise nothing. So each form is tried on a small made-up conversation.
"""

import itertools
import json
import os
import re
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
from transformers import PreTrainedTokenizerBase

from accel_ext.data.records.messages import REASONING_KEYS, Call, Message, function_of
from accel_ext.errors import brief

Spelled = dict[str, Any]  # A message as the template takes it.


def marker(number: int) -> str:
    """A word that no template writes by itself, and that survives trimming and escaping."""
    return f"zq{number}x7k"


QUESTION, ANSWER, FOLLOW_UP, NAME, VALUE, RESULT, THOUGHT = map(marker, range(7))

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": _PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": NAME, "arguments": {"key": VALUE}}}
TOOL_RESULT = Message("tool", [RESULT], extra={"name": NAME, "tool_call_id": "call00001"})


class Refusal(Exception):
    """The template cannot be used for a conversation. The message goes on from "the chat template ..."."""


class CallForm(NamedTuple):
    """One way to hand a tool call to a template."""

    nested: bool  # The name and the arguments stand under "function".
    as_text: bool  # The arguments are JSON text.
    null_content: bool  # A message with no content has None, and not an empty string.


class Template:
    """A tokenizer's chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        named = tokenizer.chat_template
        self.source: str = "".join(named.values()) if isinstance(named, dict) else named or ""
        self._last: tuple[Any, str] = (None, "")
        self._joins: dict[str, bool] = {}
        self._call_endings: dict[CallForm, str | None] = {}

    def render(self, messages: list[Spelled], prompt: bool = False, **variables: Any) -> str:
        """The conversation as text, followed by the generation prompt if `prompt`."""
        request = (messages, prompt, variables)
        if request == self._last[0]:  # A whole conversation is asked for again, just after its last reply.
            return self._last[1]
        try:
            (text,) = self._tokenizer.apply_chat_template(
                [messages], add_generation_prompt=prompt, tokenize=False, **variables
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise Refusal(
                f"refuses this example ({brief(error):.300}); change the example, or pass another --chat_template"
            ) from error
        self._last = (request, text)
        return text

    def trial(self, *messages: Message, prompt: bool = False, **variables: Any) -> str:
        """What the template writes after a made-up question that `messages` follow. Empty if it refuses them."""
        spelled = [*self._opening[0], *map(self.spell, messages)]
        return self._attempt(spelled, prompt, **variables).rpartition(QUESTION)[2]

    def _attempt(self, messages: list[Spelled], prompt: bool = False, **variables: Any) -> str:
        try:
            return self.render(messages, prompt, **variables)
        except Refusal:
            return ""

    @cached_property
    def _opening(self) -> tuple[list[Spelled], bool]:
        """The shortest start of a conversation that the template takes, and whether its content must be parts."""
        for system, as_parts in itertools.product(([], [("system", "Help.")]), (False, True)):
            turns = [*system, ("user", QUESTION), ("assistant", ANSWER)]
            messages = [{"role": role, "content": _parts([text]) if as_parts else text} for role, text in turns]
            text = self._attempt(messages)
            if QUESTION in text and ANSWER in text and not _shows_parts(text):
                return messages[:-1], as_parts
        return [{"role": "user", "content": QUESTION}], False

    def spell(self, message: Message) -> Spelled:
        """The message in the form that this template reads."""
        spelled = {"role": message.role, "content": self._content(message), **message.extra}
        if message.reasoning:
            spelled |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        if message.calls:
            nested, null = "function" in message.calls[0], not message.parts
            nulls = (False,) if message.content else (null, not null)
            forms = map(CallForm._make, itertools.product((nested, not nested), (False, True), nulls))
            form = next(filter(self._writes_calls, forms), CallForm(nested, False, False))
            spelled["tool_calls"] = [_call(call, form) for call in message.calls]
            if form.null_content:
                spelled["content"] = None
        return spelled

    def _content(self, message: Message) -> Any:
        if len(message.parts) > 1 and self._joins_parts(message.role):
            return _parts(message.parts)
        return _parts([message.content]) if self._opening[1] else message.content

    def _joins_parts(self, role: str) -> bool:
        if role not in self._joins:
            opening, message = self._opening[0], {"role": role, "content": _parts([FOLLOW_UP, THOUGHT])}
            if role == "tool":
                call = self.spell(Message("assistant", [], calls=[CALL]))
                messages = [*opening, call, message | TOOL_RESULT.extra]
            else:
                messages = {"system": [message, opening[-1]], "user": [*opening[:-1], message]}.get(
                    role, [*opening, message]
                )
            text = self._attempt(messages)
            self._joins[role] = FOLLOW_UP in text and THOUGHT in text and not _shows_parts(text)
        return self._joins[role]

    def _writes_calls(self, form: CallForm) -> bool:
        ending = self._after_call(form)
        # Some templates write the end of a turn only along with its content.
        cut_short = len(ending or "") < len(self._after_call(form._replace(null_content=False)) or "")
        return ending is not None and not cut_short

    def _after_call(self, form: CallForm) -> str | None:
        """What follows the arguments of a tool call in this form, or None if the call is not written."""
        if form not in self._call_endings:
            content = None if form.null_content else self._content(Message("assistant", []))
            message = {"role": "assistant", "content": content, "tool_calls": [_call(CALL, form)]}
            text = self._attempt([*self._opening[0], message], tools=TOOLS).rpartition(QUESTION)[2]
            as_python = "None" in text or repr({"key": VALUE}) in text
            written = NAME in text and VALUE in text and not as_python
            self._call_endings[form] = text.rpartition(VALUE)[2] if written else None
        return self._call_endings[form]


def shared_start(one: str, other: str) -> str:
    """The longest text that both start with."""
    return os.path.commonprefix([one, other])  # noqa: RUF071 (these are not paths)


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _shows_parts(text: str) -> bool:
    """Whether the template printed a list of parts as it is, in place of their text."""
    return bool(re.search(r"""["']text\\?["']: ?\\?["']zq""", text))


def _call(call: Call, form: CallForm) -> Call:
    function = function_of(call)
    if form.as_text:
        function = function | {"arguments": json.dumps(function.get("arguments", {}), ensure_ascii=False)}
    if "function" in call:
        outer = {key: value for key, value in call.items() if key != "function"}
        return call | {"type": call.get("type", "function"), "function": function} if form.nested else outer | function
    if not form.nested:
        return function
    outer = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return outer | {"type": "function", "function": {"name": call["name"], "arguments": function.get("arguments", {})}}
