"""Counts of what was read, cut and left out."""

from dataclasses import dataclass, field

_REMARKS = {
    "other_files": ("passed over", "file", "that the folder or glob holds besides its data"),
    "empty_files": ("skipped", "file", "with no text"),
    "blank_rows": ("skipped", "row", "with no text"),
    "odd_role": ("kept", "example", "with a role that is not system, user, assistant or tool, and so not trained on"),
    "empty_turn": ("kept", "example", "with an empty message"),
    "truncated": ("truncated", "example", "to the block size"),
    "no_answer": ("dropped", "example", "with no assistant reply"),
    "long_prompt": ("dropped", "example", "whose reply starts beyond the block size"),
}


@dataclass
class Tally:
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, str] = field(default_factory=dict)

    def note(self, event: str, place: str) -> None:
        self.counts[event] = self.counts.get(event, 0) + 1
        self.first_places.setdefault(event, place)

    def remarks(self) -> list[str]:
        """One phrase for each kind of event, with the first place where it happened."""
        return [
            f"{verb} {count:,} {noun}{'s' * (count != 1)} {why} (first: {self.first_places[event]})"
            for event, (verb, noun, why) in _REMARKS.items()
            if (count := self.counts.get(event))
        ]
