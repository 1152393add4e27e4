"""Write docs/api.md from the signatures and docstrings of the public names.

    python docs/make_api.py

It parses the source and imports none of it, so the page does not depend on the versions that are installed.
"""

import ast
import functools
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
# The public names of each module. `None` stands for its `__all__`.
PUBLIC: dict[str, list[str] | None] = {
    "accel_ext": None,
    "accel_ext.causal_lm": None,
    "accel_ext.trainers": None,
    "accel_ext.checkpoint": None,
    "accel_ext.data": None,
    "accel_ext.finetune": [
        "Job",
        "Options",
        "Training",
        "exit_status",
        "make_accelerator",
        "parse_as",
        "parse_options",
    ],
    "accel_ext.finetune.dpo": None,
}
NOT_BUILT_BY_USERS = {"Step"}  # so the constructor is left out
INTRODUCTION = """# API reference

This page is generated from the source. To change it, edit the docstring and run `make api`.
"Stock" means Accelerate without this package."""


class Entry(NamedTuple):
    """A public name, or a method or property of a public class."""

    name: str
    signature: str
    docstring: str | None


def path_of(module: str) -> Path:
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def parse(module: str) -> ast.Module:
    return ast.parse(path_of(module).read_text())


def find(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """The module and the statement that define a name, or `None` if it comes from another library."""
    for node in parse(module).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return module, node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return module, node
    package = module if path_of(module).stem == "__init__" else module.rpartition(".")[0]
    for statement in ast.walk(parse(module)):
        if isinstance(statement, ast.ImportFrom) and statement.level:
            source = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            for alias in statement.names:
                if (alias.asname or alias.name) == name:
                    return find(source, alias.name)
    return None


def spelled(node: ast.expr) -> str:
    """Its code, with double quotes as in the source."""
    code = ast.unparse(node)
    return code if '"' in code else code.replace("'", '"')


def parameter(name: str, annotation: ast.expr | None, default: ast.expr | None = None) -> str:
    if isinstance(default, ast.Call) and spelled(default.func) == "_option":  # a field of `Options`
        default = default.args[0]
    return name + (f": {spelled(annotation)}" if annotation else "") + (f" = {spelled(default)}" if default else "")


def parameters_of(function: ast.FunctionDef) -> list[str]:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    found = [parameter(a.arg, a.annotation, default) for a, default in zip(positional, defaults, strict=True)]
    if given.vararg or given.kwonlyargs:
        found.append(parameter(f"*{given.vararg.arg}", given.vararg.annotation) if given.vararg else "*")
    found += [parameter(a.arg, a.annotation, d) for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    if given.kwarg:
        found.append(parameter(f"**{given.kwarg.arg}", given.kwarg.annotation))
    return [text for text in found if text not in ("self", "cls")]


def signature(start: str, parameters: list[str], end: str = "") -> str:
    line = f"{start}({', '.join(parameters)}){end}"
    return line if len(line) <= 100 else "\n".join([f"{start}(", *(f"    {p}," for p in parameters), f"){end}"])


def function_entry(name: str, node: ast.FunctionDef) -> Entry:
    decorators, returns = set(map(spelled, node.decorator_list)), spelled(node.returns) if node.returns else "Any"
    if decorators & {"property", "functools.cached_property"}:
        return Entry(name, f"{name}: {returns}", ast.get_docstring(node))
    if any(decorator.endswith("contextmanager") for decorator in decorators):
        returns = returns.replace("Iterator", "ContextManager", 1)
    return Entry(name, signature(name, parameters_of(node), f" -> {returns}"), ast.get_docstring(node))


def methods_of(node: ast.stmt) -> dict[str, ast.FunctionDef]:
    return {child.name: child for child in ast.iter_child_nodes(node) if isinstance(child, ast.FunctionDef)}


def class_entries(name: str, module: str, node: ast.ClassDef) -> Iterator[Entry]:
    methods = methods_of(node)
    annotated = (f for f in node.body if isinstance(f, ast.AnnAssign) and "ClassVar" not in spelled(f.annotation))
    fields = [parameter(spelled(f.target), f.annotation, f.value) for f in annotated]
    parameters = parameters_of(methods["__init__"]) if "__init__" in methods else fields
    lines = [signature(f"class {name}", list(map(spelled, node.bases))).removesuffix("()")]
    if parameters and name not in NOT_BUILT_BY_USERS:
        lines = [*(lines if node.bases else []), signature(name, parameters)]
    yield Entry(name, "\n".join(lines), ast.get_docstring(node))

    bases = filter(None, (find(module, spelled(base)) for base in node.bases))
    inherited = {method for _, base in bases for method in methods_of(base)}
    for method, definition in methods.items():
        is_public = method == "__call__" or not method.startswith("_")
        if is_public and (method not in inherited or ast.get_docstring(definition)):
            yield function_entry(f"{name}.{method}", definition)


def constant_entry(name: str, module: str, node: ast.Assign) -> Entry:
    """A constant's docstring is the string on the line after it."""
    body = parse(module).body
    docstring = ast.get_docstring(ast.Module(body[body.index(node) + 1 :], []))
    return Entry(name, f"{name} = {spelled(node.value)}" if isinstance(node.value, ast.Constant) else name, docstring)


def entries(module: str) -> Iterator[Entry]:
    exported = find(module, "__all__")
    for name in PUBLIC[module] or ast.literal_eval(exported[1].value):
        match find(module, name):
            case home, ast.ClassDef() as node:
                yield from class_entries(name, home, node)
            case _, ast.FunctionDef() as node:
                yield function_entry(name, node)
            case home, ast.Assign() as node:
                yield constant_entry(name, home, node)
            case _:
                raise LookupError(f"{module} neither defines {name} nor imports it from this package.")


def as_markdown(docstring: str) -> str:
    """Turn the `Args:` and `Attributes:` sections into lists."""

    def as_list(section: re.Match[str]) -> str:
        items = re.sub(r"^    (\w+): ", r"- `\1`: ", section[2], flags=re.MULTILINE)
        return f"{section[1].replace('Args', 'Arguments')}:\n\n" + items.replace("\n        ", "\n  ")

    return re.sub(r"^(Args|Attributes):\n((?:    .*\n?)+)", as_list, docstring, flags=re.MULTILINE)


def render() -> str:
    contents, parts = ["| module | names |", "|---|---|"], []
    for module in PUBLIC:
        listed = list(entries(module))
        links = (f"[`{entry.name}`](#{entry.name.lower()})" for entry in listed if "." not in entry.name)
        contents.append(f"| `{module}` | {', '.join(links)} |")
        parts += [f"## `{module}`", ast.get_docstring(parse(module)) or ""]
        for name, code, docstring in listed:
            level = "####" if "." in name else "###"
            parts += [f"{level} `{name}`", f"```python\n{code}\n```", as_markdown(docstring or "")]
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(contents), *parts])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
