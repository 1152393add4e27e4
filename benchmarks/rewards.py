"""The reward function of the GRPO benchmark, in a file that `--reward` can load."""

from typing import Any


def brevity(completions: list[Any], **_: Any) -> list[float]:
    """It differs within every group, so that no contender can leave a backward pass out."""
    return [-len(reply[0]["content"]) - index / 100 for index, reply in enumerate(completions)]
