"""The forward and backward pass of a bitsandbytes 4-bit layer, as one operator on bitsandbytes' own kernels.

The layer's own `forward` gives the same numbers, but does not suit a step. It casts its bias in place, which destroys
a master. It leaves autocast to act inside an operator, where neither a compiler nor a replay would repeat that. And a
compiler that sees the weight being dequantised is free to keep the result for backward.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 32  # bitsandbytes has kernels for generation that never write the dequantised weight


def _dequantised(stored: list[Tensor], shape: list[int], blocks: list[int], kind: str, dtype: torch.dtype) -> Tensor:
    kernels, (packed, scales, *nested) = torch.ops.bitsandbytes, stored
    if nested:
        scales = kernels.dequantize_blockwise.default(scales, *nested[:2], blocks[1], torch.float32).add_(nested[2])
    return kernels.dequantize_4bit.default(packed, scales, blocks[0], kind, shape, dtype)


def dequantise_and_multiply(
    x: Tensor,
    bias: Tensor | None,
    stored: list[Tensor],
    shape: list[int],
    blocks: list[int],
    kind: str,
    forward_dtype: torch.dtype,
    backward_dtype: torch.dtype,
    backward: bool,
) -> Tensor:
    """`x @ weight.T + bias`, or `x @ weight` for `backward`. The weight is rounded to that pass's dtype on the way.

    `stored` is the packed weight and its scales. If those are quantised too, their own scales, table and offset follow,
    and `blocks` has a second size.
    """
    dtype = backward_dtype if backward else forward_dtype
    dtype = x.dtype if dtype == torch.float32 else dtype
    weight = _dequantised(stored, shape, blocks, kind, dtype).to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        return x @ weight if backward else F.linear(x, weight, bias)


_product = torch.library.custom_op("accel_ext::product_4bit", dequantise_and_multiply, mutates_args=())
PRODUCT = torch.ops.accel_ext.product_4bit.default


@_product.register_fake
def _result(x: Tensor, bias: Tensor | None, stored: list[Tensor], shape: list[int], *settings: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], shape[1 if settings[-1] else 0])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, bias, stored, *ctx.settings, ctx.backward_pass = inputs
    ctx.bias_trains = bias is not None and bias.requires_grad
    ctx.input_trains = inputs[0].requires_grad
    ctx.save_for_backward(*stored)


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    stored = list(ctx.saved_tensors)
    by_input = PRODUCT(upstream, None, stored, *ctx.settings, not ctx.backward_pass) if ctx.input_trains else None
    by_bias = upstream.reshape(-1, upstream.shape[-1]).sum(dim=0) if ctx.bias_trains else None
    return by_input, by_bias, [None] * len(stored), *[None] * 6


_product.register_autograd(_gradients, setup_context=_remember)


def scales_of(state: Any) -> list[Tensor]:
    """The tensors of a bitsandbytes `QuantState` that dequantising reads."""
    return [state.absmax, state.state2.absmax, state.state2.code, state.offset] if state.nested else [state.absmax]


def _blocks_of(state: Any) -> list[int]:
    return [state.blocksize, state.state2.blocksize] if state.nested else [state.blocksize]


def dequantised(packed: Tensor, state: Any) -> Tensor:
    """A 4-bit weight of any shape, in the dtype in which it is about to be used."""
    device, matrix = packed.device.type, [state.shape[:-1].numel(), state.shape[-1]]
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    stored = [packed, *scales_of(state)]
    return _dequantised(stored, matrix, _blocks_of(state), state.quant_type, dtype).view(state.shape)


def forward(call: Callable[..., Tensor], module: Any, x: Tensor) -> Tensor:
    """A bridge that takes the place of `Linear4bit.forward`."""
    weight, device = module.weight, x.device.type
    state = getattr(weight, "quant_state", None) or module.quant_state  # FSDP2 gathers the bytes alone
    in_fp32 = module._accel_ext_in_fp32 or module._accel_ext_autocast.disabled
    if state is None:  # it has not been quantised yet, which the layer itself explains
        return call(module, x)
    compute = torch.float32 if in_fp32 else module.compute_dtype or x.dtype
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else compute

    def cast(tensor: Tensor) -> Tensor:
        return (tensor if compute == torch.float32 else tensor.to(compute)).to(dtype)

    bias = None if module.bias is None else cast(module.bias)
    is_inference = not (module.training or torch.is_grad_enabled() or torch.compiler.is_compiling())
    if is_inference and x.numel() <= _FEW_ROWS * x.shape[-1]:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(cast(x), weight.t(), state, bias=bias).to(x.dtype)
    settings = (
        list(state.shape),
        _blocks_of(state),
        state.quant_type,
        compute,
        torch.float32 if in_fp32 else state.dtype,
    )
    return PRODUCT(cast(x), bias, [weight, *scales_of(state)], *settings, False).to(x.dtype)
