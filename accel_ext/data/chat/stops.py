"""Find the tokens that end an assistant's turn, from what a chat template writes after a reply."""

import re
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from accel_ext.data.errors import DataError
from accel_ext.data.records.messages import Message

from .specials import any_of, special_tokens
from .template import ANSWER, CALL, FOLLOW_UP, NAME, RESULT, THOUGHT, TOOL_RESULT, TOOLS, VALUE, Template, shared_start


@dataclass(frozen=True)
class Stop:
    """The token that ends a turn. Where the template leaves it out of a last reply, it is added after `gap`."""

    token: str
    gap: str = ""
    in_template: bool = True


def stop_tokens(tokenizer: PreTrainedTokenizerBase, eos_token: str | None = None) -> list[int]:
    """Return the ids of the tokens that end an assistant's turn: a plain reply's first, then a tool call's.

    They are the tokens that the labels of chat data end with, so generation must stop on them. `eos_token` replaces
    the plain reply's. With no chat template, or one that writes no token after a reply, that is the tokenizer's EOS,
    which training then adds. Raises `DataError` if no token can be inferred, or `eos_token` is not one token.
    """
    if not tokenizer.chat_template:
        return [end_of_text(tokenizer, eos_token)]
    stops = find_stops(Template(tokenizer), tokenizer, eos_token)
    return list(dict.fromkeys(token_id(tokenizer, stop.token) for stop in stops))


def end_of_text(tokenizer: PreTrainedTokenizerBase, eos_token: str | None) -> int:
    """The id of the token that ends a document, or a completion that no template renders."""
    if eos_token is not None:
        return token_id(tokenizer, eos_token)
    if tokenizer.eos_token_id is None:
        raise DataError(
            "the tokenizer has no EOS token to end documents with; "
            "name one with --eos_token, or pass another --tokenizer_name"
        )
    return tokenizer.eos_token_id


def token_id(tokenizer: PreTrainedTokenizerBase, token: str) -> int:
    if token in (added := tokenizer.get_added_vocab()):
        return added[token]
    ids = tokenizer(token, add_special_tokens=False, split_special_tokens=False)["input_ids"]
    if len(ids) != 1 or ids[0] == tokenizer.unk_token_id:
        raise DataError(
            f"--eos_token {token!r} is not a single token of this tokenizer; pass one that is, "
            f"such as {tokenizer.eos_token or 'one of its special tokens'}"
        )
    return ids[0]


def find_stops(template: Template, tokenizer: PreTrainedTokenizerBase, eos_token: str | None) -> tuple[Stop, Stop]:
    """Return what ends a plain reply, and what ends a tool call."""
    if eos_token is not None:
        token_id(tokenizer, eos_token)
    reply = Message("assistant", [ANSWER])
    whole = template.trial(reply)
    if ANSWER not in whole and eos_token is None:
        raise DataError(
            "the chat template does not write a plain reply to a plain question, so the token that ends a turn "
            "cannot be inferred; fix the --chat_template, or pass --eos_token"
        )
    last = whole.rpartition(ANSWER)[2]
    earlier = _between(template.trial(reply, Message("user", [FOLLOW_UP]), prompt=True), ANSWER, FOLLOW_UP)
    # The assistant's header, whose tokens open a turn. Some templates write it unasked, after every conversation.
    prompt = template.trial(prompt=True)
    header = prompt[len(shared_start(prompt, template.trial())) :] or prompt

    # Some tokenizers do not flag their end-of-turn token as special.
    special = any_of(special_tokens(tokenizer))
    added = any_of({token for token in tokenizer.get_added_vocab() if token.strip()})
    inferred = (
        _closing(special, last, earlier, tokenizer.eos_token, header)
        or _closing(added, last, earlier, tokenizer.eos_token, header)
        or _opening_of_next(special, last, earlier)
        or _opening_of_next(added, last, earlier)
    )
    if eos_token is not None:
        given = _opening_of_next(any_of({eos_token}), last, earlier)
        plain = Stop(eos_token) if eos_token in last else given or Stop(eos_token, in_template=False)
    elif inferred:
        plain = inferred
    else:
        plain = Stop(tokenizer.convert_ids_to_tokens(end_of_text(tokenizer, None)), in_template=False)
    after_call = _after_call(template, special, added, inferred) if inferred else None
    return plain, after_call or plain


def _closing(tokens: re.Pattern[str], last: str, earlier: str, eos: str | None, header: str) -> Stop | None:
    """The token that ends a reply, given what follows the last reply and what follows an earlier one."""
    found = tokens.findall(last)
    if not found:
        return None
    # What only the last reply has ends the whole text, and not the turn.
    shared = tokens.findall(shared_start(last, earlier))
    if eos in shared:
        return Stop(str(eos))
    # A token that is part of the header, or that a role's name follows, opens the next turn.
    closing = [token for token in shared if token not in header and not re.search(re.escape(token) + r"\w", last)]
    return Stop(closing[-1] if closing else found[0])


def _opening_of_next(tokens: re.Pattern[str], last: str, earlier: str) -> Stop | None:
    """Where turns have no closing token, the model ends one by writing the token that opens the next."""
    found = tokens.search(earlier, len(last)) if earlier.startswith(last) else None
    gap = earlier[len(last) : found.start()] if found else ""
    return Stop(found[0], gap) if found and not gap.strip() else None


def _after_call(template: Template, special: re.Pattern[str], added: re.Pattern[str], plain: Stop) -> Stop | None:
    """What ends a tool call, unless the template ends it as it does a plain reply."""
    call = Message("assistant", [], calls=[CALL])
    _, written, last = template.trial(call, tools=TOOLS).rpartition(VALUE)
    if not written or plain.token in last:
        return None
    earlier = _between(template.trial(call, TOOL_RESULT, prompt=True, tools=TOOLS), VALUE, RESULT)
    second = CALL | {"id": "call00002", "function": {"name": NAME, "arguments": {"key": THOUGHT}}}
    two_calls = template.trial(Message("assistant", [], calls=[CALL, second]), tools=TOOLS)
    between_calls, after_two = _between(two_calls, VALUE, THOUGHT), two_calls.partition(THOUGHT)[2]
    if plain.token in after_two and after_two.startswith(last):  # The template closes only a list of several calls.
        return Stop(plain.token, after_two[len(last) : after_two.index(plain.token)])
    for tokens in (special, added):
        # A token that closes each of several calls does not end the turn.
        if (found := tokens.findall(last)) and last.rstrip().endswith(found[-1]) and found[-1] not in between_calls:
            return Stop(found[-1])
        if stop := _opening_of_next(tokens, last, earlier):
            return stop
    return None


def _between(text: str, one: str, other: str) -> str:
    inner, found, _ = text.partition(one)[2].partition(other)
    return inner if found else ""
