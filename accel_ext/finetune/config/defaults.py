"""What the recipe chooses when the user has not."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from accelerate.commands.config import default_config_file, load_config_from_file
from accelerate.commands.launch import launch_command_parser

from accel_ext import distributed

from .options import Options

SWITCH = {"auto": None, "on": True, "off": False}
_PRECISION = "ACCELERATE_MIXED_PRECISION"
_LAUNCHERS = ("accelerate-launch", "accelerate.commands.launch")


class Precision(NamedTuple):
    """A value for `mixed_precision`, and who chose it."""

    name: str
    why: str


def launcher_arguments(command: list[str]) -> argparse.Namespace | None:
    """The options on this command line, if it is that of `accelerate launch`."""
    for index, word in enumerate(command):
        name = Path(word).name.removesuffix(".exe")
        after_accelerate = index > 0 and "accelerate" in Path(command[index - 1]).name
        if name in _LAUNCHERS or (name == "launch" and after_accelerate):
            return launch_command_parser().parse_args(command[index + 1 :])
    return None


def _launch() -> tuple[argparse.Namespace | None, dict[str, str]]:
    """Return the launcher's arguments and environment.

    The launcher passes on `no` both when it is told to and when it is told nothing, so we read what it was told.
    """
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if arguments := launcher_arguments(parent.cmdline()):
            return arguments, parent.environ()
    return None, {}


def _launch_chose_precision() -> bool:
    if os.environ.get(_PRECISION) != "no":
        return _PRECISION in os.environ
    arguments, environment = _launch()
    if arguments is None or arguments.mixed_precision or environment.get(_PRECISION) == "no":
        return True
    profile = arguments.config_file or default_config_file
    return Path(profile).is_file() and load_config_from_file(profile).mixed_precision is not None


def best_precision(capability: tuple[int, int] | None) -> Precision:
    """Choose the precision for a GPU of this compute capability, or for `None`, which is any other device."""
    if capability is None:
        return Precision("no", "the default without a CUDA GPU")
    if capability >= (8, 0):
        return Precision("bf16", "the default on this GPU")
    return Precision("fp16", "the default on this GPU, which has no bf16")


def choose_precision(options: Options) -> Precision:
    if options.mixed_precision is not None:
        return Precision(options.mixed_precision, "from --mixed_precision")
    if _launch_chose_precision():
        return Precision(os.environ[_PRECISION], "from the launcher")
    on_cpu = distributed.launched_for_cpu() or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    cards = range(0 if on_cpu else torch.cuda.device_count())
    return best_precision(min(map(torch.cuda.get_device_capability, cards), default=None))


def step_modes(options: Options) -> dict[str, bool | None]:
    """`compile` and `capture` for `make_step`. `accelerate launch --dynamo_backend no` turns their defaults off."""
    arguments, _ = _launch()
    default = False if arguments is not None and arguments.dynamo_backend == "no" else None
    choices = {"compile": options.compile, "capture": options.capture}
    return {name: default if choice == "auto" else SWITCH[choice] for name, choice in choices.items()}
