"""One line for whatever goes wrong in reading a model's files."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors import SafetensorError

from accel_ext.errors import brief

from .errors import RecipeError


@contextmanager
def loading(what: str, name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError) as error:
        cause = brief(error)
        # Weights that do not fit the config, and a damaged .bin file.
        if isinstance(error, RuntimeError) and "mismatch" not in str(error) and "PytorchStreamReader" not in cause:
            raise
        if isinstance(error.__cause__, GatedRepoError):
            fix = "accept its terms on its Hub page, and log in with `hf auth login`"
            raise RecipeError(f"{name}: cannot load the {what}, as it is gated; {fix}") from error
        if isinstance(error.__cause__, RepositoryNotFoundError) or "Repo id must" in cause:
            cause = "it is neither a folder nor a Hub repository that you can read"
        raise RecipeError(f"{name}: cannot load the {what} ({cause:.300}); check {flag}") from error
