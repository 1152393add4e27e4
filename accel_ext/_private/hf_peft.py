"""peft's private APIs."""

from typing import Any

from torch import nn


def adapters_off(model: nn.Module) -> list[tuple[Any, str, bool]]:
    """Swaps under which a model is its base. `disable_adapter()` would also change which weights train."""
    return [(module, "_disable_adapters", True) for module in model.modules() if hasattr(module, "_disable_adapters")]
