"""The recipe's own errors."""

from collections.abc import Callable
from typing import Any

from accelerate import PartialState

from accel_ext.distributed import all_or_none


class RecipeError(Exception):
    """The run cannot be done as asked. The message is one line: the cause and the fix."""


class Mistakes(RecipeError):
    """All that is wrong with the options, so that one launch shows it."""

    def __init__(self, found: list[str]) -> None:
        numbered = " ".join(
            f"({number}) {mistake}{'.' * (mistake[-1] != '?')}" for number, mistake in enumerate(found, 1)
        )
        super().__init__(found[0] if len(found) == 1 else f"{len(found)} mistakes: {numbered}")
        self.found = found


def on_main(action: Callable[[], Any], errors: tuple[type[Exception], ...], kind: type[Exception]) -> Any:
    """Run `action` on the main process. If it raises one of `errors`, every process raises a `kind`."""
    return all_or_none(action if PartialState().is_main_process else lambda: None, errors, kind)
