"""From a conversation to examples whose labels are what the model must generate.

Each reply follows the chat template's generation prompt for the conversation so far. Replies share an example for as
long as each prompt goes on from the text before it. Where the template rewrites earlier turns, a new example begins.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from accel_ext.data.errors import DataError
from accel_ext.data.records.cells import holds_text
from accel_ext.data.records.documents import Conversation
from accel_ext.data.records.messages import Message, function_of

from .coverage import has_calls, has_words
from .labelling import Draft, Example, Labeller
from .reasoning import inline_reasoning
from .replies import Replies
from .specials import Disguise, any_of, special_tokens
from .stops import Stop, end_of_text, find_stops, token_id
from .template import ANSWER, Refusal, Template

_PLUMBING = ("tool_call_id", "id", "type")  # Keys of a message that many templates have no use for.


class ChatEncoder:
    """Tokenises conversations. `prefix` starts an example that no template renders."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prefix: list[int],
        parse_special_tokens: bool,
        eos_token: str | None = None,
        template_name: str = "the chat template",
    ) -> None:
        self._tokenizer, self._prefix, self._parse = tokenizer, prefix, parse_special_tokens
        self._eos_token, self._template_name = eos_token, template_name
        self._special = any_of(special_tokens(tokenizer))
        self._template = Template(tokenizer)

    @cached_property
    def _labeller(self) -> Labeller:
        if not self._tokenizer.is_fast:
            raise DataError("chat data needs a tokenizer with a tokenizer.json; pass one with --tokenizer_name")
        return Labeller(self._tokenizer)

    @cached_property
    def _stops(self) -> tuple[Stop, Stop]:
        if self._tokenizer.chat_template:
            return find_stops(self._template, self._tokenizer, self._eos_token)
        end_of_text(self._tokenizer, self._eos_token)
        return (Stop(self._eos_token or self._tokenizer.eos_token),) * 2

    @cached_property
    def _stop_ids(self) -> set[int]:
        return {self._tokenizer.eos_token_id, *(token_id(self._tokenizer, stop.token) for stop in self._stops)}

    @cached_property
    def _replies(self) -> Replies:
        return Replies(self._template, self._stops)

    def encode(self, chat: Conversation, limit: int) -> tuple[list[Example], bool]:
        """Return the examples, and whether replies were left out because they start after `limit` tokens.

        What there is to tell goes to `chat.notes`.
        """
        if not self._tokenizer.chat_template and not chat.pair:
            raise DataError(
                f"{chat.place}: holds messages, but the tokenizer has no chat template; "
                "use an instruct model, or pass --chat_template FILE"
            )
        disguise = Disguise(self._special)
        rendered = chat.pair and self._is_rendered(*(message.content for message in chat.messages[-2:]))
        # A prompt with the template's tokens at both ends was rendered by its author, who meant them as tokens.
        is_framed = rendered and self._special.match(chat.messages[-2].content.lstrip())
        if not (self._parse or is_framed):
            messages = [self._disguised(message, disguise) for message in chat.messages]
            chat = replace(chat, messages=messages, variables=disguise.hide(chat.variables))
        if disguise.originals:
            chat.notes.add("spelled_out", *disguise.originals.values())
        if rendered:
            chat.notes.add("rendered")
        if rendered or chat.raw or not self._tokenizer.chat_template:
            return [self._joined(chat, disguise, limit)], False
        try:
            drafts, cut_short = self._drafts(chat, disguise, limit)
        except Refusal as refusal:
            raise DataError(f"{chat.place}: {self._template_name} {refusal}") from refusal
        return [self._labelled(draft, chat, disguise, limit) for draft in drafts], cut_short

    def _drafts(self, chat: Conversation, disguise: Disguise, limit: int) -> tuple[list[Draft], bool]:
        spelled = [self._template.spell(message) for message in chat.messages]
        drafts: list[Draft] = []
        checked, count_at = 0, float(limit)
        for index, message in enumerate(chat.messages):
            if message.role != "assistant" or not message.trained or message.is_empty:
                continue
            try:
                prompt = self._template.render(spelled[:index], True, **chat.variables)
            except Refusal:
                if any(earlier.role == "user" for earlier in chat.messages[:index]):
                    raise
                chat.notes.add("unprompted")
                continue
            # A prompt can shrink when the user speaks, as reasoning is dropped. After that, prompts only grow.
            if drafts and len(prompt) > count_at and chat.messages[index - 1].role == "user":
                if (tokens := self._labeller.count(prompt, disguise, limit)) >= limit:
                    return drafts, True
                count_at = len(prompt) * limit / max(tokens, 1)
            reply, stop = self._replies.find(spelled[:index], prompt, message, chat.variables, chat.notes)
            _note_unwritten(chat, slice(checked, index + 1), prompt + reply)
            checked = index + 1
            if not drafts or not prompt.startswith(drafts[-1].text):
                drafts.append(Draft(""))
            drafts[-1].add(prompt, reply, stop.token)
        if drafts:  # What the template writes after the last reply is read too, though nothing is learned from it.
            whole = self._template.render(spelled, **chat.variables)
            drafts[-1].text = whole if whole.startswith(drafts[-1].text) else drafts[-1].text
        return drafts, False

    def _joined(self, chat: Conversation, disguise: Disguise, limit: int) -> Example:
        """A prompt and a completion as they are, with one BOS and one token to stop on."""
        *others, prompt, completion = (message.content for message in chat.messages)
        if others or chat.variables:
            chat.notes.add("unwritten", *["a system message"] * bool(others), *map(repr, chat.variables))
        ends = [*(stop.token for stop in self._stops), *filter(None, [self._tokenizer.eos_token])]
        stop, text = next((end for end in ends if completion.rstrip().endswith(end)), None), completion.rstrip()
        if stop is None:
            stop, text = ends[0], completion + ends[0]
        draft = Draft("")
        draft.add(prompt, text, stop)
        ids, trained = self._labelled(draft, chat, disguise, limit)
        prefix = [] if ids[: len(self._prefix)].tolist() == self._prefix else self._prefix
        return np.r_[prefix, ids].astype(np.int32), np.r_[[False] * len(prefix), trained].astype(bool)

    def _labelled(self, draft: Draft, chat: Conversation, disguise: Disguise, limit: int) -> Example:
        example, last_tokens, spanned = self._labeller.label(draft, disguise, limit)
        if spanned:
            chat.notes.add("cut_border")
        if not self._stop_ids.issuperset(last_tokens):
            raise DataError(
                f"{chat.place}: {self._stops[0].token!r} is not a token of its own after this reply, "
                "so the model would not stop on it; pass a special token as --eos_token"
            )
        return example

    def _is_rendered(self, prompt: str, completion: str) -> bool:
        """Whether a prompt already has the template's frame around its question."""
        if not self._tokenizer.chat_template:
            return False
        opened = self._special.match(prompt.lstrip())
        if self._parse and opened and (opened[0] == self._tokenizer.bos_token or opened[0] in self._template.source):
            return True
        return any(prompt.rstrip().endswith(end) or (opened and end in prompt + completion) for end in self._headers)

    @cached_property
    def _headers(self) -> list[str]:
        """What the template writes between a question and its reply, if that has a special token in it."""
        before_reply = self._template.trial(Message("assistant", [ANSWER])).partition(ANSWER)[0]
        headers = (self._template.trial(prompt=True), before_reply)
        return [header.strip() for header in headers if self._special.search(header)]

    def _disguised(self, message: Message, disguise: Disguise) -> Message:
        inline = inline_reasoning(message.content) if message.role == "assistant" else None
        if inline and inline.opening and inline.closing[2:] in self._template.source:
            # These tags are the template's own way to hold reasoning, whether or not they are special tokens.
            parts = [inline.opening + disguise.hide(inline.thought) + inline.closing + disguise.hide(inline.answer)]
        else:
            parts = disguise.hide(message.parts)
        reasoning, calls, extra = disguise.hide([message.reasoning, message.calls, message.extra])
        return Message(message.role, parts, reasoning, calls, extra, message.trained)


def _note_unwritten(chat: Conversation, span: slice, text: str) -> None:
    """Tell what the template left out of `text`, of the messages that it is the first to hold."""
    notes = chat.notes
    if span.start == 0:
        names = [tool.get("name") for tool in map(function_of, chat.variables.get("tools", ())) if type(tool) is dict]
        if not has_words(text, names):
            notes.add("unwritten", "the list of tools")
    for message in chat.messages[span]:
        if message.role != "assistant" and not has_words(text, message.parts):
            notes.add("unwritten", f"a {message.role} message")
        if message.calls and not has_calls(text, message):
            notes.add("unwritten", "an earlier tool call")
        for key, value in message.extra.items():
            plumbing = key in _PLUMBING or (key, message.role) == ("name", "tool")
            if not plumbing and holds_text(value) and not has_words(text, value):
                notes.add("unused_keys", repr(key))
