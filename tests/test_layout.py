"""Imports point one way, private names of other libraries stay in one file, and old import paths keep working."""

import ast
import graphlib
import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import accel_ext

ROOT = Path(accel_ext.__file__).parent
# A package may import only from those on later lines, and from the helpers that belong to no package.
ORDER = [
    {"finetune", "trainers"},
    {"data", "causal_lm"},
    {"accelerator"},
    {"checkpoint"},
    {"step"},
    {"capture", "check", "optim"},
    {"distributed", "watch"},
    {"precision"},
    {"errors", "_compat", "_swap", "_transfer", "fast_paths", "_moved"},
]
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(name):
    """The modules of ours that it imports when it runs, wherever in the file."""
    tree = ast.parse(SOURCES[name].read_text())
    for_types = [n for n in ast.walk(tree) if isinstance(n, ast.If) and ast.unparse(n.test) == "TYPE_CHECKING"]
    package = name if SOURCES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in set(ast.walk(tree)) - {node for block in for_types for node in ast.walk(block)}:
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found = (f"{base}.{alias.name}" if f"{base}.{alias.name}" in SOURCES else base for alias in node.names)
            yield from (module for module in found if module in SOURCES)


def test_imports_point_one_way():
    rank = {package: index for index, packages in enumerate(ORDER) for package in packages}
    for name in SOURCES.keys() - {"accel_ext"}:
        for other in imports_of(name):
            here, there = name.split(".")[1], (f"{other}.accelerator").split(".")[1]
            assert here == there or rank[here] < rank[there] or rank[there] == len(ORDER) - 1, f"{name} imports {other}"


def test_no_module_is_in_a_cycle():
    assert len(list(graphlib.TopologicalSorter({n: set(imports_of(n)) for n in SOURCES}).static_order())) == len(
        SOURCES
    )


def test_private_attributes_of_other_libraries_are_used_only_in_compat():
    for name in SOURCES.keys() - {"accel_ext._compat"}:
        for node in ast.walk(ast.parse(SOURCES[name].read_text())):
            is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_")
            if is_private and ast.unparse(node.value) not in ("self", "super()"):
                assert node.attr.startswith(("__", "_accel_ext", "_replace", "_make", "_extend")), (
                    f"{name}: {node.attr}"
                )


def test_every_public_class_has_a_docstring():
    for name, path in SOURCES.items():
        classes = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef))
        assert [c.name for c in classes if not (c.name.startswith("_") or ast.get_docstring(c))] == [], name


def test_an_old_import_path_gives_the_same_module():
    from accel_ext.causal_lm.data.tally import Tally

    from accel_ext.causal_lm import run

    assert run is importlib.import_module("accel_ext.finetune") and run.__name__ == "accel_ext.finetune"
    assert Tally is importlib.import_module("accel_ext.data.tally").Tally
    assert importlib.import_module("accel_ext.causal_lm.run.hardware") is run.hardware
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("accel_ext.causal_lm.run.nothing")


@pytest.mark.processes
def test_the_core_does_not_import_transformers_models():
    subprocess.run(
        [sys.executable, "-c", "import accel_ext, sys; assert 'transformers.modeling_utils' not in sys.modules"],
        check=True,
    )
