"""What is known about a model: the probe's results, for as long as the model stays as it was probed."""

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accel_ext.capture.watch import user_code
from accel_ext.capture.watch.modules import ABSENT, Kind, ModuleWatch, Place, is_a_setting, just_compared
from accel_ext.causal_lm.attention import masks
from accel_ext.check import dropout

from . import probe
from .probe import Capabilities

_ATTRIBUTE = "_accel_ext_probed"
_MOST_SETTINGS = 16  # for which results are kept, as a loop may switch between a few
_SET_BY_THE_PROBE = ("training", "use_cache", "gradient_checkpointing")


@functools.lru_cache(256)
def _names_in(kind: type) -> frozenset[str]:
    """All that the methods of a class mention."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (member.fget if isinstance(member, property) else member for member in members)
    return frozenset().union(*(user_code.names_in(f) for f in functions if isinstance(f, FunctionType)))


class _Probed:
    """It lives on the model, since it refers to the model's parts. A copy of the model starts without one."""

    def __init__(self, root: nn.Module, model: PreTrainedModel) -> None:
        self.root, self._model, self._watch = root, model, ModuleWatch([root])
        modules, head = self._watch.modules, model.get_output_embeddings()
        self._outer = {root, model, *model.children()}
        self._in_the_head = set(head.modules())
        self._around_the_head = {None, *(m for m in modules if m is head or (m in self._outer and head in m.modules()))}
        self._around_the_head |= {getattr(root, "base_model", None)} if root is not model else set()
        self._named = frozenset({"forward"}).union(*map(_names_in, set(map(type, modules))))
        config = model.config.get_text_config()
        named = (name for name in vars(config) if name in self._named and dropout.NAMES_A_RATE.search(name))
        self.rates = [*dropout.rates_in(modules), *((config, name) for name in named)]
        self.volatile: set[Place] = set()  # what a forward pass writes, such as a counter
        self.results: dict[Hashable, Capabilities] = {}
        self.last: Capabilities
        self.vouched_by: Callable[[], ModuleWatch | None] = type(None)  # while it sees no change, `last` holds

        # A model whose code is all its author's has only the probe and the check. What is added to another is a hook.
        own_kinds = user_code.with_users_forward(modules)
        own, replaced = [m for m in modules if type(m) in own_kinds], self._watch.users_forwards()
        self._has_added_code = bool(replaced or (own and not user_code.has_users_class(model.base_model)))
        wrappers = (m for m in own if m in self._around_the_head and "logits" in user_code.names_in(type(m).forward))
        self._reads_logits = any(m in self._around_the_head or m in self._in_the_head for m in (*replaced, *wrappers))

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def _could_matter(self, place: Place, value: Any) -> bool:
        if place.kind is Kind.HOOKS or isinstance(value, Tensor) or place.key in _SET_BY_THE_PROBE:
            return False
        if place.kind is not Kind.ATTRIBUTE:
            return True
        # A rate or a scale inside a block changes its numbers, and not which tokens they depend on.
        is_a_rate = type(value) is float and place.module not in self._outer
        is_read = place.key in self._named or place.key not in vars(place.module)  # it may be in one of its dicts
        return is_read and not (is_a_rate or str(place.key).startswith("_") or place in self.volatile)

    def run_the_probe(self, device: torch.device) -> Capabilities:
        before = self._watch.differences()
        result = probe.probe(self.root, self._model, device)
        self.volatile |= {
            place for place, new in self._watch.differences().items() if before.get(place, ABSENT) is not new
        }
        return result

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
        return values, masks.implementation_of(self._model.config), self._model.loss_function

    def given_users_code(self, capabilities: Capabilities) -> Capabilities:
        """Narrow the capabilities by the user's hooks.

        No probe can tell what a hook will do later, so each gets the tensors that the plain model would give it.
        """
        hooks = self._watch.users_hooks()
        reads_logits = self._reads_logits or any(
            not hook.comes_first if hook.owner in self._around_the_head else hook.owner in self._in_the_head
            for hook in hooks
        )
        if reads_logits and capabilities.rule is not None:
            why = "a forward hook, or a forward of your own, may read the logits"
            capabilities = replace(capabilities, rule=None, why_not_chunked=why, only_labels_count=False)
        only_shapes = not self._has_added_code and all(user_code.reads_only_shapes(hook.function) for hook in hooks)
        return capabilities if only_shapes else replace(capabilities, has_users_code=True)


def capabilities(root: nn.Module, model: PreTrainedModel, device: torch.device) -> Capabilities:
    """Return what the model allows, and probe it if it has changed.

    `model` is the transformers model inside `root`, which may be peft's wrapper of it.
    """
    probed = vars(root).get(_ATTRIBUTE)
    watch = just_compared.get()
    if probed is not None and probed.root is root and watch is not None and probed.vouched_by() is watch:
        return probed.last
    if probed is None or probed.root is not root or (key := probed.settings()) is None:
        probed = vars(root)[_ATTRIBUTE] = _Probed(root, model)
        key = probed.settings()
    if key not in probed.results:
        result = probed.run_the_probe(device)
        probed.results[key := probed.settings()] = result
    probed.last = probed.given_users_code(probed.results[key])
    probed.vouched_by = type(None) if watch is None else weakref.ref(watch)
    return probed.last


def last_capabilities(root: nn.Module) -> Capabilities:
    """What `capabilities` has just returned."""
    return vars(root)[_ATTRIBUTE].last


def draws_noise(root: nn.Module) -> bool:
    """Whether dropout or the like is on, in a model that `capabilities` has just been asked about."""
    rates = vars(root)[_ATTRIBUTE].rates
    return any(
        dropout.is_on(vars(owner).get(name)) and getattr(owner, "training", root.training) for owner, name in rates
    )
