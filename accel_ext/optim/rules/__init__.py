"""The update rules of the optimizers that we run ourselves, one to a file."""

from torch import optim

from .adam import Adam
from .base import Buffers, Rule
from .sgd import SGD

__all__ = ["Buffers", "Rule", "rule_of"]


def rule_of(optimizer: optim.Optimizer) -> Rule | None:
    """The rule of an `AdamW`, `Adam` or `SGD`, or `None` if it has a setting that no rule follows."""
    groups = optimizer.param_groups
    if any(group.get("maximize") or group.get("amsgrad") or group.get("differentiable") for group in groups):
        return None
    coupled = any(group["weight_decay"] and not group.get("decoupled_weight_decay") for group in groups)
    if isinstance(optimizer, optim.SGD):
        return SGD(("momentum_buffer",) if any(group["momentum"] for group in groups) else (), coupled)
    return Adam(("exp_avg", "exp_avg_sq"), coupled)
