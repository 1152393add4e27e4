"""The update of a stock AdamW, Adam or SGD, done on flat buffers. `optimizer.state` holds views of them."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _compat
from .._watch import DictWatch
from ..precision import compact
from . import hyperparameters, kernels
from .gradients import Compile, FlatGradients, flags_of, mask_of
from .hyperparameters import Hyperparameters, Rule


class FusedUpdate:
    def __init__(self, optimizer: Optimizer, rule: Rule, gradients: FlatGradients) -> None:
        self._optimizer = optimizer
        self._rule = rule
        self._layout = layout = gradients.layout
        parameters = layout.parameters
        device = parameters[0].device
        group_index = {p: index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._group_of = [group_index[p] for p in parameters]
        self._hyperparameters = Hyperparameters(optimizer, rule, self._group_of, device)
        self._steps = torch.zeros(len(parameters), dtype=torch.float32, device=device)
        self._entries: list[dict[str, Tensor]] = [
            {"step": step} if rule.name == "adam" else {} for step in self._steps.unbind()
        ]
        self._buckets: list[tuple[Tensor | None, ...]] = []
        self._published = 0
        for bucket, gradient in zip(layout.buckets, gradients.buffers, strict=True):
            is_compact = bucket.dtype != torch.float32
            weight, views = layout.allocate(bucket, bucket.dtype)
            for index, view in views.items():
                parameters[index].data = view.copy_(parameters[index].data)
            remainder = None
            if is_compact:
                remainder, views = layout.allocate(bucket, torch.int16)
                for index, view in views.items():
                    compact.remainders[parameters[index]] = view.copy_(compact.remainders[parameters[index]])
            moments = []
            for name in rule.moments:
                moment, views = layout.allocate(bucket, torch.bfloat16 if is_compact else torch.float32)
                moments.append(moment.view(torch.int16).data if is_compact else moment)
                for index, view in views.items():
                    self._entries[index][name] = view
            self._adopt_state([index for index, _, _ in bucket.members])
            state = (remainder, *moments) if rule.name == "adam" else (moments[0] if moments else None,)
            self._buckets.append((weight, gradient, layout.owners(bucket), *state))
        self._remember_state()

    def _adopt_state(self, indices: Any) -> None:
        """Copy in what `optimizer.state` holds that is not ours: `load_state_dict` replaces every tensor."""
        state = self._optimizer.state
        for index in indices:
            parameter, entry = self._layout.parameters[index], self._entries[index]
            current = state.get(parameter, {})
            started = bool(entry) and all(current.get(name) is not None for name in entry)
            for name, ours in entry.items():
                if not started:
                    ours.zero_()
                elif current[name] is not ours:
                    current[name] = ours.copy_(torch.as_tensor(current[name]))
            if self._rule.name == "sgd":
                self._steps[index] = started
            self._published = self._published & ~(1 << index) | started << index

    def _remember_state(self) -> None:
        self._state = state = self._optimizer.state
        self._state_watch = DictWatch([state, *state.values()])

    def refresh(self) -> bool:
        """Follow the user's edits of the groups and the state. False if they call for other buffers."""
        if self._optimizer.state is not self._state or self._state_watch.written():
            with torch.no_grad():
                self._adopt_state(range(len(self._entries)))
            self._remember_state()
        return self._hyperparameters.refresh()

    def publish(self, updated: int) -> None:
        """Show in `optimizer.state` the parameters that have now had an update. The others have none, as in torch."""
        _compat.mark_optimizer_stepped(self._optimizer)
        new = updated & ~self._published
        if not new or not self._rule.moments:
            return
        if self._rule.name == "sgd":
            new &= mask_of([self._optimizer.param_groups[group]["momentum"] for group in self._group_of])
        flags = flags_of(new, len(self._entries))
        for parameter, entry, is_new in zip(self._layout.parameters, self._entries, flags, strict=True):
            if is_new:
                self._optimizer.state[parameter].update(entry)
        self._published |= new
        self._remember_state()

    def apply(self, live: Tensor, unscale: Tensor, compile: Compile, clear: bool) -> None:
        """Update the `live` parameters from `gradient * unscale`. Reads nothing back, so it can be captured."""
        is_adam = self._rule.name == "adam"
        make_table: Any = hyperparameters.adam_table if is_adam else hyperparameters.sgd_table
        kernel: Any = kernels.adam if is_adam else kernels.sgd
        if compile is not None:
            make_table, kernel = compile(make_table), compile(kernel)
        table = make_table(*self._hyperparameters.arguments(), self._steps, live, unscale)
        for buffers in self._buckets:
            if compile is not None:
                _compat.mark_rows_dynamic(*(buffer for buffer in buffers if buffer is not None))
            for piece in self._layout.pieces(*buffers) if compile is None else (buffers,):
                kernel(*piece, table, self._rule.coupled, clear)
