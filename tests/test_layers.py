"""Imports point down the layers only."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["ffi", "runtime", "rpc", "cli"]


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would hide its layer"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def upward_imports(source, layer):
    above = {f"packcall.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]}
    return [name for name in imported_names(source) if ".".join(name.split(".")[:2]) in above]


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_nothing_above_it(layer):
    found = {
        path: upward_imports(path.read_bytes(), layer) for path in (ROOT / layer).rglob("*.py")
    }
    assert found
    assert {path: names for path, names in found.items() if names} == {}


def test_the_runtime_knows_nothing_of_the_network():
    for path in (*(ROOT / "ffi").rglob("*.py"), *(ROOT / "runtime").rglob("*.py")):
        packages = {name.split(".")[0] for name in imported_names(path.read_bytes())}
        assert not packages & {"asyncio", "socket", "ssl"}, path


@pytest.mark.parametrize(
    "source",
    ["import packcall.rpc", "from packcall import cli", "def f(): from packcall.rpc._x import y"],
)
def test_the_rule_catches_each_form_of_import(source):
    assert upward_imports(source, "runtime")
