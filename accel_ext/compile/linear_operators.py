"""The two operators through which a compiled backward pass adds a weight's gradient to its buffer.

One compiled graph serves every block of a model, so it is told which buffer by an input: a handle, which is a tensor
that only has an address. The handle is also what needs a gradient, in place of the weight, so that autograd and the
compiler keep the operator.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from accel_ext.optim.buffers.products import ProductSink

_sinks: weakref.WeakValueDictionary[int, ProductSink] = weakref.WeakValueDictionary()
_library = torch.library.Library("accel_ext", "FRAGMENT")
# Compile caches know an operator by its name alone, so a change to what `tap` traces needs a new name.
_library.define("tap(Tensor output, Tensor input, Tensor handle, bool transposed) -> Tensor")
_library.define("add_to_sink(Tensor left, Tensor right, Tensor handle) -> Tensor")
tap, add_to_sink = torch.ops.accel_ext.tap.default, torch.ops.accel_ext.add_to_sink.default


def handle_of(sink: ProductSink, device: torch.device) -> Tensor:
    handle = torch.zeros(1, device=device, requires_grad=True)
    _sinks[handle.data_ptr()] = vars(handle)["_accel_ext_sink"] = sink
    return handle


def sink_of(tensor: Tensor) -> ProductSink | None:
    """Return the sink that this tensor stands for, if it is a handle."""
    return getattr(tensor, "_accel_ext_sink", None)


def add_by_handle(left: Tensor, right: Tensor, handle: Tensor) -> Tensor:
    """Implement `add_to_sink`. Its result is never read."""
    _sinks[handle.data_ptr()].add(left.t(), right)
    return torch.empty_like(handle)


class _Tap(torch.autograd.Function):
    """Passes on a linear layer's output, and in backward sees its gradient. A `transposed` weight is `[in, out]`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, handle: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(input, handle)
        ctx.transposed = transposed
        return output.clone()  # the compiler drops it

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor, None]:
        input, handle = ctx.saved_tensors
        left, right = (input, upstream) if ctx.transposed else (upstream, input)
        return upstream, None, add_to_sink(left, right, handle), None


_library.impl("tap", lambda y, x, handle, transposed: _Tap.apply(y, x, handle, transposed), "CompositeImplicitAutograd")
_library.impl("add_to_sink", add_by_handle, "CompositeExplicitAutograd")
torch.library.register_fake(add_to_sink, lambda left, right, handle: torch.empty_like(handle), lib=_library)
