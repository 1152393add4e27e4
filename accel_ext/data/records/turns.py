"""Read messages as OpenAI, ShareGPT and their relatives write them."""

import unicodedata
from typing import Any

from accel_ext.data.errors import DataError
from accel_ext.data.tally import Notes

from .cells import as_json_text, as_list, as_object, as_text, as_weight, fold, is_blank, leaves
from .columns import Columns
from .marks import is_mark, names_media
from .messages import REASONING_KEYS, Call, Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant", "ai": "assistant"} | dict.fromkeys(
    ("function", "function_response", "observation", "ipython"), "tool"
)
_SHAREGPT_NAMES = dict.fromkeys(("bot", "chatgpt", "bing", "bard"), "assistant")
_MARKS = (
    *("weight", "train", "training", "trainable", "masked"),
    *("loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"),
)
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_SAYS_SOMETHING = {"content", "value", "tool_calls", "function_call", "function_calls", *REASONING_KEYS}
_READ_HERE = {"role", "from", "content", "value", "tool_calls", "function_call", "tool_responses"}


class TurnReader:
    """Reads the messages of one record. `columns` may give the data's own keys for "role" and "content"."""

    def __init__(self, place: str, columns: Columns, notes: Notes) -> None:
        self._place, self._notes, names = place, notes, columns.names
        self._keys = {fold(names[key]): key for key in ("role", "content") if names.get(key)}

    def messages(self, value: Any, column: str) -> list[Message]:
        items = [value] if isinstance(value, dict) else as_list(value, self._place, column)
        return [message for item in items for message in self._messages(item, column)]

    def turns(self, value: Any, role: str, column: str) -> list[Message]:
        """A list of messages, or one text that `role` wrote."""
        if isinstance(value, list | dict):
            return self.messages(value, column)
        return [Message(role, [] if value is None else [as_text(value, self._place, column)])]

    def _messages(self, item: Any, column: str) -> list[Message]:
        if isinstance(item, str) and item.lstrip().startswith("{"):  # Parquet's JSON type comes as text.
            item = as_object(item, self._place, column)
        given = {self._key(key): value for key, value in item.items()} if isinstance(item, dict) else {}
        # Arrow gives every message the keys of all the others, as nulls, and templates test for keys.
        present = {key: value for key, value in given.items() if value is not None}
        role = present.get("role", present.get("from"))
        if not isinstance(role, str) or not given.keys() & _SAYS_SOMETHING:
            raise DataError(
                f'{self._place}: each message needs a "role" and a "content", but one is {item!r:.80}; '
                "if its keys have other names, pass --columns role=KEY content=KEY"
            )
        role = fold(unicodedata.normalize("NFKC", role)).rstrip(".:")
        role = _OTHER_NAMES.get(role, role)
        role = role if "role" in present else _SHAREGPT_NAMES.get(role, role)
        content = present.get("content", present.get("value"))
        calls = present.get("tool_calls") or present.get("function_call")
        if role in ("function_call", "tool_call"):  # ShareGPT gives a call a turn of its own.
            role, content, calls = "assistant", None, content
        if role not in _ROLES:
            self._notes.add("odd_role", role)

        message = Message(role, [], calls=self._calls(calls), trained=self._is_trained(present, role))
        self._read_content(content, message)
        for key, value in present.items():
            if key in REASONING_KEYS and role == "assistant":
                self._add_reasoning(value, key, message)
            elif key not in _READ_HERE and key not in _MARKS:
                if names_media(key, value):
                    raise self._not_text(key)
                as_json_text(value, self._place, key)
                message.extra[key] = value
        return self._with_results(message, present.get("tool_responses"))

    def _key(self, key: str) -> str:
        known = fold(key) in _READ_HERE or fold(key) in _MARKS or fold(key) in REASONING_KEYS
        return self._keys.get(fold(key), fold(key) if known else key)

    def _is_trained(self, item: dict[str, Any], role: str) -> bool:
        """Whether a message, or a part of one, is a label. A mark that cannot be honoured is an error."""
        is_reply = trained = role == "assistant"
        for key, value in item.items():
            weight = as_weight(value)
            # Some data uses "label" for a rating in words, so only a truth or a number counts.
            is_label = key == "label" and is_reply and weight is not None
            if is_blank(value) or not (is_label or key in _MARKS):
                if is_mark(key, value):
                    raise DataError(
                        f"{self._place}: a message's {key!r} cannot be honoured; a reply is trained on whole or "
                        'not at all, so write "weight": 1 or 0 in its place'
                    )
                continue
            weight = float(not weight) if key == "masked" and weight is not None else weight
            if weight is None or (not is_label and 0 < weight != 1):
                raise DataError(
                    f"{self._place}: a message's {key!r} is {value!r:.40}, but all labels weigh the same; "
                    "write 0, 1, false or true"
                )
            if weight > 0 and not is_reply:
                raise DataError(
                    f"{self._place}: {key!r} asks to train on a {role} message, but only the assistant's are "
                    "trained on; remove that mark"
                )
            trained &= weight > 0
        if is_reply and not trained:
            self._notes.add("masked_reply")
        return trained

    def _read_content(self, content: Any, message: Message) -> None:
        if message.role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
            content = as_json_text(content, self._place, "content")
        for part in content if isinstance(content, list) else [] if content is None else [content]:
            if isinstance(part, dict):
                self._read_part({key: value for key, value in part.items() if value is not None}, message)
            else:
                message.parts.append(as_text(part, self._place, "content"))

    def _read_part(self, part: dict[str, Any], message: Message) -> None:
        # Bedrock's parts have no type, but one key that names it.
        kind = str(part.get("type") or ("text" if part.keys() & {"text", "value"} else next(iter(part), "empty")))
        text, is_reply = part.get("text", part.get("value")), message.role == "assistant"
        if not self._is_trained(part, message.role) and is_reply and message.trained:
            raise DataError(
                f"{self._place}: one part of a reply is marked as not to be trained on, but a reply is "
                "trained on whole; remove that part, or mark the whole message"
            )
        if is_reply and kind in ("thinking", "reasoning"):
            self._add_reasoning(part.get(kind) or text, kind, message)
        elif is_reply and kind == "reasoningContent":
            reasoning = as_object(as_object(part[kind], self._place, kind).get("reasoningText"), self._place, kind)
            self._add_reasoning(reasoning.get("text"), kind, message)
        elif is_reply and kind == "tool_call" and text:
            message.calls += self._calls(text)
        elif kind.endswith("text") and isinstance(text, str):
            message.parts.append(as_text(text, self._place, "content"))
        elif "tool" in kind.lower():
            raise DataError(
                f"{self._place}: a message has a {kind} part, which is not read; write calls under the message's "
                '"tool_calls", and each result as a message with the role "tool"'
            )
        else:
            raise self._not_text(kind)

    def _not_text(self, kind: str) -> DataError:
        return DataError(
            f"{self._place}: a message has a part that is not text ({kind}); only text is trained on, "
            "so remove the part or the example"
        )

    def _add_reasoning(self, value: Any, name: str, message: Message) -> None:
        if not is_blank(value) and (text := as_text(value, self._place, name)) != message.reasoning:
            message.reasoning = f"{message.reasoning}\n{text}" if message.reasoning else text

    def _calls(self, value: Any) -> list[Call]:
        if is_blank(value):
            return []
        several = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
        items = as_list(value, self._place, "tool_calls") if several else [value]
        return [self._call(as_object(item, self._place, "tool_calls")) for item in items]

    def _call(self, call: Call) -> Call:
        call = {key: value for key, value in call.items() if value is not None}
        nested = "function" in call
        function = as_object(call["function"], self._place, "function") if nested else call
        if not isinstance(function.get("name"), str) or not function["name"].strip():
            raise DataError(f'{self._place}: each tool call needs a "name", but one is {call!r:.80}')
        # Left under another key, the arguments would be written by no template.
        key = next((key for key in _ARGUMENTS if function.get(key) is not None), None)
        if key or nested:
            given = function[key] if key else next((call.pop(key) for key in _ARGUMENTS if key in call), None)
            arguments = {} if is_blank(given) else as_object(given, self._place, "arguments")
            function = {name: value for name, value in function.items() if name != key} | {"arguments": arguments}
            if any(leaf is None for leaf in leaves(arguments)):
                self._notes.add("null_argument")
        as_json_text(function, self._place, "tool_calls")
        return call | {"function": function} if nested else function

    def _with_results(self, message: Message, responses: Any) -> list[Message]:
        """Move the tools' output out of an assistant's message, where it would become a label."""
        if is_blank(responses):
            return [message]
        results = []
        for item in as_list(responses, self._place, "tool_responses"):
            response = as_object(item, self._place, "tool_responses")
            results.append(Message("tool", [], extra={"name": response["name"]} if response.get("name") else {}))
            self._read_content(response.get("response", response), results[-1])
        answer = [Message(message.role, message.parts, trained=message.trained)] if message.content else []
        message.parts = []
        return [message] * bool(message.calls or message.reasoning) + results + answer


def _are_parts(content: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "image", "image_url", "audio", "input_audio", "video")
    return (
        isinstance(content, list) and bool(content) and all(type(p) is dict and p.get("type") in kinds for p in content)
    )
