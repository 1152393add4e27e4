"""A memory plan from a config alone: the real forward and backward, on tensors that have shapes but no data."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from accel_ext._private import hf_transformers, torch_ops
from accel_ext._swap import swapped
from accel_ext.capture.audit.hazards import tensors_in
from accel_ext.causal_lm.head.chunked import planned_device
from accel_ext.causal_lm.loss import causal_lm_loss
from accel_ext.compile.adapters import with_fused_lora
from accel_ext.memory.savers import InUse, blocks_in, save_memory
from accel_ext.optim.buffers.products import add_product
from accel_ext.precision import casting
from accel_ext.precision.layers import bridges, quantised
from accel_ext.precision.layout import GIB, LAYOUTS, card_memory, has_room_for_whole_gradients, state_bytes
from accel_ext.precision.policy import AUTOCAST_DTYPES, PrecisionPolicy
from accel_ext.precision.report import format_table
from accel_ext.step.context import AddProduct, StepContext, running

from . import fake_4bit
from .repeated_blocks import skip_repeated_blocks
from .sharding import Gathering, Marks, gathering_of

USABLE_SHARE = 0.93  # the CUDA context, library workspaces and fragmentation take the rest
_CPU_WORKSPACES = 0.08  # of the tensors' bytes. A CPU's kernels take these from the same memory.


def enable_activation_checkpointing(model: PreTrainedModel) -> None:
    """Recompute each block's activations in backward. It works in every step mode, and with frozen embeddings."""
    hf_transformers.checkpointing_switch(model)({"use_reentrant": False})


class LiveBytes(torch_ops.TorchDispatchMode):
    """Counts the bytes of the tensors made inside the block that are still alive. Real and fake ones alike."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = self.largest = 0
        self._counted: set[int] = set()

    def take_peak(self) -> int:
        """Return the peak, and start it afresh."""
        peak, self.peak = self.peak, self.now
        return peak

    def _freed(self, identity: int, size: int) -> None:
        self._counted.discard(identity)
        self.now -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        known = {torch_ops.storage_id(x) for x in tensors_in(args, kwargs) if not x.is_sparse}
        for tensor in (x for x in tensors_in(result) if not x.is_sparse):
            identity, storage = torch_ops.storage_id(tensor), tensor.untyped_storage()
            if identity not in known and identity not in self._counted:
                self._counted.add(identity)
                weakref.finalize(storage, self._freed, identity, storage.nbytes())
                self.now += storage.nbytes()
                self.peak, self.largest = max(self.peak, self.now), max(self.largest, storage.nbytes())
        return result


class _GroupedInAnyDtype(torch_ops.TorchDispatchMode):
    """On fake tensors torch gives the shape of a grouped product only in bf16, though it computes any dtype."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch_ops.is_grouped_product(func):
            return func(*args, **(kwargs or {}))
        return func(*(x.bfloat16() for x in args[:2]), *args[2:], **(kwargs or {})).to(args[0].dtype)


@dataclass(frozen=True)
class PlanRow:
    """Bytes, for one layout of the masters. `activations` is the peak of everything that is not state."""

    layout: str
    checkpointing: bool
    weights: int
    masters: int
    gradients: int
    moments: int
    activations: int
    largest_tensor: int
    blocks: int = 0  # that can be checkpointed
    host: int = 0  # the blocks' inputs that wait in main memory
    gathering: Gathering | None = field(default=None, repr=False, compare=False)

    def sharded(self, shards: int, capacity: int) -> "PlanRow":
        """The same for each of `shards` cards under FSDP2. What it gathers counts among the activations."""
        if shards == 1 or (whole := self.gathering) is None:
            return self
        weights = (self.weights - whole.scales) // shards + whole.scales
        masters, gradients, moments = (size // shards for size in self.parts[1:4])
        waits = has_room_for_whole_gradients(whole.trainable, weights - whole.scales + 3 * gradients, capacity)
        gradients += 4 * whole.trainable * waits
        return replace(
            self, weights=weights, masters=masters, gradients=gradients, moments=moments, activations=whole.peak(shards)
        )

    @property
    def parts(self) -> tuple[int, ...]:
        return self.weights, self.masters, self.gradients, self.moments, self.activations

    @property
    def total(self) -> int:
        return sum(self.parts)


@dataclass(frozen=True)
class MemoryPlan:
    """What `plan_memory` returns. Print it for the table, or call `advice()` for the options that would fit."""

    rows: tuple[PlanRow, ...]
    capacity: int
    batch_size: int
    block_size: int
    mixed_precision: str
    notes: tuple[str, ...] = ()  # what the rows assume
    assumed_flags: tuple[str, ...] = ()  # the recipe's flags for that, which `advice` repeats

    def fits(self, row: PlanRow) -> bool:
        """Whether this row of the plan leaves 7% of the capacity free."""
        return row.total <= USABLE_SHARE * self.capacity

    def __str__(self) -> str:
        table = [
            ("layout", "checkpointing", "weights", "masters", "gradients", "moments", "activations", "total", "fits")
        ]
        for row in self.rows:
            sizes = (f"{size / GIB:.2f}" for size in (*row.parts, row.total))
            table.append((row.layout, "on" if row.checkpointing else "off", *sizes, "yes" if self.fits(row) else "no"))  # type: ignore[arg-type]
        tokens = f"{self.batch_size} x {self.block_size} tokens"
        title = f"Memory plan in GiB of tensors, for {tokens} in {self.capacity / GIB:.2f} GiB"
        assumes_bf16 = self.mixed_precision == "no" and any(row.layout == "compact" for row in self.rows)
        notes = ["The compact rows assume bf16: that layout needs mixed precision."] * assumes_bf16
        return "\n".join([title, format_table(table), *self.notes, *notes])

    def _flags(self, row: PlanRow) -> str:
        flags = [f"--master_weights {row.layout}"]
        flags += ["--mixed_precision bf16"] * (row.layout == "compact" and self.mixed_precision == "no")
        flags += ["--gradient_checkpointing"] * row.checkpointing
        return " ".join([*flags, *self.assumed_flags])

    def advice(self) -> str:
        """The recipe's options that would fit."""
        fitting = [f"{self._flags(row)} ({row.total / GIB:.2f} GiB)" for row in self.rows if self.fits(row)]
        if fitting:
            return f"Options that would fit in {self.capacity / GIB:.2f} GiB: {'; '.join(fitting)}."
        best = min(self.rows, key=lambda row: row.total)
        room = USABLE_SHARE * self.capacity - (best.total - best.activations)
        batch_size = int(self.batch_size * room / best.activations)
        if batch_size >= 1:
            return (
                f"This would fit: {self._flags(best)} --per_device_train_batch_size {batch_size}, with more "
                "--gradient_accumulation_steps."
            )
        return (
            f"Nothing fits: the least is {best.total / GIB:.2f} GiB. Keep the moments in 8 bits (--moments int8), "
            "train adapters (--lora_rank) on a 4-bit base (--load_in_4bit), lower --block_size, or shard over several "
            "GPUs with the FSDP2 profile."
        )


def _give_fake_tensors(model: nn.Module, decisions: list[casting.Decision], moments: str) -> list[int]:
    """Give the model fake tensors. Returns the bytes of the weights, the rest of the masters, gradients and moments."""
    state: list[tuple[float, ...]] = []
    fakes: dict[Tensor, nn.Parameter] = {}
    packed: dict[torch.Size, tuple[nn.Parameter, int]] = {}  # one of each shape will do, as they have no data
    for d in decisions:
        if quantised.is_packed(d.parameter):
            if (shape := d.parameter.shape) not in packed:
                packed[shape] = fake_4bit.fake_weight(d.parameter, model.config.dtype)  # type: ignore[arg-type]
            fakes[d.parameter], size = packed[shape]
            state.append((size, 0, 0, 0))
            continue
        sizes = state_bytes("compact" if d.is_compact else "fp32", moments)
        state.append(tuple(n * d.parameter.numel() for n in (sizes if d.trainable else (d.after.itemsize, 0, 0, 0))))
        fakes[d.parameter] = fake = nn.Parameter(torch.empty(d.parameter.shape, dtype=d.after), d.trainable)
        fake.grad = torch.empty_like(fake) if d.trainable else None
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, fakes[parameter])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    return [round(sum(column)) for column in zip(*state, strict=True)]


def _plan_row(
    build: Callable[[torch.dtype | None], nn.Module],
    shape: tuple[int, int],
    moments: str,
    dtype: torch.dtype | None,
    layout: str,
    checkpointing: int,
    tile: int | None,
    offload: bool,
) -> PlanRow:
    with torch.device("meta"):
        model = build(dtype)
    blocks = blocks_in(list(model.modules()))
    count = len(blocks) if checkpointing is True else checkpointing
    if blocks and (count or tile):
        save_memory(model, checkpointed_blocks=count, tile=tile, offload=offload)
    elif checkpointing:
        enable_activation_checkpointing(model)
    trained = {p for p in model.parameters() if p.requires_grad}
    quantised.refuse_untrainable(model, trained)
    decisions = casting.decide(model, PrecisionPolicy(), dtype, trained, use_compact=layout == "compact")
    bridges.run_4bit_layers(model, control := bridges.AutocastControl())
    bridges.control_autocast(model, control)
    with torch_ops.FakeTensorMode(allow_non_fake_inputs=True):
        state = _give_fake_tensors(model, decisions, moments)
        ids = torch.zeros(shape, dtype=torch.long)
        step = StepContext(
            expected_gradient=torch.ones_like,
            product_adder=_adder,
            until_backward_ends=(scope := contextlib.ExitStack()),
        )
        with running(step), scope, _GroupedInAnyDtype(), LiveBytes() as live, fake_4bit.OpenProducts():
            skip_repeated_blocks(model, live)
            modules, marks = list(model.modules()), Marks(model, live)
            scope.enter_context(swapped(with_fused_lora(modules) + InUse(modules).swaps()))
            with torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None, cache_enabled=False):
                loss = causal_lm_loss(model.train(), {"input_ids": ids, "labels": ids}).loss
            marks.end("head")
            loss.backward()
            marks.end("backward")
    activations = max(marks.peaks.values())
    activations += round(_CPU_WORKSPACES * (activations + sum(state))) if planned_device.get() == "cpu" else 0
    host = (
        count * (1 << (marks.block_input - 1).bit_length()) if offload else 0
    )  # Pinned memory comes in powers of two.
    gathering = gathering_of(model, (dtype or torch.float32).itemsize, marks)
    weights, masters, gradients, kept = state
    sizes = activations, live.largest, len(blocks), host
    return PlanRow(layout, bool(checkpointing), weights, masters, gradients, kept, *sizes, gathering)


def plan_memory(
    config: PreTrainedConfig,
    *,
    batch_size: int,
    block_size: int,
    mixed_precision: str = "no",
    adapt: Callable[[Any], Any] | None = None,
    device: str = "cuda",
    capacity: int | None = None,
    load_in_4bit: bool = False,
    moments: str = "auto",
    layouts: Sequence[str] = ("fp32", "compact"),
    checkpointing: Sequence[int] = (False, True),
    tile: int | None = None,
    offload: bool = False,
    shards: int = 1,
) -> MemoryPlan:
    """Plan one uncompiled AdamW step, for each layout of the masters, with and without activation checkpointing.

    Args:
        config: A transformers config. No weights are needed.
        adapt: Adds adapters to the model or freezes parts of it, and returns it.
        device: `"cuda"` or `"cpu"`: the kind of device to plan for, which need not be present.
        capacity: Bytes available. By default those of this GPU, or else of the host.
        load_in_4bit: Plan for a base in nf4 with double quantisation, to which `adapt` must add adapters. The config
            of a checkpoint that is already in 4 bits is planned with its own settings, whatever this says.
        moments: `"auto"` or `"int8"`, as in `PrecisionPolicy`.
        layouts: The layouts of the masters that get rows. Each row of a large model takes a few seconds.
        checkpointing: The settings of activation checkpointing that get rows: `True`, `False` or a number of blocks.
        tile: As in `save_memory`.
        offload: As in `save_memory`.
        shards: Plan for each of this many cards under FSDP2.
    """
    if moments not in ("auto", "int8"):
        raise ValueError(f"moments must be 'auto' or 'int8', not {moments!r}.")
    if not (layouts and checkpointing and set(layouts) <= LAYOUTS.keys()):
        raise ValueError(f"layouts must list some of {list(LAYOUTS)}, and checkpointing some of [False, True].")
    config = copy.deepcopy(config)
    if device != "cpu":
        # A GPU's flash kernel does attention dropout itself. The CPU's would fall back to a tokens x tokens tensor.
        for key in ("attn_pdrop", "attention_dropout"):
            if hasattr(config, key):
                setattr(config, key, 0.0)
    if capacity is None:
        has_card = device != "cpu" and torch.cuda.is_available()
        capacity = card_memory(torch.device("cuda" if has_card else "cpu")) or psutil.virtual_memory().total

    dtype = AUTOCAST_DTYPES.get(mixed_precision)
    in_4bit = fake_4bit.settings_for(config, load_in_4bit, dtype or torch.float32)
    notes = ["The moments are in int8."] * (moments == "int8")
    if in_4bit is not None:
        notes.append("The base's linear layers are in 4 bits.")
    elif getattr(config, "quantization_config", None):
        notes.append("The checkpoint is quantised in a way that the plan does not know, and is counted unquantised.")
    vars(config).pop("quantization_config", None)

    def build(dtype: torch.dtype | None) -> nn.Module:
        # A 4-bit layer's output has the dtype of its input, so the dtype of the norms matters there.
        loaded_as = torch.float32 if in_4bit is None else dtype or torch.float32
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=loaded_as)
        if in_4bit is not None:
            fake_4bit.replace_layers(model, in_4bit)
        return model if adapt is None else adapt(model)

    plan = functools.partial(_plan_row, build, (batch_size, block_size), moments)
    token = planned_device.set(device)
    try:
        with torch.random.fork_rng([]):
            rows = [
                plan(dtype or (torch.bfloat16 if layout == "compact" else None), layout, recomputes, tile, offload)
                for layout in layouts
                for recomputes in checkpointing
            ]
    finally:
        planned_device.reset(token)
    flags = ("--moments int8",) * (moments == "int8") + ("--load_in_4bit",) * load_in_4bit
    notes += [f"The sizes are for each of {shards} cards under FSDP2."] * (shards > 1)
    rows = [row.sharded(shards, capacity) for row in rows]
    return MemoryPlan(tuple(rows), capacity, batch_size, block_size, mixed_precision, tuple(notes), flags)


def _adder(weight: Tensor, in_forward: bool) -> AddProduct | None:
    if weight.grad is None or weight.dtype != torch.float32:
        return None
    return functools.partial(add_product, weight.grad)
