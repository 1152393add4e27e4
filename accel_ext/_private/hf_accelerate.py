"""Accelerate's private APIs."""

from typing import Any

HOOKED_FORWARD = "_old_forward"  # where a module that has one of Accelerate's hooks keeps its own `forward`


def prepared(accelerator: Any, kind: str) -> list[Any]:
    """The live list of prepared `models`, `optimizers`, `schedulers`, `dataloaders` or `custom_objects`."""
    return getattr(accelerator, f"_{kind}")


def is_prepared(item: Any) -> bool:
    return getattr(item, "_is_accelerate_prepared", False)


def set_step_was_skipped(optimizer: Any, skipped: Any) -> None:
    optimizer._is_overflow = skipped


def has_load_hooks(accelerator: Any) -> bool:
    return bool(accelerator._load_model_state_pre_hook)


def retype_loader(loader: Any, subclass: type) -> None:
    """Change a loader's class.

    A prepared loader hides `__class__` behind a property, so the plain assignment is refused.
    """
    object.__dict__["__class__"].__set__(loader, subclass)
