"""Tokenise a source once, to disk."""

import hashlib
import json
import os
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from huggingface_hub.constants import HF_HOME
from tqdm.auto import tqdm

from accel_ext.data.errors import DataError
from accel_ext.data.sources import Source
from accel_ext.data.tally import Tally
from accel_ext.errors import brief

from .corpus import Corpus, TokenFile
from .tokenizing import Encoder, holds_chat

_FORMAT = 5  # Raise this with any change to how documents become tokens.
_FILES = ("tokens.bin", "bounds.bin", "continues.bin")


@dataclass
class Tokenized:
    """One source's tokens, with the counts of what was read and a digest that identifies them."""

    corpus: Corpus
    tally: Tally
    digest: str
    from_cache: bool


def default_cache_dir() -> Path:
    """The folder for tokens. It is inside the cache of `datasets`, which local files do not need to have installed."""
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")) / "accel_ext"


def tokenize_once(source: Source, encoder: Encoder, cache_dir: Path, not_before: float = 0.0) -> Tokenized:
    """Return the source's tokens, which stay on disk. An entry made before the time `not_before` is made again.

    Every process calls this. The first one does the work while the others wait on a file lock, which,
    unlike a barrier, cannot time out on a large corpus.
    """
    chat = holds_chat(source)
    key = json.dumps([_FORMAT, source.version(), encoder.version(chat)])
    folder = cache_dir / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            from_cache = _is_whole(folder, not_before)
            if not from_cache:
                _write(folder, source, encoder)
            index = json.loads((folder / "index.json").read_text())
            tokens, bounds = TokenFile(folder / "tokens.bin"), np.fromfile(folder / "bounds.bin", dtype=np.int64)
            continues = np.fromfile(folder / "continues.bin", dtype=bool)
    except OSError as error:
        raise DataError(
            f"{cache_dir}: cannot keep the tokens here ({brief(error)}); pass another --cache_dir, or --streaming"
        ) from error
    corpus = Corpus(tokens, bounds if chat else bounds[[0, -1]], chat, continues)
    return Tokenized(corpus, Tally(**index["tally"]), index["digests"]["tokens.bin"], from_cache)


def _is_whole(folder: Path, not_before: float) -> bool:
    """Whether every byte is as it was written. A crash can leave a file at its size, but full of zeros."""
    try:
        index = (folder / "index.json").read_bytes()
        if (folder / "index.sha256").read_bytes() != hashlib.sha256(index).hexdigest().encode():
            return False
        entry = json.loads(index)
        return entry["made"] >= not_before and entry["digests"] == _digests(folder)
    except FileNotFoundError:
        return False


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    for name in _FILES:
        with open(folder / name, "rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _write(folder: Path, source: Source, encoder: Encoder) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # Unlinking leaves another run's open file whole; truncating would not.
    folder.mkdir()
    tally = Tally()
    try:
        with (
            open(folder / "tokens.bin", "wb") as tokens,
            open(folder / "bounds.bin", "wb") as bounds,
            open(folder / "continues.bin", "wb") as continues,
            tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, leave=False, delay=0.5) as bar,
        ):
            bounds.write(np.int64(0).tobytes())
            for group in encoder.groups(source, tally):
                for position, stored in enumerate(group):
                    tokens.write(stored.tobytes())
                    bounds.write(np.int64(tokens.tell() // stored.itemsize).tobytes())
                    continues.write(bytes([position > 0]))
                    bar.update(len(stored))
        index = json.dumps({"made": time.time(), "digests": _digests(folder), "tally": asdict(tally)}).encode()
        (folder / "index.json").write_bytes(index)
        # Last, so an entry without it is unfinished.
        (folder / "index.sha256").write_text(hashlib.sha256(index).hexdigest())
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
