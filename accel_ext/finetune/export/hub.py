"""`--push_to_hub`."""

import json
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from accel_ext.errors import brief
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.config.repeating import for_others, options_file
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.files.file_names import MODEL_FILES, OPTIONS, TOKENIZER_FILES

from .base_files import matches

_ADAPTER_CONFIG = "adapter_config.json"
_OF_A_MODEL: tuple[str, ...] = (
    *MODEL_FILES,
    *TOKENIZER_FILES,
    "README.md",
    OPTIONS,
    "*processor_config.json",
    "*processing_*.py",
)
_OF_A_MODEL += ("modeling_*.py", "configuration_*.py", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")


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


def belongs_to_a_model(name: str) -> bool:
    """A base's own folder may also hold its user's data, logs and scripts, which the export has copied."""
    return matches(name, _OF_A_MODEL)


def _without_local_paths(options: Options, folder: Path, names: Sequence[str]) -> dict[str, bytes]:
    files = {OPTIONS: options_file(options, is_shared=True)}
    if _ADAPTER_CONFIG in names:
        config = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
        config["base_model_name_or_path"] = for_others(config["base_model_name_or_path"])
        files[_ADAPTER_CONFIG] = json.dumps(config, indent=2).encode()
    return files


def upload(options: Options, repository: str, folder: Path, names: Sequence[str]) -> None:
    """Upload these files in one commit. An earlier model's files go, as they would be loaded with this one."""
    api, rewritten, aside = huggingface_hub.HfApi(), _without_local_paths(options, folder, names), folder / ".upload"
    shutil.rmtree(aside, ignore_errors=True)
    try:
        there = set(api.list_repo_files(repository)) - set(names)
        stale = [CommitOperationDelete(name) for name in sorted(there) if matches(name, MODEL_FILES + TOKENIZER_FILES)]
        added = [CommitOperationAdd(name, rewritten.get(name) or folder / name) for name in names]
        api.create_commit(repository, [*stale, *added], commit_message="Upload a model trained with accel_ext")
    except Exception as error:
        aside.mkdir()
        for name, content in rewritten.items():
            (aside / name).write_bytes(content)
        included = (word for name in names if name not in rewritten for word in ("--include", name))
        retries = (
            ["hf", "upload", repository, str(folder), ".", *included],
            ["hf", "upload", repository, str(aside), "."],
        )
        raise RecipeError(
            f"the upload to {repository} failed ({brief(error):.200}). The export is whole in {folder}; to try again, "
            f"run: {' && '.join(map(shlex.join, retries))}"
        ) from error
