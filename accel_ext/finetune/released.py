"""Runs that version 0.1.0 began keep its choice of what trains, since their checkpoints hold exactly that state."""

import contextlib
from pathlib import Path

from ..checkpoint import preflight
from ..errors import CheckpointError
from .options import Options

RULES = "the version of the rules for what trains"  # a setting that only later runs record


def continues_released_run(options: Options) -> bool:
    """Such a run trains a vision tower that no text reaches, and decays a state-space layer's constants."""
    if not (wish := options.resume_from_checkpoint):
        return False
    folder = Path(options.output_dir or ".").expanduser()
    named = [folder] if wish == "latest" else [Path(wish).expanduser(), folder / wish]
    # By the time of the export, --save_total_limit may have replaced that checkpoint with later ones.
    for place in list(filter(Path.is_dir, named)) or [folder if options.output_dir else named[0].parent]:
        for path in (*place.glob("custom_checkpoint_0.pkl"), *place.glob("step_*/custom_checkpoint_0.pkl")):
            with contextlib.suppress(CheckpointError):  # all checkpoints of a run agree, so any whole one will do
                return RULES not in preflight.read(path)["settings"]
    return False
