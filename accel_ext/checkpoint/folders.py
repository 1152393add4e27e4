"""Checkpoint folders on disk: the manifest, the atomic commit, finding the latest, pruning."""

import json
import os
import re
import shutil
import warnings
import zlib
from pathlib import Path
from typing import Any

from accel_ext.errors import CheckpointError

FORMAT_VERSION = 3
"""The version of the checkpoint format that `save_state` writes. `load_state` refuses a newer one."""
MANIFEST = "accel_ext.json"
_WHOLE = ".whole"  # inside a folder that existed already: a finished checkpoint that is being moved into place
_PARTIAL = ".partial"
_PRUNED = ".pruned"


def checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return {"bytes": path.stat().st_size, "crc32": crc}


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging_folder(target: Path) -> Path:
    """Make the folder in which a checkpoint is written.

    Hidden, and on the target's file system. A folder that exists may be a mount point, or hold the user's files.
    """
    return target / _PARTIAL if target.is_dir() else target.with_name(f".{target.name}{_PARTIAL}")


def commit(staging: Path, target: Path, facts: dict[str, Any]) -> None:
    """Seal `staging` and make it `target`. Until the first rename the old state stands; after it, the new."""
    files = sorted(path for path in staging.rglob("*") if path.is_file())
    listing = {path.relative_to(staging).as_posix(): checksum(path) for path in files}
    (staging / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **facts, "files": listing}, indent=1))
    for path in (*files, staging / MANIFEST, staging):
        _flush(path)
    if staging.parent == target:
        staging.rename(target / _WHOLE)
        finish_commit(target)
    else:
        staging.rename(target)
    _flush(target.parent)


def finish_commit(target: Path) -> None:
    """Move a sealed checkpoint over an older one in the same folder. After a kill, running it again completes it."""
    whole = target / _WHOLE
    if (whole / MANIFEST).is_file():
        listed = json.loads((whole / MANIFEST).read_text())["files"]
        for stale in set(_listed_files(target)).difference(listed):
            (target / stale).unlink(missing_ok=True)
        for name in (*listed, MANIFEST):
            if (whole / name).exists():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (whole / name).replace(target / name)
        _flush(target)
    shutil.rmtree(whole, ignore_errors=True)


def _listed_files(folder: Path) -> list[str]:
    """The files of the checkpoint that `folder` held before. Anything else in it is the user's."""
    try:
        names = list(json.loads((folder / MANIFEST).read_text())["files"])
    except (OSError, ValueError, KeyError):
        return []
    return [name for name in names if (folder / name).resolve().is_relative_to(folder.resolve())]


def verify(folder: Path) -> dict[str, Any] | None:
    """The manifest, once every file matches it. `None` for a checkpoint that stock Accelerate wrote."""
    finish_commit(folder)
    if not (folder / MANIFEST).is_file():
        if any(folder.glob("accel_ext_rank_*")):
            raise CheckpointError(f"The checkpoint {folder} is incomplete: {MANIFEST} is missing.")
        return None
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        version, files = manifest["format_version"], manifest["files"]
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {MANIFEST} cannot be read ({error}).") from None
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade accel_ext."
        )
    for name, expected in files.items():
        if not (folder / name).is_file():
            raise CheckpointError(f"The checkpoint {folder} is incomplete: {name} is missing.")
        if (folder / name).stat().st_size != expected["bytes"] or checksum(folder / name) != expected:
            raise CheckpointError(f"The checkpoint {folder} is damaged: {name} was cut short or changed after saving.")
    return manifest


def process_count(folder: Path) -> int | None:
    """How many processes wrote the checkpoint. Stock's says so only by its files, if the nodes share a disk."""
    if (folder / MANIFEST).is_file():
        return json.loads((folder / MANIFEST).read_text())["num_processes"]
    on_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    return (len(list(folder.glob("random_states_*.pkl"))) or None) if on_one_node else None


def _numbered(folder: Path, prefix: str) -> list[Path]:
    """List the numbered checkpoints, oldest first."""
    found = [
        (re.fullmatch(rf"{re.escape(prefix)}(\d+)", path.name), path) for path in folder.glob("*") if path.is_dir()
    ]
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


def latest_checkpoint(folder: str | os.PathLike[str], prefix: str = "step_") -> Path | None:
    """The whole checkpoint in `folder` with the highest number. A damaged one is passed over with a warning."""
    for path in reversed(_numbered(Path(folder), prefix)):
        try:
            if verify(path) is None and not any(path.glob("random_states_*.pkl")):  # stock writes these last
                raise CheckpointError(f"The checkpoint {path} is incomplete: it has no random state.")
        except CheckpointError as error:
            warnings.warn(f"{error} Trying an earlier one.", stacklevel=2)
        else:
            return path
    return None


def prune_checkpoints(
    folder: str | os.PathLike[str], keep: int, prefix: str = "step_", *, newest: Path | None = None
) -> None:
    """Delete all but the last `keep` checkpoints up to `newest` (by default the latest whole one), and what killed
    saves left behind. Higher numbers are damaged or belong to an abandoned run, and must not push a good one out."""
    folder = Path(folder)
    newest = newest or latest_checkpoint(folder, prefix)
    numbered = _numbered(folder, prefix)
    if newest not in numbered:
        return
    for path in numbered[: max(0, numbered.index(newest) + 1 - max(keep, 1))]:
        hidden = path.with_name(f".{path.name}{_PRUNED}")
        shutil.rmtree(hidden, ignore_errors=True)
        path.rename(hidden)  # so that a kill cannot leave half a checkpoint under a good name
    for suffix in (_PRUNED, _PARTIAL):
        for leftover in folder.glob(f".{prefix}*{suffix}"):
            shutil.rmtree(leftover, ignore_errors=True)
