"""The text that a model must write for one reply, after the chat template's generation prompt.

The conversation is rendered up to the reply with the generation prompt, and again with the reply as its last message.
What the second has beyond the first is the reply. Later turns play no part, since templates rewrite earlier ones.
"""

import re
from dataclasses import replace
from typing import Any

from accel_ext.data.records.messages import Message
from accel_ext.data.tally import Notes

from .coverage import has_calls, has_text
from .reasoning import inline_reasoning, just_closed, left_open, without_tags
from .stops import Stop
from .template import ANSWER, CALL, THOUGHT, TOOLS, Refusal, Spelled, Template, marker, shared_start

_PLACEHOLDER, _ANCHOR = marker(10), marker(11)
_FIRST_CALL_MARKER = 100
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]{0,64}\Z")
_SWITCH = re.compile(r"\b\w*(?:think|reason)\w*\b")


class Replies:
    """Finds replies under one template. `stops` end a plain reply and a tool call."""

    def __init__(self, template: Template, stops: tuple[Stop, Stop]) -> None:
        self._template, self._stops = template, stops
        self._trials: dict[tuple[Any, ...], str] = {}

    def find(
        self, history: list[Spelled], prompt: str, message: Message, variables: dict[str, Any], notes: Notes
    ) -> tuple[str, Stop]:
        """Return what follows `prompt`, through the token that ends the turn, and that token.

        Raises `Refusal` rather than lose any piece of the message.
        """
        inline = None if message.reasoning else inline_reasoning(message.content)
        if inline and inline.closing in self._trial(variables, reasoning=True).partition(THOUGHT)[2]:
            reasoning = inline.thought.strip("\n") if inline.thought.strip() else ""
            message, inline = replace(message, parts=[inline.answer.lstrip("\n")], reasoning=reasoning), None
        if (message.reasoning or (inline and inline.opening and inline.thought.strip())) and just_closed(prompt):
            raise self._no_room_to_reason(variables)

        text = self._written(history, prompt, message, variables)
        contents = [inline.thought, inline.answer] if inline else message.parts
        if not all(has_text(text, content) for content in contents):
            # The template cuts the content, so it gets a placeholder that it has no reason to cut.
            text = self._written(history, prompt, replace(message, parts=[_PLACEHOLDER]), variables)
            text = text.replace(_PLACEHOLDER, message.content)
        text, wrote_reasoning = _with_reasoning_closed(prompt, text, message, notes)
        text, stop = self._through_stop(text, message, variables, notes)

        if message.calls or message.reasoning:
            self._check_shape(message, variables, wrote_reasoning)
        if not has_text(text, message.reasoning):
            raise self._no_room_to_reason(variables)
        if not all(has_text(text, content) for content in contents):
            raise _drops("the content of a reply")
        if not has_calls(text, message):
            raise _drops("tool calls, or some of their arguments")
        return text, stop

    def _written(self, history: list[Spelled], prompt: str, message: Message, variables: dict[str, Any]) -> str:
        """All that the template writes for `message` beyond its prompt."""
        reply = self._template.spell(message)
        whole = self._template.render([*history, reply], **variables)
        if whole.startswith(prompt):
            return whole[len(prompt) :]

        usual_prompt = self._trial(variables, prompt=True)
        usual_extra, usual_reply = _beyond_shared(usual_prompt, self._trial(variables))
        extra, text = _beyond_shared(prompt, whole)
        if extra.strip() not in usual_prompt and history:
            # The two differ in earlier turns as well, so compare only what follows the last of those.
            anchored = [*history[:-1], _anchored(history[-1])]
            _, in_prompt, prompt_end = self._template.render(anchored, True, **variables).rpartition(_ANCHOR)
            _, in_whole, whole_end = self._template.render([*anchored, reply], **variables).rpartition(_ANCHOR)
            if in_prompt and in_whole:
                extra, text = _beyond_shared(prompt_end, whole_end)

        # A prompt may hold more than a finished turn does, such as an empty thought. It may not hold something else.
        if extra.strip():
            if message.reasoning and not left_open(prompt):
                raise self._no_room_to_reason(variables)
            other_header = usual_extra.strip() and without_tags(usual_reply.partition(ANSWER)[0]).strip()
            if other_header or extra.strip() not in usual_prompt:
                raise Refusal(
                    f"ends its generation prompt with {extra[-60:]!r}, but starts this reply with {text[:60]!r}, "
                    "so the model would be trained on another prompt than it is served with; "
                    "pass a --chat_template in which the two agree"
                )
            if (closing := just_closed(prompt)) and text.lstrip().startswith(closing):
                return text.lstrip().removeprefix(closing).lstrip("\n")
        return text

    def _through_stop(self, text: str, message: Message, variables: dict[str, Any], notes: Notes) -> tuple[str, Stop]:
        stops = self._stops[::-1] if message.calls else self._stops
        usual_ending = self._trial(variables).partition(ANSWER)[2]
        for stop in stops:
            # Count from the end, since the reply's own text may hold the token too.
            written = usual_ending.count(stop.token)
            if stop.token not in text or not (written or text.rstrip().endswith(stop.token)):
                continue
            body = text.rsplit(stop.token, written or 1)[0]
            if message.calls and body.count(stop.token) > str(message).count(stop.token):
                raise Refusal(
                    f"ends the turn with {stop.token} in the middle of this reply, where the model would stop; "
                    "give each tool call a message of its own, or pass another --chat_template"
                )
            return body + stop.token, stop
        if not stops[0].in_template:
            notes.add("added_stop", stops[0].token)
        return text + stops[0].gap + stops[0].token, stops[0]

    def _check_shape(self, message: Message, variables: dict[str, Any], wrote_reasoning: bool) -> None:
        """Try a made-up reply with the same pieces. A real piece that is dropped may also occur in another."""
        content, calls = bool(message.content.strip()), len(message.calls)
        text = self._trial(variables, content=content, reasoning=bool(message.reasoning), calls=calls)
        if not text:
            return
        written = [all(word in text for word in _call_markers(index)) for index in range(calls)]
        if not all(written):
            if any(written):
                raise _drops("all but one of a message's tool calls", "give each call a message of its own")
            raise _drops("tool calls", "remove the examples that have them")
        if content and ANSWER not in text:
            raise _drops("the content of a reply that also has tool calls", "remove that content")
        if message.reasoning and not wrote_reasoning and THOUGHT not in text:
            raise self._no_room_to_reason(variables)

    def _trial(
        self,
        variables: dict[str, Any],
        *,
        prompt: bool = False,
        content: bool = True,
        reasoning: bool = False,
        calls: int = 0,
    ) -> str:
        """What follows a made-up question: the generation prompt, or a made-up reply with these pieces."""
        switches = {name: value for name, value in variables.items() if name not in ("tools", "documents")}
        key = (repr(switches), prompt, content, reasoning, calls)
        if key not in self._trials:
            made_up = [
                CALL | {"function": {"name": name, "arguments": {"key": value}}}
                for name, value in map(_call_markers, range(calls))
            ]
            reply = [] if prompt else [Message("assistant", [ANSWER] * content, THOUGHT * reasoning, made_up)]
            tools: dict[str, Any] = {"tools": TOOLS} if calls else {}
            self._trials[key] = self._template.trial(*reply, prompt=prompt, **tools, **switches)
        return self._trials[key]

    def _no_room_to_reason(self, variables: dict[str, Any]) -> Refusal:
        if not self._takes_reasoning(variables):
            for name in dict.fromkeys(_SWITCH.findall(self._template.source)):
                if self._takes_reasoning(variables | {name: True}):
                    return Refusal(
                        f"leaves no room for reasoning unless {name} is set; add the column "
                        f'"chat_template_kwargs": {{"{name}": true}}, or pass a --chat_template that starts with '
                        f"{{% set {name} = true %}}"
                    )
        return _drops("the reasoning of a reply", "move the reasoning into the content, or remove it")

    def _takes_reasoning(self, variables: dict[str, Any]) -> bool:
        prompt, whole = self._trial(variables, prompt=True), self._trial(variables, reasoning=True)
        return bool(left_open(prompt)) or (whole.startswith(prompt) and THOUGHT in whole)


def _with_reasoning_closed(prompt: str, text: str, message: Message, notes: Notes) -> tuple[str, bool]:
    """Close a reasoning block that the prompt leaves open.

    Some prompts open a reasoning block that the template never fills or closes. Also return whether this did.
    """
    if not (tags := left_open(prompt)):
        return text, False
    opening, gap, closing = tags
    if text.lstrip().startswith(opening):
        text = text.lstrip().removeprefix(opening).removeprefix(gap)
    if message.reasoning and text.lstrip().startswith(closing):
        return message.reasoning.strip("\n") + gap + text.lstrip(), True
    if closing in text:
        return text, False
    if not message.reasoning:
        notes.add("no_reasoning")
    return message.reasoning.strip("\n") + gap + closing + 2 * gap + text, True


def _beyond_shared(prompt: str, whole: str) -> tuple[str, str]:
    """What each text has beyond the start that they share."""
    shared = shared_start(prompt, whole)
    if len(shared) < len(prompt) and (half := _HALF_A_TAG.search(shared, max(0, len(shared) - 65))):
        shared = shared[: half.start()]
    return prompt[len(shared) :], whole[len(shared) :]


def _anchored(message: Spelled) -> Spelled:
    as_parts = isinstance(message["content"], list)
    return message | {"content": [{"type": "text", "text": _ANCHOR}] if as_parts else _ANCHOR}


def _call_markers(index: int) -> tuple[str, str]:
    return marker(_FIRST_CALL_MARKER + 2 * index), marker(_FIRST_CALL_MARKER + 2 * index + 1)


def _drops(what: str, way_out: str = "change the example") -> Refusal:
    return Refusal(f"drops {what}, which the model would then not learn; pass another --chat_template, or {way_out}")
