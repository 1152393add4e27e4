"""Write docs/api.md from the signatures and docstrings of the public names.

    python docs/make_api.py

griffe parses the source and imports none of it, so the page does not depend on the versions that are installed.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
PUBLIC = ["accel_ext", *(f"accel_ext.{name}" for name in ("causal_lm", "trainers", "checkpoint", "data", "finetune"))]
PUBLIC += ["accel_ext.finetune.dpo", "accel_ext.finetune.grpo"]
NOT_BUILT_BY_USERS = {"Step"}  # so the constructor is left out
INTRODUCTION = """# API reference

This page is generated from the source. To change it, edit the docstring and run `make api`.
"Stock" means Accelerate without this package."""


class Entry(NamedTuple):
    """A public name, or a method or property of a public class."""

    name: str
    signature: str
    docstring: str


def call(start: str, function: griffe.Function) -> str:
    words: list[str] = []
    for parameter in (p for p in function.parameters if p.name not in ("self", "cls")):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not any(word.startswith("*") for word in words):
            words.append("*")
        default = parameter.default
        if isinstance(default, griffe.ExprCall) and str(default.function) == "_option":  # a field of `Options`
            default = default.arguments[0]
        words.append(f"{stars}{parameter.name}: {parameter.annotation}" + f" = {default}" * bool(default and not stars))
    line = f"{start}({', '.join(words)})"
    return line if len(line) <= 90 else "\n".join([f"{start}(", *(f"    {word}," for word in words), ")"])


def signature(name: str, item: griffe.Object) -> str:
    if item.is_function:
        is_context = any(str(decorator.value).endswith("contextmanager") for decorator in item.decorators)
        return f"{call(name, item)} -> {str(item.returns).replace('Iterator', 'ContextManager', is_context)}"
    if item.is_class:
        lines = [f"class {name}({', '.join(map(str, item.bases))})".removesuffix("()")]
        if "__init__" in item.members and name not in NOT_BUILT_BY_USERS:
            lines = [*(lines if item.bases else []), call(name, item["__init__"])]
        return "\n".join(lines)
    if "property" in item.labels:
        return f"{name}: {item.annotation}"
    return f"{name} = {item.value}" if isinstance(item.value, str) else name


def entry(name: str, item: griffe.Object) -> Entry:
    code = signature(name, item)
    return Entry(name, code if '"' in code else code.replace("'", '"'), item.docstring.value if item.docstring else "")


def entries(module: griffe.Module) -> Iterator[Entry]:
    """Yield each exported name and its public methods. An override with no docstring of its own is left out."""
    for name in module.exports:
        yield entry(name, item := module[name].final_target if module[name].is_alias else module[name])
        inherited = {method for base in item.mro() for method in base.members} if item.is_class else set()
        for method, member in sorted(item.members.items(), key=lambda pair: pair[1].lineno or 0):
            is_public = method == "__call__" or not method.startswith("_")
            is_described = member.docstring or method not in inherited
            if is_public and is_described and (member.is_function or "property" in member.labels):
                yield entry(f"{name}.{method}", member)


def public_modules() -> list[griffe.Module]:
    package = griffe.load("accel_ext", search_paths=[ROOT], allow_inspection=False)
    return [package.modules_collection[name] for name in PUBLIC]


def as_markdown(docstring: str) -> str:
    """Turn the `Args:` and `Attributes:` sections into lists."""

    def as_list(section: re.Match[str]) -> str:
        items = re.sub(r"^    (\w+): ", r"- `\1`: ", section[2], flags=re.MULTILINE)
        return f"{section[1].replace('Args', 'Arguments')}:\n\n" + items.replace("\n        ", "\n  ")

    return re.sub(r"^(Args|Attributes):\n((?:    .*\n?)+)", as_list, docstring, flags=re.MULTILINE)


def render(modules: list[griffe.Module]) -> str:
    contents, parts = ["| module | names |", "|---|---|"], []
    for module in modules:
        links = (f"[`{name}`](#{name.lower()})" for name in module.exports)
        contents.append(f"| `{module.path}` | {', '.join(links)} |")
        parts += [f"## `{module.path}`", module.docstring.value]
        for name, code, docstring in entries(module):
            level = "####" if "." in name else "###"
            parts += [f"{level} `{name}`", f"```python\n{code}\n```", as_markdown(docstring)]
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(contents), *parts])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(public_modules()))
