"""A run that version 0.2.0 or an earlier one began keeps its data: the labels, the held-out share and the order."""

import contextlib
import json
from pathlib import Path

from ..checkpoint import preflight
from ..data.splits import RULES
from ..errors import CheckpointError
from .options import Options


def keeps_released_data(options: Options) -> bool:
    """Whether the run resumes such a one. Its position, and its losses so far, mean nothing on other rows."""
    if not (wish := options.resume_from_checkpoint):
        return False
    folder = Path(options.output_dir or ".").expanduser()
    named = [folder] if wish == "latest" else [Path(wish).expanduser(), folder / wish]
    # By the time of the export, pruning may have replaced that checkpoint with later ones.
    for place in list(filter(Path.is_dir, named)) or [folder if options.output_dir else named[0].parent]:
        for path in (*place.glob("custom_checkpoint_0.pkl"), *place.glob("step_*/custom_checkpoint_0.pkl")):
            with contextlib.suppress(CheckpointError):  # all checkpoints of a run agree, so any whole one will do
                return not json.loads(preflight.read(path)["settings"]["the tokenised data"]).startswith(RULES)
    return False
