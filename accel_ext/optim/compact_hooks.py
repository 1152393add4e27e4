"""Hooks that keep the user's own optimizer object honest once it has compact masters or 8-bit moments."""

from typing import Any

import torch
from torch.optim import Optimizer

from accel_ext._private import torch_optim
from accel_ext.errors import PrecisionError
from accel_ext.precision import compact
from accel_ext.precision.manager import parameters_of

from .buffers import int8

REMAINDER = "remainder"


def refuse_plain_step(*_: Any) -> None:
    raise PrecisionError(
        "These weights have compact masters or 8-bit moments, which this optimizer's own step() would bypass. Step "
        "the optimizer that prepare() returned."
    )


def _add_remainders(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Add the remainders to a state dict.

    With these, the half weights and `optimizer.state_dict()` together hold the whole masters.
    """
    for index, parameter in enumerate(parameters_of([optimizer])):
        if index in saved["state"] and compact.is_compact(parameter):
            saved["state"][index] = {**saved["state"][index], REMAINDER: compact.remainder_of(parameter).bits}


def _widen_moments(_: Optimizer, saved: dict[str, Any]) -> None:
    """Decode the moments in a state dict, so that any Adam can load it."""
    saved["state"] = {index: int8.widened(state) for index, state in saved["state"].items()}


def install(optimizer: Optimizer, restored: list[compact.Remainder]) -> None:
    """Each remainder that a state dict brings is added to `restored`."""
    if refuse_plain_step in torch_optim.step_hooks(optimizer):
        return
    withheld: dict[torch.Tensor, dict[str, Any]] = {}

    def withhold_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Keep the state from torch's loading.

        torch would cast the moments and remainders to the weight's dtype, and move them all to its device.
        """
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        pairs = zip(keys, parameters_of([optimizer]), strict=False)  # torch reports a mismatch itself
        withheld.clear()
        withheld.update({p: dict(saved["state"][key]) for key, p in pairs if key in saved["state"]})
        return {**saved, "state": {}}

    def restore_state(_: Optimizer) -> None:
        for parameter, state in withheld.items():
            remainder = state.pop(REMAINDER, None)
            if remainder is not None and compact.is_compact(parameter):
                restored.append(compact.remainder_of(parameter).restore(remainder))
            optimizer.state[parameter] = state
        withheld.clear()

    optimizer.register_step_pre_hook(refuse_plain_step)
    optimizer.register_state_dict_post_hook(_widen_moments)
    optimizer.register_state_dict_post_hook(_add_remainders)
    optimizer.register_load_state_dict_pre_hook(withhold_state)
    optimizer.register_load_state_dict_post_hook(restore_state)
