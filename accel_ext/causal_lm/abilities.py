"""What is known about a model: the probe's results, for as long as the model stays as it was probed."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..watch import user_code
from ..watch.modules import ABSENT, Kind, ModuleWatch, Place, is_a_setting, just_compared
from . import attention, probe
from .probe import Abilities

_ATTRIBUTE = "_accel_ext_probed"
_MOST_SETTINGS = 16  # for which results are kept, as a loop may switch between a few
_SET_BY_THE_PROBE = ("training", "use_cache", "gradient_checkpointing")


class _Probed:
    """It lives on the model, since it refers to the model's parts. A copy of the model starts without one."""

    def __init__(self, root: nn.Module, model: Any) -> None:
        self.root, self._model, self._watch = root, model, ModuleWatch([root])
        self._outer = {root, model, *model.children()}
        self._replaced = self._watch.users_forwards()
        self.results: dict[Hashable, Abilities] = {}
        self.last: Abilities
        self.vouched_by: Callable[[], ModuleWatch | None] = type(None)  # while it sees no change, `last` holds

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def _could_matter(self, place: Place, value: Any) -> bool:
        if place.kind is Kind.HOOKS or isinstance(value, Tensor) or place.key in _SET_BY_THE_PROBE:
            return False
        if place.kind is not Kind.ATTRIBUTE:
            return True
        # A rate or a scale inside a block changes its numbers, and not which tokens they depend on.
        is_a_rate = type(value) is float and place.module not in self._outer
        return not (is_a_rate or str(place.key).startswith("_"))

    def settings(self) -> Hashable | None:
        """What has changed since this was made. `None` if that is more than plain values."""
        changed = {place: new for place, new in self._watch.differences().items() if self._could_matter(place, new)}
        is_plain = all(
            place.kind in (Kind.ATTRIBUTE, Kind.CONFIG)
            and place.key != "forward"
            and (value is ABSENT or is_a_setting(value))
            for place, value in changed.items()
        )
        if not is_plain or len(self.results) > _MOST_SETTINGS:
            return None
        values = frozenset((place, repr(value)) for place, value in changed.items())
        return values, attention.implementation_of(self._model.config), self._model.loss_function

    def given_users_code(self, able: Abilities) -> Abilities:
        """No probe can tell what a hook will do later, so each gets the tensors that the plain model would give it."""
        if not (hooks := self._watch.users_hooks()) and not self._replaced:
            return able
        head = self._model.get_output_embeddings()
        inside, around = set(head.modules()), (None, self.root, self._model, head)
        reads_logits = not inside.isdisjoint(self._replaced) or any(
            not hook.comes_first if hook.owner in around else hook.owner in inside for hook in hooks
        )
        if reads_logits and able.rule is not None:
            why = "a hook or a replaced forward may read the logits"
            able = replace(able, rule=None, why_not_chunked=why, only_labels_count=False)
        only_shapes = not self._replaced and all(user_code.reads_only_shapes(hook.function) for hook in hooks)
        return able if only_shapes else replace(able, has_users_code=True)


def abilities(root: nn.Module, model: Any, device: torch.device) -> Abilities:
    """`model` is the transformers model inside `root`, which may be peft's wrapper of it."""
    probed = vars(root).get(_ATTRIBUTE)
    watch = just_compared.get()
    if probed is not None and probed.root is root and watch is not None and probed.vouched_by() is watch:
        return probed.last
    if probed is None or probed.root is not root or (key := probed.settings()) is None:
        probed = vars(root)[_ATTRIBUTE] = _Probed(root, model)
        key = probed.settings()
    if key not in probed.results:
        probed.results[key] = probe.probe(root, model, device)
    probed.last = probed.given_users_code(probed.results[key])
    probed.vouched_by = type(None) if watch is None else weakref.ref(watch)
    return probed.last


def last_abilities(root: nn.Module) -> Abilities:
    """What `abilities` has just returned."""
    return vars(root)[_ATTRIBUTE].last
