"""A run that version 0.2.0 or an earlier one began keeps its data: the labels, the held-out share and the order."""

import json

from ..data.splits import RULES
from .options import Options
from .released import saved_settings


def keeps_released_data(options: Options) -> bool:
    """Whether the run resumes such a one. Its position, and its losses so far, mean nothing on other rows."""
    saved = saved_settings(options)
    return saved is not None and not json.loads(saved["the tokenised data"]).startswith(RULES)
