"""The recipe's own errors."""

from ..data.errors import brief

__all__ = ["RecipeError", "brief"]


class RecipeError(Exception):
    """The run cannot be done as asked. The message is one line: the cause and the fix."""
