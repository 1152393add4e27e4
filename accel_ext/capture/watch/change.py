"""A change to something that a probe, a compiled rewrite or a graph relies on."""

from typing import NamedTuple


class Change(NamedTuple):
    """`subject` is the name of a variable that the loss reads, or else a description of what changed."""

    subject: str
    is_variable: bool = False
    needs_a_check: bool = True  # not for a library's hooks, such as a profiler's

    def __str__(self) -> str:
        return f"`{self.subject}`" if self.is_variable else self.subject
