"""What FSDP2 holds on each card beside the shards: the weights that it has gathered, and their whole gradients."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel_ext.memory.savers import blocks_in
from accel_ext.precision.layers import four_bit
from accel_ext.precision.layers.quantised import is_packed


class Unit(NamedTuple):
    """Weights that are gathered together."""

    size: int  # in bytes, once gathered
    trainable: int  # elements


class Phases(NamedTuple):
    """The bytes of an unsharded step's activations."""

    in_the_head: int
    after_forward: int
    in_the_blocks: int


class Gathering(NamedTuple):
    """One model's units, and the bytes that no card shares with another."""

    block: Unit
    end: Unit  # the head, or the embeddings if they are larger
    is_tied: bool
    itemsize: int
    trainable: int
    scales: int
    phases: Phases

    def peak(self, shards: int) -> int:
        """The most that the activations and the gathered tensors take together.

        A unit arrives in a buffer and is copied out of it, while the next one is fetched. Its gradients are copied to
        an fp32 buffer, which lives until the next unit's are.
        """
        block, end, phases = self.block, self.end, self.phases
        reducing_the_end = end.size + end.trainable * (self.itemsize * (1 + self.is_tied) + 4 + 4 / shards)
        left_by_the_end = end.size + end.trainable * self.itemsize if self.is_tied else 4 * end.trainable
        return round(
            max(
                phases.in_the_head + 2 * end.size + 4 * end.trainable,
                phases.after_forward + reducing_the_end + 2 * block.size,
                phases.in_the_blocks + left_by_the_end + 3 * block.size + block.trainable * (self.itemsize + 8),
            )
        )


def gathering_of(model: Any, itemsize: int, phases: Phases) -> Gathering:
    """`itemsize` is that of the dtype in which the model computes."""

    def unit(weights: Iterable[Tensor]) -> Unit:
        sizes = [(x.numel() * (1 if is_packed(x) else itemsize), x.numel() * x.requires_grad) for x in weights]
        return Unit(sum(size for size, _ in sizes), sum(count for _, count in sizes))

    ends: list[nn.Module] = [model.get_input_embeddings(), model.get_output_embeddings()]
    block = max(unit(block.parameters()) for block in blocks_in(list(model.modules())) or [model])
    weights = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    scales = sum(x.nbytes for weight in filter(is_packed, weights) for x in four_bit.scales_of(weight.quant_state))
    is_tied = not set(ends[0].parameters()).isdisjoint(ends[1].parameters())
    trainable = unit(model.parameters()).trainable
    return Gathering(block, max(unit(end.parameters()) for end in ends), is_tied, itemsize, trainable, scales, phases)
