"""Imports point one way, in annotations too, and no two modules import each other."""

import ast
import inspect
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path
from pkgutil import resolve_name
from typing import get_origin

import pytest

import aipw_theory as at

PACKAGE = Path(__file__).parent.parent / "aipw_theory"
LAYERS = [
    "numerics",
    "model",
    "theory",
    "estimator",
    "simulation",
    "planning",
    "io",
    "preprocessing",
    "inference",
    "network",
    "report",
    "api",
    "dependent",
    "web",
    "cli",
]
FACADES = ("", "__main__", "plots")
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def iter_imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for alias in (alias for alias in node.names if alias.name != "__version__"):
                yield inner if (inner := f"{node.module}.{alias.name}") in MODULES else node.module


def get_layer_index(module):
    part = (*module.split("."), "")[1]
    return len(LAYERS) if part in FACADES else LAYERS.index(part) if part in LAYERS else -1


IMPORTS = {module: set(iter_imports(path.read_text("utf-8"))) for module, path in MODULES.items()}


def test_iter_imports_sees_every_form_of_import():
    source = (
        "import aipw_theory.cli\nif TYPE_CHECKING:\n from aipw_theory import api\ndef f():\n import "
        "matplotlib"
    )
    assert set(iter_imports(source)) == {"aipw_theory.cli", "aipw_theory.api", "matplotlib"}


@pytest.mark.parametrize("layer", ["", *LAYERS])
def test_layer_imports_only_earlier_layers(layer):
    layer_index = LAYERS.index(layer) if layer else -1
    for module in (module for module in MODULES if get_layer_index(module) == layer_index):
        assert [
            name for name in IMPORTS[module] & MODULES.keys() if get_layer_index(name) > layer_index
        ] == [], module
        draws = any(name.startswith("matplotlib") for name in IMPORTS[module])
        assert not draws or module.startswith("aipw_theory.report.figures"), module


def test_imports_have_no_cycle():
    graph = {module: names & MODULES.keys() for module, names in IMPORTS.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_report_function_accepts_its_result_class():
    exported = (getattr(at, name) for name in at.__all__)
    result_classes = [item for item in exported if hasattr(item, "report_function")]
    assert {at.Estimate, at.Audit} <= set(result_classes)
    for result_class in result_classes:
        report = resolve_name(f"aipw_theory.report.{result_class.report_function}")
        (annotation,) = (parameter.annotation for parameter in inspect.signature(report).parameters.values())
        assert (get_origin(annotation) or annotation) is result_class
    by_name = {module for module, path in MODULES.items() if "resolve_name(" in path.read_text("utf-8")}
    assert by_name == {"aipw_theory.results", "aipw_theory.cli"}


def test_class_names_are_unique():
    trees = (ast.parse(path.read_text("utf-8")) for path in MODULES.values())
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
