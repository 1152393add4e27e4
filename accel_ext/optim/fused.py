"""The update of a stock AdamW, Adam or SGD, done on flat buffers. `optimizer.state` holds views of them."""

from collections.abc import Iterable
from itertools import starmap

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel_ext._private import torch_dynamo, torch_fsdp, torch_optim
from accel_ext.capture.watch.tables import DictWatch
from accel_ext.precision import compact

from .buffers import int8
from .buffers.gradients import Compile, FlatGradients, compiled, flags_of, mask_of
from .buffers.moments import Moments, moments_for
from .hyperparameters import Hyperparameters
from .rules import Buffers, Rule


def _table(rule: Rule, settings: Hyperparameters, steps: Tensor, live: Tensor, unscale: Tensor) -> Tensor:
    return rule.table(settings.rates[settings.group_of], settings.numbers[settings.group_of], steps, live, unscale)


class FusedUpdate:
    """Moves the weights, their remainders and their moments into buffers beside the gradients', and updates them."""

    def __init__(self, optimizer: Optimizer, rule: Rule, gradients: FlatGradients, choice: str = "auto") -> None:
        self._optimizer, self._rule = optimizer, rule
        self._layout = layout = gradients.layout
        parameters = layout.parameters
        device = parameters[0].device
        group_index = {p: index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._group_of = [group_index[p] for p in parameters]
        self._hyperparameters = Hyperparameters(optimizer, rule, self._group_of, device)
        self._steps = torch.zeros(len(parameters), dtype=torch.float32, device=device)
        self._entries = list(map(rule.counter_state, self._steps.unbind()))
        self._buckets: list[tuple[Buffers, Moments]] = []
        self._formats: dict[int, Moments] = {}
        self._published = 0
        for bucket, gradient in zip(layout.buckets, gradients.buffers, strict=True):
            weight, views = layout.allocate(bucket, bucket.dtype)
            for index, view in views.items():
                torch_fsdp.set_data(parameters[index], view.copy_(parameters[index].data))
            is_compact = bucket.dtype != torch.float32
            remainder, moments, stored = None, moments_for(choice, is_compact), []
            if is_compact:
                remainder, views = layout.allocate(bucket, torch.int16)
                for index, view in views.items():
                    compact.remainder_of(parameters[index]).move_to(view)
            for name in rule.moments:
                moment, entries = moments.allocate(layout, bucket, name)
                stored.append(moment)
                for index, entry in entries.items():
                    self._entries[index] |= entry
            self._formats |= dict.fromkeys(views, moments)
            self._adopt_state(views)
            self._buckets.append((Buffers(weight, gradient, layout.owners(bucket), remainder, *stored), moments))
        self._remember_state()

    def _adopt_state(self, indices: Iterable[int]) -> None:
        """Copy in what `optimizer.state` holds that is not ours: `load_state_dict` replaces every tensor."""
        state = self._optimizer.state
        for index in indices:
            parameter, entry = self._layout.parameters[index], self._entries[index]
            current = state.get(parameter, {})
            started = bool(entry) and self._adopt_entry(current, entry, self._formats[index])
            for ours in entry.values() if not started else ():
                ours.zero_()
            if "step" not in entry:
                self._steps[index] = started
            self._published = self._published & ~(1 << index) | started << index

    def _adopt_entry(self, current: dict[str, Tensor], entry: dict[str, Tensor], moments: Moments) -> bool:
        """Make `current` hold the tensors of `entry`, with the values that it had. False if it lacks any."""
        names = self._rule.moments
        has_others = any(name in current and name not in entry for name in names)
        if not has_others and all(current.get(key) is ours for key, ours in entry.items()):
            return True
        given = int8.widened(current)
        if any(given.get(key) is None for key in (*names, *entry.keys() & {"step"})):
            return False
        if "step" in entry:
            entry["step"].copy_(torch.as_tensor(given["step"]))
        for name in names:
            moments.assign(entry, name, torch.as_tensor(given.pop(name)))
        current.clear()
        current.update(given | entry)
        return True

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
        torch_optim.mark_optimizer_stepped(self._optimizer)
        new = updated & ~self._published
        if not new or not self._rule.moments:
            return
        new &= mask_of([self._rule.keeps_state(self._optimizer.param_groups[group]) for group in self._group_of])
        flags = flags_of(new, len(self._entries))
        for parameter, entry, is_new in zip(self._layout.parameters, self._entries, flags, strict=True):
            if is_new:
                self._optimizer.state[parameter].update(entry)
        self._published |= new
        self._remember_state()

    def apply(self, live: Tensor, unscale: Tensor, compile: Compile, clear: bool) -> None:
        """Update the `live` parameters from `gradient * unscale`. Reads nothing back, so it can be captured."""
        table = compiled(_table, compile)(self._rule, self._hyperparameters, self._steps, live, unscale)
        kernel = compiled(type(self._rule).kernel, compile)
        for buffers, moments in self._buckets:
            is_one_pass = compile is not None and moments.compiles_to_one_pass(table.device)
            for piece in (buffers,) if is_one_pass else starmap(Buffers, self._layout.pieces(*buffers)):
                if compile is not None:
                    torch_dynamo.mark_rows_dynamic(*piece.tensors())
                kernel(self._rule, piece, table, moments, clear)
