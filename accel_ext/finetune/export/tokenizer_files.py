"""The tokenizer's files for the export: the ones that it came in, with only what the run changed replaced.

`save_pretrained` would write them in the newest spelling, which older readers refuse, and leave out settings such as
`legacy` and files such as `tokenizer.model`.
"""

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.files.file_names import TOKENIZER_FILES
from accel_ext.finetune.files.json_files import edit
from accel_ext.finetune.model.models import read_tokenizer, tokenizer_source

from .base_files import find, matches, small_files

_CONFIG, _SPECIALS = "tokenizer_config.json", "special_tokens_map.json"


def _pipeline(tokenizer: PreTrainedTokenizerBase) -> object:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return tokenizer.get_vocab()
    parts = json.loads(backend.to_str())
    return [parts[name] for name in ("normalizer", "pre_tokenizer", "model", "decoder", "added_tokens")]


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> object:
    text = f"One  two{tokenizer.eos_token}three {tokenizer.eos_token} 45\n"
    return _pipeline(tokenizer), tokenizer(text)["input_ids"], tokenizer.chat_template, tokenizer.eos_token


def _write_tokens(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    added = tokenizer.added_tokens_decoder
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        content = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        (folder / "tokenizer.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    edit(folder / _CONFIG, {"added_tokens_decoder": {str(at): token.__getstate__() for at, token in added.items()}})
    if any(folder.glob("*.model")) or (folder / "added_tokens.json").exists():  # for readers of SentencePiece's file
        edit(
            folder / "added_tokens.json", {str(token): at for at, token in added.items() if at >= tokenizer.vocab_size}
        )


def _write_changes(folder: Path, own: PreTrainedTokenizerBase, trained: PreTrainedTokenizerBase) -> None:
    specials = {name: x for name, x in trained.special_tokens_map.items() if x != own.special_tokens_map.get(name)}
    if (extra := list(map(str, trained.extra_special_tokens))) != list(map(str, own.extra_special_tokens)):
        settings = json.loads((folder / _CONFIG).read_bytes()) if (folder / _CONFIG).exists() else {}
        is_new = isinstance(settings.get("extra_special_tokens"), list)
        specials["extra_special_tokens" if is_new else "additional_special_tokens"] = extra
    flags = {name: getattr(trained, name, None) for name in ("legacy", "add_prefix_space")}
    edit(folder / _CONFIG, specials | {name: x for name, x in flags.items() if x != getattr(own, name, None)})
    if (folder / _SPECIALS).exists():
        edit(folder / _SPECIALS, specials)
    if trained.chat_template != own.chat_template:
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        trained.save_chat_templates(folder, {}, None, save_jinja_files=True)
        inline = trained.save_chat_templates(folder, {}, None, save_jinja_files=False)[0].get("chat_template")
        for name in (_CONFIG, "chat_template.json"):
            edit(folder / name, {"chat_template": inline}, only_if_present=True)
    if _pipeline(trained) != _pipeline(own):
        _write_tokens(folder, trained)


def _attempts(options: Options, trained: PreTrainedTokenizerBase) -> Iterator[Callable[[Path], object]]:
    """Ways to write the files, from the one that changes the least."""

    def changed(source: Path, own: PreTrainedTokenizerBase, folder: Path) -> None:
        for name, path in small_files(source).items():
            if matches(name, TOKENIZER_FILES) or name in own.vocab_files_names.values():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
        _write_changes(folder, own, trained)

    def with_class(write: Callable[[Path], object], kind: str, folder: Path) -> None:
        write(folder)
        edit(folder / _CONFIG, {"tokenizer_class": kind})
        if kind == "PreTrainedTokenizerFast":  # which takes tokenizer.json as it is, where other classes rebuild it
            edit(folder / _CONFIG, trained.special_tokens_map)
            _write_tokens(folder, trained)

    writers: list[Callable[[Path], object]] = []
    for source in dict.fromkeys(filter(None, [options.model_name_or_path, tokenizer_source(options)])):
        with contextlib.suppress(RecipeError):  # The model came without one.
            own = read_tokenizer(options, source)
            path = find(options, source, _CONFIG, "tokenizer.json", "config.json")
            if path and own.get_vocab().items() <= trained.get_vocab().items():
                writers.append(functools.partial(changed, path.parent, own))
    for write in (*writers, trained.save_pretrained):
        yield write
        yield functools.partial(with_class, write, type(trained).__name__)
        yield functools.partial(with_class, write, "PreTrainedTokenizerFast")


def tokenizer_files(options: Options, trained: PreTrainedTokenizerBase, beside: dict[str, bytes]) -> dict[str, bytes]:
    """Files that load as `trained`, in a folder that also has the files `beside`, such as the model's config."""
    wanted = _behaviour(trained)
    for write in _attempts(options, trained):
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(RecipeError):
            write(folder := Path(scratch))
            files = {name: path.read_bytes() for name, path in small_files(folder).items()}
            for name, content in beside.items():
                (folder / name).write_bytes(content)
            if _behaviour(read_tokenizer(options, scratch)) == wanted:
                return files
    raise RecipeError(
        f"{tokenizer_source(options)}: once it is saved, this tokenizer would split text differently than in "
        "training; pass another --tokenizer_name"
    )
