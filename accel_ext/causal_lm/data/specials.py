"""A tokenizer's special tokens, and text that only looks like them."""

import re
from typing import Any


def special_tokens(tokenizer: Any) -> set[str]:
    flagged = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    return flagged | set(tokenizer.all_special_tokens)


def any_of(tokens: set[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of `tokens`, in a group."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")
