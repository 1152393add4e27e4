"""The error for data that cannot be used."""


class DataError(ValueError):
    """The data cannot be used as it is. The message is one line: the place, the cause and the fix."""
