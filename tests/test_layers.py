"""Imports point down the layers only, and one way inside each. Late and typing imports count."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.one_binding

ROOT = Path(__file__).parent.parent
LAYERS = ["ffi", "runtime", "rpc", "api", "cli"]
# The release put ModelJob in rpc, and `python -m packcall` is the command.
UPWARD = {("packcall.rpc", "packcall._bench"), ("packcall.__main__", "packcall.cli")}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["packcall", *parts[parts[0] == "api" :]]).removesuffix(".__init__")


FILES = {module_name(path): path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}


def imports_in(source):
    """The modules that are named, each as one of ours or else by its full name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would hide its layer"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {name: set(imports_in(path.read_bytes())) for name, path in FILES.items()}


def layer_of(module):
    return LAYERS.index(FILES[module].relative_to(ROOT).parts[0])


def found(importers, imported):
    """The imports of modules that match the second pattern by those that match the first."""
    chosen = [name for name in IMPORTS if re.match(importers, name)]
    assert chosen, importers
    return {(name, each) for name in chosen for each in IMPORTS[name] if re.match(imported, each)}


def test_no_layer_imports_one_above_it():
    ours = {(name, each) for name, each in found("", "packcall") if each in FILES}
    assert {(name, each) for name, each in ours if layer_of(each) > layer_of(name)} == UPWARD


def test_there_is_no_circle():
    graph = {name: {x for x in each if (name, x) not in UPWARD} for name, each in IMPORTS.items()}
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("importers", "forbidden"),
    [
        pytest.param(r"packcall\.(ffi|runtime)", r"(asyncio|socket|ssl)\b", id="no network"),
        pytest.param(
            r"packcall\.rpc(?!\._tvm)",
            r"packcall\.runtime($|\.(?!_machine|_child|_system|_atomic|_measure))",
            id="rpc knows no model and no target",
        ),
        pytest.param(r"packcall\.rpc(?!\._tvm)", r"packcall\.rpc\._tvm", id="rpc knows no TVM"),
        pytest.param(
            r"packcall\.(_|results|cli)",
            r"packcall\.runtime\.(tflite|onnx|tvm)",
            id="the upper layers know no format",
        ),
        pytest.param(
            r"packcall\.runtime\.(_model|_targets|_measure)",
            r"packcall\.runtime\.(tflite|onnx|tvm)",
            id="the model contract knows no format",
        ),
        pytest.param(r"packcall(?!\.cli)", r"click\b", id="only cli parses flags"),
        pytest.param(r"packcall\.cli", r"(numpy|PIL|matplotlib)\b", id="cli does no work"),
    ],
)
def test_a_room_keeps_to_its_job(importers, forbidden):
    assert found(importers, forbidden) == set()


@pytest.mark.parametrize(
    "source",
    ["import packcall.cli", "from packcall import cli", "def f(): from packcall.cli import main"],
)
def test_each_form_of_import_is_seen(source):
    assert list(imports_in(source)) == ["packcall.cli"]
