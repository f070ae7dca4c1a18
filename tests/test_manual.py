"""The manual's examples run as they are written, but for host names and ports.

A page's commands run in order, in one folder, and then its Python blocks run as one script.
"""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from modelgen import tiny
from modelgen._builder import Builder
from packcall import rpc
from packcall._demo import write_demo
from packcall.cli import main
from support import quantizable
from support.manual import Reader, examples_in, parse
from support.native import need_cmake
from support.tvm import tvm_python

pytestmark = [pytest.mark.one_binding, pytest.mark.native]

ROOT = Path(__file__).parents[1]
PATHS = ROOT / "README.md", *ROOT.glob("docs/**/*.md")
PAGES = {str(each.relative_to(ROOT)).removeprefix("docs/"): each.read_text() for each in PATHS}

# An example that matches is not run. If it is a packcall command, it is still parsed.
NOT_RUN = {
    r"^packcall deploy ": "needs ssh: see tests/deploy",
    r"adb://|^adb ": "needs a phone: see tests/android",
    r"edge_tpu|--tpu |--delegate ": "needs hardware: see tests/runtime/edgetpu",
    r"^sudo ": "needs root, on a board",
    r"^(make|tools/wheels|pip install|python3 -m venv) ": "builds or installs packcall itself",
    r"^(scp|ssh) ": "needs a board with a compiler",
    r"(eval|recipe) (resnet18|yolov8n)": "needs a trained model: see test_trained_models.py",
    r"aarch64-linux-gnu": "needs an Arm board: see tests/aarch64",
}
# What a page's Python takes for granted.
GIVEN = {
    "how-to/lab.md": """
host, port = "lab", 9190
model_bytes, data = open("model.tflite", "rb").read(), __import__("numpy").load("image.npy")
""",
    "how-to/from-tvm.md": """
model_bytes, image = open("model.tflite", "rb").read(), __import__("numpy").load("image.npy")
""",
}
KERNELS = """#include <packcall/packcall.hpp>
static void scale(packcall::TensorView, double) {}
PACKCALL_EXPORT(scale, scale);
"""


def runnable(page):
    examples = examples_in(PAGES[page])
    return [each for each in examples if not any(re.search(why, each.text) for why in NOT_RUN)]


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    """The lab of a page that starts none."""
    with rpc.Tracker(port=0) as tracker:
        joining = {"key": "coral", "tracker_addr": ("127.0.0.1", tracker.port)}
        with rpc.Server(port=0, cache_dir=tmp_path_factory.mktemp("cache"), **joining) as server:
            yield {9090: server.port, 9190: tracker.port}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    write_demo(folder := tmp_path_factory.mktemp("demo"))
    return folder


def stereo_model():
    model = Builder()
    graph = model.graph()
    pair = [graph.input(name, (2, 3)) for name in ("left", "right")]
    graph.op("SUB", pair, [graph.output("disparity", (2, 3))], "SubOptions")
    return model.build()


def provide_files(text, build_library):
    """What a reader would have of their own."""
    for name in re.findall(r"[\w.-]+\.tflite", text):
        Path(name).write_bytes(tiny.mean_colour())
    for name in re.findall(r"--output (\S+\.tflite)", text):
        Path(name).unlink()
    Path("model.tflite").write_bytes(tiny.mean_colour())
    Path("stereo.tflite").write_bytes(stereo_model())
    for name in "a.npy", "b.npy":
        np.save(name, np.ones((2, 3), "float32"))
    np.save("image.npy", np.zeros((1, 8, 8, 3), "uint8"))
    for name in "cat.jpg", "images/cat.jpg", "photos/cat.jpg":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), "red").save(name)
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    Path("lib.cpp").write_text("#include <packcall/packcall.h>\n")
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(mine C)\nfind_package(packcall REQUIRED)\n"
    )
    if "kernels.so" in text:
        Path("kernels.cpp").write_text(KERNELS)
        Path("kernels.so").symlink_to(build_library("kernels.cpp"))


def provide_float_models():
    """Their classes are colours, which the folders of `val` name by number."""
    Path("resnet18.onnx").write_bytes(quantizable.onnx_model())
    Path("resnet18.onnx.packcall.toml").write_text('preset = "unit"')
    Path("float.tflite").write_bytes(quantizable.tflite_model())
    quantizable.pictures("photos", labelled=False)
    quantizable.pictures("val", names="012")


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(filter(runnable, PAGES)))
def test_the_examples_run(page, folder, ports, build_library, demo, monkeypatch):
    if any(re.search(r"--report|write_report", text) for _, text in runnable(page)):
        pytest.importorskip("matplotlib", reason="needs the report extra")
    if any(text.startswith("cmake ") for _, text in runnable(page)):
        need_cmake()
    if any(text.startswith("packcall quantize ") for _, text in runnable(page)):
        pytest.importorskip("ai_edge_quantizer", reason="needs the quantize extra")
    # An editable install does not have LiteRT beside it, where a C++ program looks for it.
    litert = Path(find_spec("ai_edge_litert").origin).with_name("libLiteRt.so")
    monkeypatch.setenv("PACKCALL_LITERT_LIBRARY", str(litert))
    if page == "how-to/quantize.md":
        provide_float_models()
    elif ("sh", "packcall demo") not in runnable(page):  # Such a page needs nothing else.
        provide_files(PAGES[page], build_library)
        shutil.copytree(demo, folder, dirs_exist_ok=True)
    script = ""
    with Reader(folder, ports) as reader:
        for language, text in runnable(page):
            if language == "sh":
                reader.type(text)
            elif served := re.match(r"# (\w+\.py), served by `(.*)`", text):
                Path(served[1]).write_text(text)
                reader.type(served[2])
            elif language == "python" and "import tvm" in text:
                reader.run_python(GIVEN[page] + text, tvm_python())
            elif language == "python":
                script += text
            elif language == "cpp":
                Path("lib.cpp" if "PACKCALL_EXPORT" in text else "main.cpp").write_text(text)
            elif language == "toml":
                Path(re.search(r"\w+\.toml", PAGES[page])[0]).write_text(reader.localise(text))
            else:
                assert language in ("json", "text", "yaml"), f"no way to run {language}"
        if script:
            reader.run_python(GIVEN.get(page, "") + script)


def test_an_example_cannot_reach_the_real_home_folder(folder):
    with Reader(folder, {9190: 1}) as reader:
        reader.type("echo ~ > seen")
    assert (folder / "seen").read_text().strip() == str(folder / "home")


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_command_parses(page, folder):
    for language, text in examples_in(PAGES[page]):
        if language == "sh" and text.startswith("packcall "):
            parse(text)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_command_in_a_sentence_has_real_options(page):
    for name, rest in re.findall(r"`packcall\s(?!is )(\w+)([^`]*)`", PAGES[page]):
        command = main.get_command(None, name)
        assert command, name
        flags = {flag for each in command.params for flag in each.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= {*flags, "--help"}, name + rest


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["keywords", "reference"])
def test_what_a_tool_writes_is_up_to_date(tool):
    subprocess.run([sys.executable, ROOT / "tools" / tool, "--check"], check=True)


def test_the_workflows_commands_parse():
    (workflow,) = (text for kind, text in examples_in(PAGES["how-to/gate.md"]) if kind == "yaml")
    steps = yaml.safe_load(workflow)["jobs"]["gate"]["steps"]
    commands = [each["run"] for each in steps if "run" in each]
    assert "--fail-slower" in commands[0]
    for each in commands:
        parse(each)


def test_the_readmes_links_lead_somewhere():
    """MkDocs checks those of the manual."""
    for name in "README.md", "CONTRIBUTING.md":
        targets = re.findall(r"\]\(([\w/.-]+)[#)]", (ROOT / name).read_text())
        assert targets
        assert [each for each in targets if not (ROOT / each).exists()] == []


@pytest.mark.parametrize("pattern", NOT_RUN)
def test_each_exception_is_still_needed(pattern):
    assert any(re.search(pattern, text) for _, text in examples_in("\n\n".join(PAGES.values())))
