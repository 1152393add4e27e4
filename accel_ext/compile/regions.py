"""Splitting a model into the pieces that are compiled, so that repeated blocks share one graph."""

from collections import Counter
from typing import Any

from torch import nn


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    blocks = [c for c in module if next(c.children(), None) is not None and not isinstance(c, nn.ModuleList)]
    counts = Counter(map(type, blocks))
    return [block for block in blocks if counts[type(block)] > 1]


def has_repeated_blocks(module: nn.Module) -> bool:
    return any(map(_repeated_blocks, module.modules()))


def regions_of(module: nn.Module) -> list[nn.Module]:
    """Each repeated block, and each part beside them that has weights and is more than one kernel already."""
    blocks = _repeated_blocks(module)
    regions = []
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_primitive = type(child).__module__.startswith("torch.") and next(child.children(), None) is None
        if child in blocks:
            regions.append(child)
        elif is_container or has_repeated_blocks(child):
            regions += regions_of(child)
        elif not is_primitive and next(child.parameters(), None) is not None:
            regions.append(child)
    return list(dict.fromkeys(regions))


def compile_in_place(model: nn.Module, options: dict[str, Any]) -> None:
    """Regional compilation for a stock loop. A step masks it and compiles the same regions itself."""
    for region in regions_of(model) if has_repeated_blocks(model) else [model]:
        region.compile(**options)
