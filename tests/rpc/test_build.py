"""What identifies the software of a board: packcall's build, and each model runtime's version."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import packcall
from packcall import rpc
from packcall.runtime._system import build

pytestmark = pytest.mark.one_binding

VERSIONS = """
import json, os, sys
os.environ.pop("PACKCALL_BACKEND", None)
sys.path.insert(0, sys.argv[1])
import packcall
print(json.dumps(packcall.get_global_func("packcall.board_facts")()["versions"]))
assert not {"ai_edge_litert", "tflite_runtime", "onnxruntime", "tvm"} & set(sys.modules)
"""


def versions_with(folder):
    """Return the versions in a new process, which has `folder` first on its path."""
    return json.loads(subprocess.check_output([sys.executable, "-c", VERSIONS, folder]))


def test_a_worker_has_the_build_of_its_source():
    assert re.fullmatch(rf"{re.escape(packcall.__version__)}\+[0-9a-f]{{8}}", build())
    with rpc.local_session() as remote:
        assert remote.get_function("packcall.board_facts")()["versions"]["packcall"] == build()
        assert remote._peer.control.welcome.capabilities.version == build()


@pytest.mark.slow
def test_the_build_follows_the_source_and_not_its_layout(tmp_path):
    package = tmp_path / "packcall"  # This is laid out as a wheel is.
    unwanted = shutil.ignore_patterns("__pycache__", "_start", "core")
    for name in "", ".ffi", ".runtime", ".rpc", ".cli":
        source = Path(import_module(f"packcall{name}").__file__).parent
        shutil.copytree(source, package / name[1:], ignore=unwanted, dirs_exist_ok=True)
    assert versions_with(tmp_path)["packcall"] == build()
    with (package / "rpc" / "_wire" / "_codec.py").open("a") as module:
        module.write("\n")
    assert versions_with(tmp_path)["packcall"] != build()


@pytest.mark.very_slow
@pytest.mark.timeout(300)
def test_the_build_follows_the_c_too(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "build", "dist", "tests", "*.so")
    copy = shutil.copytree(Path(__file__).parents[2], tmp_path / "copy", ignore=unwanted)
    with (copy / "ffi" / "tvm" / "errors.c").open("a") as source:
        source.write("\n")
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}", copy]
    subprocess.run(install, env=os.environ | {"PACKCALL_BUILD": "ctypes"}, check=True)
    assert versions_with(site)["packcall"] != build()
    stamp = "lib/native_sources.py"  # Nothing else has changed.
    shutil.copy(Path(packcall.ffi.__file__).parent / stamp, site / "packcall" / "ffi" / stamp)
    assert versions_with(site)["packcall"] == build()


def test_each_installed_runtime_is_named_without_being_imported(tmp_path):
    installed = {
        "ai_edge_litert-2.0.3.dist-info": ("ai-edge-litert", "2.0.3"),
        "tflite_runtime-2.5.0.post1.egg-info": ("tflite-runtime", "2.5.0.post1"),
        "onnxruntime_gpu-1.20.0+cu12.dist-info": ("onnxruntime-gpu", "1.20.0+cu12"),
        "apache_tvm-0.27.0.dist-info": ("apache-tvm", "0.27.0"),
        "tvm-0.25.dev0-py3.11.egg-info": ("tvm", "0.25.dev0"),
    }
    for name in *installed, "onnx-1.15.0.dist-info":
        (tmp_path / name).mkdir()
    versions = versions_with(tmp_path)
    assert versions.items() >= set(installed.values())
    assert "onnx" not in versions
