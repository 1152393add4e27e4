"""Migrations for a run that an earlier version began. It keeps its choice of what trains, and of what is held out."""

import contextlib
import json
from pathlib import Path

from accel_ext.checkpoint import preflight
from accel_ext.data.batch import splits
from accel_ext.errors import CheckpointError

from .options import Options

RULES = "the version of the rules for what trains"  # a setting that version 0.1.0 did not record
DATA = "the tokenised data"
NEWEST_RULES = 4  # From 3 on, LoRA adapts fused experts by default. From 4 on, --load_in_4bit quantises them.


def saved_settings(options: Options) -> dict[str, str] | None:
    """The settings of the run that is being resumed, if one is."""
    if not (wish := options.resume_from_checkpoint):
        return None
    folder = Path(options.output_dir or ".").expanduser()
    named = [folder] if wish == "latest" else [Path(wish).expanduser(), folder / wish]
    # By the time of the export, --save_total_limit may have replaced that checkpoint with later ones.
    for place in list(filter(Path.is_dir, named)) or [folder if options.output_dir else named[0].parent]:
        for path in (*place.glob("custom_checkpoint_0.pkl"), *place.glob("step_*/custom_checkpoint_0.pkl")):
            with contextlib.suppress(CheckpointError):  # all checkpoints of a run agree, so any whole one will do
                return preflight.read(path)["settings"]
    return None


def rules_of(options: Options) -> int:
    return NEWEST_RULES if (saved := saved_settings(options)) is None else int(saved.get(RULES, 1))


def was_begun_by_0_1(options: Options) -> bool:
    """Whether version 0.1.0 began the run.

    Such a run trains a vision tower that no text reaches, and decays a state-space layer's constants.
    """
    return rules_of(options) == 1


def has_split_of_0_2(options: Options) -> bool:
    """Whether the resumed run held out the start of its data. With today's split, it would evaluate on trained rows."""
    saved = saved_settings(options)
    return saved is not None and not json.loads(saved[DATA]).startswith(splits.RULES)
