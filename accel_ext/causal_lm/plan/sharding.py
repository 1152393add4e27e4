"""What FSDP2 holds on each card beside the shards: the weights that it has gathered, and their whole gradients."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel_ext.capture.audit.hazards import tensors_in
from accel_ext.memory.savers import blocks_in
from accel_ext.precision.layers import four_bit
from accel_ext.precision.layers.quantised import is_packed


class Unit(NamedTuple):
    """Weights that are gathered together."""

    size: int  # in bytes, once gathered
    trainable: int  # elements


class Marks:
    """The peak of each phase of one unsharded step, in bytes of activations. `live` counts them."""

    def __init__(self, model: Any, live: Any) -> None:
        self._live, self.block_input, self.kept = live, 0, 0
        self.peaks: dict[str, int] = {}
        model.get_output_embeddings().register_forward_pre_hook(lambda *_: self.end("forward"))
        if blocks := blocks_in(list(model.modules())):
            blocks[0].register_forward_pre_hook(lambda _, args: self._end_in_backward("blocks", args))
            blocks[-1].register_forward_hook(lambda _, args, output: self._end_in_backward("head's backward", output))

    def end(self, phase: str) -> None:
        self.kept = self.kept or self._live.now
        self.peaks[phase] = max(self.peaks.get(phase, 0), self._live.take_peak())

    def _end_in_backward(self, phase: str, values: Any) -> None:
        for hidden in tensors_in(values)[:1]:
            self.block_input = hidden.nbytes
            if hidden.requires_grad:
                hidden.register_hook(lambda _: self.end(phase))


class Phases(NamedTuple):
    """The bytes of activations, less any gradient of the head."""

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


def gathering_of(model: Any, itemsize: int, marks: Marks) -> Gathering:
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
    # A compact head has no fp32 buffer to add to, so its whole gradient has been counted already.
    counted = sum(4 * x.numel() for x in ends[1].parameters() if x.requires_grad and x.element_size() == 2)
    in_the_blocks = max(marks.peaks.get("forward", 0), marks.peaks.get("blocks", marks.peaks["backward"]))
    phases = Phases(marks.peaks["head"] - counted, marks.kept, in_the_blocks)
    return Gathering(block, max(unit(end.parameters()) for end in ends), is_tied, itemsize, trainable, scales, phases)
