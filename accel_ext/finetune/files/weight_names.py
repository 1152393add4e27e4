"""Which tensors of a checkpoint's files make which weights of the model.

transformers renames, stacks, splits and transposes tensors as it loads them. Its own rules are applied here to a few
tensors at a time, in either direction.
"""

import copy
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from .tensor_files import Stored


def aliases_in(model: nn.Module) -> dict[str, list[str]]:
    """For each name in the state dict, all the names of that tensor, beginning with itself."""
    state, shared = model.state_dict(keep_vars=True), dict[int, list[str]]()
    for name, tensor in state.items():
        shared.setdefault(id(tensor), []).append(name)
    return {name: list(dict.fromkeys([name, *shared[id(tensor)]])) for name, tensor in state.items()}


def usual_keys(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """These weights as `save_pretrained` would write them."""
    return core.revert_weight_conversion(model, dict(tensors))


class WeightNames:
    """Links the `stored` tensors to the weights of `model`, a skeleton.

    A group is the few tensors that convert into each other. It goes by the name of its first weight.
    """

    def __init__(self, model: PreTrainedModel, stored: Mapping[str, Stored]) -> None:
        self.model, self.stored, self.aliases = model, stored, aliases_in(model)
        rules, state = get_model_conversion_mapping(model), model.state_dict()
        self._renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._groups: dict[str, dict[str, str | None]] = {}  # each key, with the pattern of the converter that takes it
        for key in sorted(stored, key=core.dot_natural_key):
            name, pattern = core.rename_source_key(key, self._renamings, converters, model.base_model_prefix, state)
            name, pattern = (key, None) if name not in state and key in state else (name, pattern)
            if name in state:
                self._groups.setdefault(name, {})[key] = pattern
        self.specs = {group: self._converted(group, lambda key: stored[key].spec) for group in self._groups}
        self.group_of = {name: group for group, specs in self.specs.items() for name in specs}

    def _converter(self, group: str) -> core.WeightConverter | None:
        return self._converters.get(next(iter(self._groups[group].values())))

    def _converted(self, group: str, get: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if (converter := copy.deepcopy(self._converter(group))) is None:
            return {group: get(next(iter(self._groups[group])))}
        for key, pattern in self._groups[group].items():
            converter.add_tensor(group, key, pattern, get(key))
        return self._run(converter, group)

    def _run(self, converter: core.WeightConverter, first: str) -> dict[str, Tensor]:
        results = converter.convert(first, model=self.model, config=self.model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def stored_name(self, name: str) -> str | None:
        """The name under which the files hold this weight, if they do. A tied weight has several."""
        return next((alias for alias in self.aliases[name] if alias in self.group_of), None)

    def spec(self, name: str) -> Tensor | None:
        return self.specs[self.group_of[own]][own] if (own := self.stored_name(name)) else None

    def keys_of(self, name: str) -> list[str]:
        return list(self._groups[self.group_of[self.stored_name(name) or name]])

    def read(self, name: str) -> Tensor:
        """The weight as the files hold it. It may be a view of one, so it must not be changed in place."""
        own = self.stored_name(name) or name
        return self._converted(self.group_of[own], lambda key: self.stored[key].read())[own]

    def to_stored(self, group: str, get: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The files' tensors for this group, by key, if `get(name)` are its weights."""
        if (converter := self._converter(group)) is None:
            return ((key, get(group)) for key in self._groups[group])
        reverse, first = converter.reverse_transform(), None
        for name in sorted(self.specs[group], key=core.dot_natural_key):
            renamed, pattern = reverse.rename_source_key(name)
            reverse.add_tensor(first := first or renamed, name, pattern, get(name))
        results = self._run(reverse, str(first))

        def as_renamed(key: str) -> list[object]:
            return core.dot_natural_key(core.rename_source_key(key, self._renamings, [])[0])

        # The results have the names that the keys have once they are renamed, but for a prefix.
        tensors = map(results.pop, sorted(results, key=core.dot_natural_key))
        return zip(sorted(self._groups[group], key=as_renamed), tensors, strict=True)

    def unused_keys(self) -> list[str]:
        used = {key for keys in self._groups.values() for key in keys}
        return [key for key in self.stored if key not in used]
