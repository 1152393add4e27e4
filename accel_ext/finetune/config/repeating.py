"""A run's options as a file that `--config` reads."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from accel_ext.finetune.files.file_names import MARK

from .defaults import choose_precision
from .options import Options

# They say where and how one launch went, and not what it trained.
_OF_THE_LAUNCH = {"output_dir", "overwrite_output_dir", "resume_from_checkpoint", "cache_dir", "overwrite_cache"}
_OF_THE_LAUNCH |= {"dry_run", "num_gpus", "gpu_memory", "push_to_hub", "hub_model_id"}
_PATHS = {"model_name_or_path", "adapter", "config_name", "tokenizer_name", "chat_template", "dataset_name"}
_PATHS |= {"train_file", "validation_file", "reward"}


def for_others(path: str) -> str:
    """A path outside the working directory may name its user, so it is cut to its last part."""
    relative = os.path.relpath(Path(path).expanduser())
    return Path(relative).name if relative.startswith(os.pardir) else relative


def _written(value: Any, is_path: bool, is_shared: bool) -> Any:
    if isinstance(value, tuple):
        return [_written(item, is_path, is_shared) for item in value]
    if is_path and is_shared:
        return for_others(value)
    return os.path.relpath(path) if is_path and (path := Path(value).expanduser()).is_absolute() else value


def options_file(options: Options, is_shared: bool = False) -> bytes:
    """Defaults are written too, as they may change. Paths are relative to the working directory."""
    values = asdict(options) | {"mixed_precision": choose_precision(options).name}
    kept = {name: value for name, value in values.items() if name not in _OF_THE_LAUNCH and value not in (None, ())}
    text = yaml.safe_dump({name: _written(x, name in _PATHS, is_shared) for name, x in kept.items()}, sort_keys=False)
    return f"# {MARK}\n{text}".encode()
