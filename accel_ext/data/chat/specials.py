"""A tokenizer's special tokens, and text that only looks like them."""

import re
from typing import Any

from transformers import PreTrainedTokenizerBase


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    flagged = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    return flagged | set(tokenizer.all_special_tokens)


def any_of(tokens: set[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of `tokens`, in a group."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")


class Disguise:
    """Keeps users' look-alikes of special tokens apart from a template's own tokens, while the template is rendered.

    Each look-alike gets a private-use character for its first one, which keeps its length.
    """

    def __init__(self, special: re.Pattern[str]) -> None:
        self._special = special
        self.originals: dict[str, str] = {}

    def hide(self, value: Any) -> Any:
        """The same strings, lists and objects, with the look-alikes disguised."""
        if isinstance(value, str):
            return self._special.sub(self._hide_token, value)
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return value

    def _hide_token(self, token: re.Match[str]) -> str:
        disguised = chr(0xF0000 + ord(token[0][0]) % 0xFFFE) + token[0][1:]
        self.originals[disguised] = token[0]
        return disguised

    def parts(self, text: str) -> list[tuple[str, bool]]:
        """Cut a rendered text into the template's special tokens, and text (True) with the disguises taken off."""
        if not self.originals:
            return [(text, False)]
        disguised = any_of(set(self.originals))
        return [
            (disguised.sub(lambda match: self.originals[match[0]], part), index % 2 == 0)
            for index, part in enumerate(self._special.split(text))
        ]
