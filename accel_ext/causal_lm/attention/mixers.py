"""Running a hybrid model's convolution and recurrent layers on rows, while the rest of it has no padding.

Such a layer, a mixer, carries state along its row, and would carry it from one example into the next. So its input is
gathered into one row for each example, padded on the right, and its output is gathered back. The linear layers inside
it, which are most of its work, do the reverse and see no padding either.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel_ext._private import torch_dynamo
from accel_ext._swap import Swap
from accel_ext.causal_lm.recompute import Forward, changeable_blocks, in_both_passes


class Mixer(NamedTuple):
    """A layer that needs rows, the block that it is in, and its linear layers."""

    block: nn.Module
    layer: nn.Module
    projections: tuple[nn.Module, ...]


def _is_linear(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Linear)  # peft wraps the layers that it adapts


def find(model: nn.Module) -> tuple[Mixer, ...]:
    """Find the parts of the model's blocks that have a convolution. The probe tells whether nothing else mixes."""
    return tuple(
        Mixer(block, layer, tuple(filter(_is_linear, layer.children())))
        for block in changeable_blocks(model)
        for layer in block.children()
        if any(isinstance(part, nn.Conv1d) for part in layer.children())
    )


def _in_rows(values: Tensor, to_rows: Tensor) -> Tensor:
    return values[0].index_select(0, to_rows.flatten()).unflatten(0, to_rows.shape)


def _in_one_row(values: Tensor, from_rows: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, from_rows)[None]


# These are closures, since Dynamo would compile again for each new `functools.partial` that stands for a `forward`.


def _mixing(forward: Forward, to_rows: Tensor, from_rows: Tensor) -> Forward:
    def given(value: Any) -> Any:
        is_per_token = isinstance(value, Tensor) and value.ndim > 1 and value.shape[1] == from_rows.shape[0]
        return _in_rows(value, to_rows) if is_per_token else value

    def mix(*args: Any, **kwargs: Any) -> Tensor:
        output = forward(*map(given, args), **{name: given(value) for name, value in kwargs.items()})
        return _in_one_row(output, from_rows)

    return mix


def _projecting(forward: Forward, to_rows: Tensor, from_rows: Tensor) -> Forward:
    def project(values: Tensor) -> Tensor:
        if values.shape[:-1] != to_rows.shape:
            return forward(values)
        return _in_rows(forward(_in_one_row(values, from_rows)), to_rows)

    return project


def on_rows(mixers: Sequence[Mixer], to_rows: Tensor, from_rows: Tensor) -> list[Swap]:
    """Return the swaps for one forward pass.

    `to_rows` is `[examples, width]`, and has the index of each token in the padding-free row. `from_rows` has, for each
    token of that row, its flat index in the rows.
    """
    torch_dynamo.mark_rows_dynamic(from_rows)
    torch_dynamo.mark_length_dynamic(to_rows, to_rows.shape[1])
    of_blocks: dict[nn.Module, list[Swap]] = {}
    for block, layer, projections in mixers:
        own = of_blocks.setdefault(block, [])
        own += [(layer, "forward", _mixing(layer.forward, to_rows, from_rows))]
        own += [(each, "forward", _projecting(each.forward, to_rows, from_rows)) for each in projections]
    return [swap for block, own in of_blocks.items() for swap in in_both_passes(block, own)]
