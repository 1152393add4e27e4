"""Finding the rates of dropout, and of other noise, in a model."""

import re
from collections.abc import Iterable

from torch import nn

NAMES_A_RATE = re.compile("drop|jitter")


def rates_in(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Return each module that keeps such a rate, with the attribute's name. The rate may be zero."""
    return [
        (module, name)
        for module in modules
        for name, value in vars(module).items()
        if type(value) in (float, int)
        if NAMES_A_RATE.search(type(module).__name__.lower() if name == "p" else name)
    ]


def is_on(rate: object) -> bool:
    return type(rate) is float and 0 < rate < 1
