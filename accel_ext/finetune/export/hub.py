"""`--push_to_hub`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from accel_ext.errors import brief
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.files.file_names import MODEL_FILES, TOKENIZER_FILES

from .base_files import matches


def open_repository(options: Options, folder: Path) -> str:
    """Check the login and the right to write, and return the repository's name. A new repository is private."""
    api = huggingface_hub.HfApi()
    try:
        user = api.whoami()["name"]
    except Exception as error:
        raise RecipeError(f"--push_to_hub: cannot log in ({brief(error):.200}); run `hf auth login`") from error
    name = options.hub_model_id or folder.absolute().name
    name = name if "/" in name else f"{user}/{name}"
    try:
        huggingface_hub.utils.validate_repo_id(name)
        if not options.dry_run:
            api.create_repo(name, private=True, exist_ok=True)
            api.auth_check(name, write=True)
    except Exception as error:
        fix = "check --hub_model_id, and that your token may write"
        raise RecipeError(f"--push_to_hub: cannot write to {name} ({brief(error):.200}); {fix}") from error
    return name


def upload(repository: str, folder: Path, names: Sequence[str]) -> None:
    """Upload these files in one commit. An earlier model's files go, as they would be loaded with this one."""
    api = huggingface_hub.HfApi()
    try:
        there = set(api.list_repo_files(repository)) - set(names)
        stale = [CommitOperationDelete(name) for name in sorted(there) if matches(name, MODEL_FILES + TOKENIZER_FILES)]
        added = [CommitOperationAdd(name, folder / name) for name in names]
        api.create_commit(repository, [*stale, *added], commit_message="Upload a model trained with accel_ext")
    except Exception as error:
        retry = ["hf", "upload", repository, str(folder), *(word for name in names for word in ("--include", name))]
        raise RecipeError(
            f"the upload to {repository} failed ({brief(error):.200}). The export is whole in {folder}; to try again, "
            f"run: {shlex.join(retry)}"
        ) from error
