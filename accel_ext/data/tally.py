"""Counts of what was read, cut and left out."""

from dataclasses import dataclass, field

_MOST_NAMES = 8

# For each event: a verb, what is counted, the rest of the phrase, and the way out. {} stands for the event's names.
_REMARKS = {
    "other_files": ("passed over", "file", "that the folder or glob holds besides its data", ""),
    "set_aside": (
        "left out",
        "document",
        "of files or splits whose names mark them as held-out data",
        "to evaluate on such a file, pass it as --validation_file, and to train on it, name it in --train_file",
    ),
    "set_aside_unread": ("left out", "file", "named as held-out data, and could not read all of it", ""),
    "marked_held_out": ("left out", "row", "whose 'split' is {}", "to train on them, pass --columns split="),
    "copies": ("left out", "row", "that the held-out data has too", ""),
    "copied_lines": ("left out", "line", "that the held-out data has too", ""),
    "empty_files": ("skipped", "file", "with no text", ""),
    "blank_rows": ("skipped", "row", "with no text", ""),
    "unknown_rows": ("skipped", "row", "whose columns {} are not a known layout", "name them with --columns"),
    "marked_bad": (
        "left out",
        "row",
        "marked as false or 0 in {}",
        "if that column means something else, ignore it, as in --columns label=",
    ),
    "unused_columns": (
        "read",
        "row",
        "without using the columns {}",
        "to use one, name it with --columns or --text_column",
    ),
    "preferences": (
        "read",
        "row",
        "of preference data without using the replies in {}",
        "to learn from both replies, use recipes/dpo.py",
    ),
    "not_pairs": ("skipped", "row", "with text in {} but no chosen or rejected reply", "name them with --columns"),
    "unused_keys": ("kept", "example", "without using the message keys {}", "move that text into the content"),
    "unwritten": (
        "kept",
        "example",
        "in which the chat template drops {}",
        "pass a --chat_template that writes this, or move it into a user message",
    ),
    "odd_role": (
        "kept",
        "example",
        "with a role ({}) that is not system, user, assistant or tool, and so not trained on",
        "rename the role",
    ),
    "empty_turn": ("kept", "example", "with an empty message", "fill or remove it"),
    "masked_reply": (
        "kept",
        "example",
        "with a reply that is marked as not to be trained on, and so is only read",
        "remove the mark to train on it",
    ),
    "unprompted": (
        "kept",
        "example",
        "with an opening reply that the chat template has no prompt for, and so is only read",
        "put a user message before it",
    ),
    "null_argument": ("kept", "example", "with a tool argument that is null", "remove it if it stands for no argument"),
    "spelled_out": (
        "kept",
        "document",
        "in which special tokens ({}) are spelled out as characters",
        "if they are meant as tokens, pass --parse_special_tokens, or name some with --add_tokens",
    ),
    "rendered": (
        "kept",
        "example",
        "whose prompt is already rendered, and did not apply the chat template again",
        "write it as messages to have the template applied",
    ),
    "cut_border": (
        "kept",
        "example",
        "in which one token would span the border of prompt and reply, and tokenised the two apart, as in serving",
        "to avoid that, remove the space or newline from the end of the prompt or the start of the reply",
    ),
    "no_reasoning": (
        "gave",
        "example",
        "empty reasoning, since the generation prompt opens a reasoning block and the reply has none",
        "add reasoning_content, or pass a --chat_template that does not think",
    ),
    "added_stop": (
        "gave",
        "example",
        "{} after each reply, since the chat template does not end a turn with it",
        "to stop on another token, pass --eos_token",
    ),
    "split": (
        "split",
        "conversation",
        "where the chat template rewrites earlier turns, so that each reply follows its own prompt",
        "a --chat_template that keeps earlier turns as they were needs fewer tokens",
    ),
    "truncated": ("truncated", "example", "to the block size", "raise --block_size"),
    "no_answer": (
        "dropped",
        "example",
        "with no assistant reply to train on",
        'a reply needs a "role" of assistant, and some text',
    ),
    "no_labels": ("dropped", "example", "of token ids with no label", "check its labels"),
    "long_prompt": ("dropped", "example", "whose reply starts beyond the block size", "raise --block_size"),
    "no_room": (
        "dropped",
        "prompt",
        "that would leave no room for a whole completion",
        "raise --block_size, or lower --max_completion_length",
    ),
    "whole_texts": (
        "read",
        "pair",
        "with no prompt as two whole texts, with their shared start as the prompt and no chat template",
        "if they are only answers, add their prompt",
    ),
    "one_sided": ("left out", "pair", "with no reply on one side", "give both chosen and rejected some text"),
    "other_prompts": (
        "left out",
        "pair",
        "whose sides do not answer one prompt",
        "fill in the prompt, and let the sides first differ in a reply of the assistant",
    ),
    "equal_sides": ("left out", "pair", "whose two sides are equal", ""),
    "equal_when_cut": (
        "left out",
        "pair",
        "whose two sides are equal once cut to the block size",
        "raise --block_size",
    ),
}


@dataclass
class Tally:
    """Counts of what was read, and of all that was left out or changed on the way."""

    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, str] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)

    def note(self, event: str, place: str, *names: str, count: int = 1) -> None:
        """Count an event. `names` are the columns, roles or tokens that it concerns."""
        self.counts[event] = self.counts.get(event, 0) + count
        self.first_places.setdefault(event, place)
        if names:
            self.names[event] = list(dict.fromkeys([*self.names.get(event, ()), *names]))[: _MOST_NAMES + 1]

    def remarks(self) -> list[str]:
        """One line for each kind of event: its count, the first place where it happened, and the way out."""
        return [
            f"{verb} {count:,} {noun}{'s' * (count != 1)} {why.format(self._listed(event))} "
            f"(first: {self.first_places[event]}){way_out and '; '}{way_out}"
            for event, (verb, noun, why, way_out) in _REMARKS.items()
            if (count := self.counts.get(event))
        ]

    def _listed(self, event: str) -> str:
        names = self.names.get(event, [])
        return ", ".join(names[:_MOST_NAMES]) + " and more" * (len(names) > _MOST_NAMES)


class Notes:
    """What there is to tell about one document. Each event counts once, however often the document has it."""

    def __init__(self) -> None:
        self._events: dict[str, list[str]] = {}

    def add(self, event: str, *names: str) -> None:
        self._events.setdefault(event, []).extend(names)

    def tell(self, tally: Tally, place: str) -> None:
        for event, names in self._events.items():
            tally.note(event, place, *names)
