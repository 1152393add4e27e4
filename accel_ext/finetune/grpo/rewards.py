"""The user's reward functions: loading them, calling them as TRL does, and saying what went wrong in them."""

import asyncio
import copy
import functools
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from accel_ext.errors import brief
from accel_ext.finetune.errors import RecipeError

Function = Callable[..., Any]


class RewardError(RecipeError):
    """A reward function has raised, or has returned something that is no reward."""


def _module(path: Path, index: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"accel_ext_rewards_{index}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise RecipeError(f"--reward: {path} is not a Python file")
    sys.path.append(str(path.parent))  # for the modules beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise RecipeError(f"--reward: {path} raised {type(error).__name__}: {brief(error):.300}") from error
    return module


def load_functions(names: Sequence[str]) -> dict[str, Function]:
    """Load each `FILE.py:FUNCTION`, by the name under which it is logged."""
    modules: dict[Path, ModuleType] = {}
    functions: dict[str, Function] = {}
    for file, _, name in (given.rpartition(":") for given in names):
        if not (file and name.isidentifier()) or name in functions:
            raise RecipeError(f"--reward {file}:{name}: expected FILE.py:FUNCTION, with a name that no other has")
        if (path := Path(file).expanduser().resolve()) not in modules:
            modules[path] = _module(path, len(modules))
        if not callable(function := getattr(modules[path], name, None)):
            raise RecipeError(f"--reward: {file} has no function {name}")
        functions[name] = function
    return functions


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """All calls share one, since a function's client or semaphore is bound to the first that it meets."""
    return asyncio.new_event_loop()


def _called(function: Function, columns: dict[str, list[Any]], shared: dict[str, Any]) -> Any:
    result = function(**copy.deepcopy(columns), **shared)  # One function may change its arguments.
    return _event_loop().run_until_complete(result) if inspect.iscoroutine(result) else result


def _failure(name: str, what: str, prompt: object) -> RewardError:
    return RewardError(f"the reward function {name} {what}, for the prompt {prompt!r:.300}")


def _prompt_at_fault(call: Callable[[dict[str, list[Any]]], Any], columns: dict[str, list[Any]]) -> object:
    """The first on whose completions alone the function raises."""
    prompts = columns["prompts"]
    for prompt in prompts:
        try:
            call(
                {
                    key: [x for x, own in zip(values, prompts, strict=True) if own == prompt]
                    for key, values in columns.items()
                }
            )
        except Exception:
            return prompt
    return prompts[0]


def scores_of(name: str, function: Function, columns: dict[str, list[Any]], shared: dict[str, Any]) -> np.ndarray:
    """A score for each completion, with NaN where the function does not apply."""
    prompts, call = columns["prompts"], functools.partial(_called, function, shared=shared)
    try:
        given = call(columns)
    except Exception as error:
        what = f"raised {type(error).__name__} ({brief(error):.200})"
        raise _failure(name, what, _prompt_at_fault(call, columns)) from error
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple) or len(given) != len(prompts):
        found = f"{len(given)} rewards" if isinstance(given, list | tuple) else f"a {type(given).__name__}"
        raise _failure(name, f"returned {found} and not a list of {len(prompts)}, one for each completion", prompts[0])
    for value, prompt in zip(given, prompts, strict=True):
        if value is not None and not (hasattr(value, "__float__") and np.ndim(value) == 0 and math.isfinite(value)):
            raise _failure(name, f"returned {value!r:.80}, and not a finite number or None", prompt)
    return np.array([math.nan if value is None else float(value) for value in given])


def advantages_of(rewards: np.ndarray, scales: bool) -> np.ndarray:
    """How much better each completion is than its group, which is a row. One that has no reward gets 0."""
    result = np.zeros_like(rewards)
    for group, found in zip(rewards, result, strict=True):
        if len(set(scored := group[~np.isnan(group)])) > 1:
            found[:] = np.nan_to_num(group - scored.mean()) / (scored.std(ddof=1) + 1e-4 if scales else 1)
    return result
