"""The exported model as its files give it, run a block at a time so that it needs no room beside the trained one."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from accel_ext import WeightedLoss
from accel_ext.capture.inputs import map_tensors
from accel_ext.fast_paths import FastPath, Selection, selected
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.files.tensor_files import stored_in
from accel_ext.finetune.files.weight_names import WeightNames
from accel_ext.finetune.model.models import build_model
from accel_ext.finetune.model.multimodal import towers
from accel_ext.step.context import promises_of
from accel_ext.types import Batch, LossFunction

from .base_files import refuse_gaps, weight_files

T = TypeVar("T")


class ExportedModel:
    """Evaluates as a `Step` does. `dtype` is that of autocast, and `dropped` the fast paths that were found wrong."""

    def __init__(
        self, options: Options, folder: Path, device: torch.device, dtype: torch.dtype | None, dropped: Iterable[str]
    ) -> None:
        # Among several CPU processes it is `cpu:0`, which no tensor has. Moving there would fill in the absent weights.
        self._device = torch.empty(0, device=device).device
        self._dtype, self._dropped = dtype, frozenset(map(FastPath, dropped))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        with init_empty_weights(include_buffers=False):
            self.model = build_model(options, config).eval().requires_grad_(False)
        self.model.tie_weights()
        self._names = WeightNames(self.model, stored_in(weight_files(options, str(folder), config)[1]))
        refuse_gaps(self._names, str(folder))
        self._present: set[str] = set()

    def _put(self, names: Iterable[str], is_real: bool) -> None:
        """A weight that is not in use is one number, seen in the weight's shape."""
        for name in names:
            spec = self._names.spec(name)
            if spec is not None and not (is_real and name in self._present):
                dtype = torch.float32 if spec.is_floating_point() and spec.dtype != self._dtype else spec.dtype
                absent = torch.zeros((), dtype=dtype, device=self._device).expand(spec.shape)
                self._set(name, self._names.read(name).to(self._device, dtype).contiguous() if is_real else absent)
                self._present.add(name) if is_real else self._present.discard(name)

    def _set(self, name: str, value: Tensor) -> None:
        aliases = [alias for alias in self._names.aliases[name] if self._names.stored_name(alias) == name]
        owner, _, own = name.rpartition(".")
        if isinstance(getattr(self.model.get_submodule(owner), own), nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        for owner, _, own in (alias.rpartition(".") for alias in aliases):
            setattr(self.model.get_submodule(owner), own, value)

    def _has_room(self) -> bool:
        """Whether a GPU can keep a block. It keeps those that fit, since sending one takes longer than running it."""
        if self._device.type != "cuda":
            return False
        free, total = torch.cuda.mem_get_info(self._device)
        return free > total / 4

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        """Read all but the blocks, which are read when they run. Afterwards nothing holds the files, or any memory."""
        model, stored = self.model, self._names.stored_name
        in_files = {name: own for name in self._names.aliases if (own := stored(name))}
        self._put(set(in_files.values()), is_real=False)
        model.to(self._device)
        depth, later = getattr(model.config.get_text_config(), "num_hidden_layers", 0), towers(model)

        hooks = contextlib.ExitStack()

        def before(names: set[str], *_: Any) -> None:
            self._put(names, is_real=True)

        def after(names: set[str], *_: Any) -> None:
            self._put(() if self._has_room() else names - always, is_real=False)

        for prefix, blocks in model.named_modules():
            is_inner = prefix.startswith(tuple(f"{name}." for name in later))
            for index, block in enumerate(blocks if isinstance(blocks, nn.ModuleList) and not is_inner else ()):
                if len(blocks) == depth and not isinstance(block, nn.ModuleList):
                    names = {own for name, own in in_files.items() if name.startswith(f"{prefix}.{index}.")}
                    hooks.enter_context(block.register_forward_pre_hook(functools.partial(before, names)))
                    hooks.enter_context(block.register_forward_hook(functools.partial(after, names)))
                    later.append(f"{prefix}.{index}")
        always = {own for name, own in in_files.items() if not name.startswith(tuple(f"{part}." for part in later))}
        with hooks:
            hooks.callback(lambda: self._put(list(self._present), is_real=False))
            self._put(always, is_real=True)
            yield

    def run_aside(self, function: Callable[[], T]) -> T:
        return function()

    def evaluate(self, batch: Batch, loss_fn: LossFunction) -> WeightedLoss:
        with selected(Selection(self._dropped)):
            batch = promises_of(loss_fn).prepare_batch(self.model, batch)
            with torch.autocast(self._device.type, self._dtype, self._dtype is not None, cache_enabled=False):
                result = loss_fn(self.model, map_tensors(lambda tensor: tensor.to(self._device), batch))
        return result if isinstance(result, WeightedLoss) else WeightedLoss(result)
