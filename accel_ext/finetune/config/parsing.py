"""From a command line and a YAML file to checked `Options`."""

import argparse
import difflib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml

from accel_ext.errors import brief
from accel_ext.finetune.errors import Mistakes, RecipeError

from .adapter_files import with_adapter
from .options import DEFAULT_MODEL, Options
from .values import column, truth

T = TypeVar("T", bound=Options)
_COMMA_LISTS = ("lora_target_modules", "lora_modules_to_save", "freeze", "report_to")
_LORA_OPTIONS = (
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "lora_modules_to_save",
    "merge_lora",
    "use_dora",
    "use_rslora",
)
_OF_A_DATASET = ("dataset_config_name", "dataset_train_split", "dataset_test_split")
_YAML_NULL = "tag:yaml.org,2002:null"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RecipeError(message)


def parse_options(argv: Sequence[str] | None, configs: Path | None = None) -> Options:
    """Read the options.

    Flags win over `--config`, which wins over the defaults. `--config NAME` also looks in `configs`.
    """
    return parse_as(Options, argv, configs)


def parse_as(kind: type[T], argv: Sequence[str] | None, configs: Path | None = None) -> T:
    """`parse_options` for a subclass of `Options`, whose own fields become flags too."""
    mistakes: list[str] = []
    flags, unknown = _parser(kind, mistakes).parse_known_args(argv)
    # What follows an unknown flag is its value.
    strays = [word for at, word in enumerate(unknown) if word.startswith("--") or not at]
    mistakes += [_unknown(kind, word.split("=")[0], "flag") for word in strays]
    given = vars(flags)
    if "config" in given:
        from_file = _read_config(kind, given.pop("config"), configs, mistakes)
        # Either flag replaces the file's training data, and a number of epochs its number of updates.
        # An adapter brings its own LoRA settings.
        for flag, displaced in (
            ("train_file", ("dataset_name", "train_weights", *_OF_A_DATASET)),
            ("dataset_name", ("train_file", "train_weights")),
            ("warmup_ratio", ("num_warmup_steps",)),
            ("num_warmup_steps", ("warmup_ratio",)),
            ("num_train_epochs", ("max_train_steps",)),
            (
                "adapter",
                (
                    "lora_rank",
                    "lora_alpha",
                    "lora_dropout",
                    "lora_target_modules",
                    "lora_modules_to_save",
                    "use_dora",
                    "use_rslora",
                ),
            ),
        ):
            from_file = {key: value for key, value in from_file.items() if not (flag in given and key in displaced)}
        given = from_file | given
    if mistakes:
        raise Mistakes(mistakes)
    for name in _COMMA_LISTS & given.keys():
        given[name] = [word.strip() for words in given[name] for word in words.split(",") if word.strip()]
    if not given.keys() & {"train_file", "dataset_name"} and "adapter" in given:
        given = {"max_train_steps": 0 if given.get("merge_lora") and "num_train_epochs" not in given else None} | given
    elif not given.keys() & {"train_file", "dataset_name"}:
        given = kind.demo | ({"max_train_steps": None} if "num_train_epochs" in given else {}) | given
    options = kind(**{key: tuple(value) if isinstance(value, list) else value for key, value in given.items()})  # type: ignore[arg-type]
    return _checked(_completed(with_adapter(options, set(given)) if options.adapter else options))


def _fields(kind: type[Options]) -> dict[str, Field[Any]]:
    return {option.name: option for option in fields(kind)}


def _noting(mistakes: list[str], flag: str, convert: Callable[[Any], Any], given: Any) -> Any:
    try:
        return convert(given)
    except argparse.ArgumentTypeError as error:
        mistakes.append(f"{flag}: {error}")


def _parser(kind: type[Options], mistakes: list[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"{kind.recipe}.py",
        usage=f"accelerate launch {kind.recipe}.py [--config FILE.yaml] [options]",
        description=kind.purpose,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of these options, or a shipped one's name")
    for name, option in _fields(kind).items():
        convert, text = option.metadata["convert"], option.metadata["help"]
        shape: dict[str, Any] = {"metavar": "|".join(getattr(convert, "choices", ["VALUE"]))}
        if convert is truth:
            shape = {"nargs": "?", "const": True, "metavar": "true|false"}
        elif "on" in getattr(convert, "choices", ()):
            shape, text = shape | {"nargs": "?", "const": "on"}, f"{text} (default: {option.default})"
        elif option.default == ():
            shape |= {"nargs": "+", "action": "extend"}
        elif option.default is not None:
            text += f" (default: {option.default})"
        parser.add_argument(
            f"--{name}", type=functools.partial(_noting, mistakes, f"--{name}", convert), help=text, **shape
        )
    return parser


def _is_typo(name: str, known: str) -> bool:
    """A flag with another word or another number in it has another meaning, however alike the two look."""
    if name.replace("_", "") == known.replace("_", ""):
        return True
    words, theirs = name.split("_"), known.split("_")
    if len(words) != len(theirs) or re.findall(r"\d", name) != re.findall(r"\d", known):
        return False
    return all(difflib.SequenceMatcher(None, *pair).ratio() >= 0.74 for pair in zip(words, theirs, strict=True))


def _unknown(kind: type[Options], spelling: str, what: str) -> str:
    name = spelling.lstrip("-").replace("-", "_").lower()
    if name in kind.refused:
        return f"{spelling} is not supported; {kind.refused[name]}"
    close = difflib.get_close_matches(name, [known for known in (*_fields(kind), "config") if _is_typo(name, known)], 1)
    hint = f"did you mean {'--' * (what == 'flag')}{close[0]}?" if close else "--help lists them"
    return f"unknown {what} {spelling}; {hint}"


def _read_config(kind: type[Options], name: str, configs: Path | None, mistakes: list[str]) -> dict[str, Any]:
    path = Path(name).expanduser()
    shipped = {file.stem: file for file in sorted(configs.glob("*.yaml"))} if configs else {}
    if not path.is_file():
        if (stem := name.removesuffix(".yaml")) not in shipped:
            raise RecipeError(f"{name}: no such config file; pass a path, or one of {', '.join(shipped)}")
        path = shipped[stem]
    try:
        # Nodes keep each value as it was typed, where YAML's own types would turn `off` to False and `007` to 7.
        root = yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except RecursionError:
        raise RecipeError(f"{path}: is nested too deeply; expected lines of the form `option: value`") from None
    except (OSError, yaml.YAMLError) as error:
        raise RecipeError(f"{path}: cannot be read as YAML ({brief(error)})") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise RecipeError(f"{path}: expected lines of the form `option: value`")
    values: dict[str, Any] = {}
    for key, node in root.value if root else []:
        place, option = f"{path}, line {key.start_mark.line + 1}", key.value
        if not isinstance(key, yaml.ScalarNode):
            mistakes.append(f"{place}: expected the name of an option")
        elif option not in _fields(kind):
            mistakes.append(f"{place}: {_unknown(kind, option, 'key')}")
        elif option in values:
            mistakes.append(f"{place}: {option} is set twice; remove one")
        else:
            convert = functools.partial(_convert, _fields(kind)[option])
            values[option] = None if node.tag == _YAML_NULL else _noting(mistakes, f"{place}: {option}", convert, node)
    return {option: value for option, value in values.items() if value not in (None, [])}


def _convert(option: Field[Any], node: yaml.Node) -> Any:
    if option.name == "columns" and isinstance(node, yaml.MappingNode):
        if not all(isinstance(side, yaml.ScalarNode) for pair in node.value for side in pair):
            raise argparse.ArgumentTypeError("expected lines of the form `prompt: question`")
        return [column(f"{name.value}={own.value * (own.tag != _YAML_NULL)}") for name, own in node.value]
    many = option.default == ()
    items = node.value if many and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise argparse.ArgumentTypeError("expected a list of plain values" if many else "expected one plain value")
    values = [option.metadata["convert"](item.value) for item in items]
    return values if many else values[0]


def _completed(options: T) -> T:
    model = options.model_name_or_path or (None if options.config_name or options.model_type else DEFAULT_MODEL)
    trackers = options.report_to or ("all",) * options.with_tracking
    return replace(
        options,
        model_name_or_path=str(Path(model).resolve()) if model and Path(model).exists() else model,
        report_to=tuple(name.lower() for name in trackers if name.lower() != "none"),
        keep_best=options.keep_best or options.early_stopping_patience is not None,
    )


def _checked(options: T) -> T:
    from_scratch = options.model_name_or_path is None
    stray = [name for name in _LORA_OPTIONS if getattr(options, name) and not options.lora_rank]
    mapped = [pair.partition("=")[0] for pair in options.columns]
    mistakes = (
        (len(set(mapped)) < len(mapped), f"--columns gives a name twice, in {' '.join(options.columns)}; remove one"),
        (options.train_file and options.dataset_name, "pass --train_file or --dataset_name, not both"),
        *(
            (getattr(options, name) and not options.dataset_name, f"--{name} needs --dataset_name")
            for name in _OF_A_DATASET
        ),
        (
            options.dataset_test_split and options.validation_file,
            "pass --dataset_test_split or --validation_file, not both",
        ),
        (
            options.train_weights and len(options.train_weights) != len(options.train_file),
            f"--train_weights needs one number for each of the {len(options.train_file)} --train_file arguments",
        ),
        (options.warmup_ratio and options.num_warmup_steps, "pass --warmup_ratio or --num_warmup_steps, not both"),
        (options.hub_model_id and not options.push_to_hub, "--hub_model_id needs --push_to_hub"),
        (
            options.keep_best
            and not (options.validation_split_percentage or options.validation_file or options.dataset_test_split),
            "--keep_best and --early_stopping_patience need held-out data; raise --validation_split_percentage",
        ),
        (
            options.config_overrides and options.uses_lora and not options.merge_lora,
            "an adapter cannot carry --config_overrides; pass --merge_lora",
        ),
        (
            options.validation_file and not (options.train_file or options.dataset_name),
            "--validation_file needs data to train on; pass --train_file or --dataset_name",
        ),
        (options.streaming and options.max_train_steps is None, "a stream has no known length; pass --max_train_steps"),
        (options.num_gpus and not options.dry_run, "--num_gpus is for --dry_run; give the launcher --num_processes"),
        (stray, f"--{stray and stray[0]} needs --lora_rank or --adapter"),
        (from_scratch and not options.tokenizer_name, "training from scratch needs --tokenizer_name"),
        (
            from_scratch and (options.lora_rank or options.freeze),
            "--lora_rank and --freeze need trained weights; pass --model_name_or_path",
        ),
        (
            options.model_type and (options.model_name_or_path or options.config_name),
            "--model_type trains a default config from scratch; drop it, or --model_name_or_path and --config_name",
        ),
        (
            options.resume_from_checkpoint == "latest" and not options.output_dir,
            "--resume_from_checkpoint latest needs the run's --output_dir",
        ),
    )
    if found := [message for wrong, message in mistakes if wrong]:
        raise Mistakes(found)
    return options
