"""examples/pipeline, built as its CMakeLists.txt says: models in C++, with no Python."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

from modelgen import tiny
from packcall.ffi import _paths
from support.native import EMULATOR, need_cmake

pytestmark = [pytest.mark.native, pytest.mark.one_binding, pytest.mark.slow]

EXAMPLE = Path(__file__).parents[3] / "examples" / "pipeline"


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    need_cmake()
    build = tmp_path_factory.mktemp("pipeline")
    options = [f"-Dpackcall_DIR={_paths.CMAKE_DIR}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"]
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", build, *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    package = Path(importlib.util.find_spec("ai_edge_litert").origin).parent

    def run(*args, env=None):
        env = {"PACKCALL_LITERT_LIBRARY": package / "libLiteRt.so"} if env is None else env
        command = [*EMULATOR, build / "pipeline", *args]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=50)

    run.package = package
    return run


def test_eight_threads(pipeline, saved):
    done = pipeline(saved(tiny.affine((64, 64))), "8", "1600")
    assert (done.returncode, done.stdout) == (0, "1600 frames on 8 threads, 0 wrong\n")
    assert "ERROR" not in done.stderr


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_other_types(pipeline, saved, dtype):
    done = pipeline(saved(tiny.identity((2, 3), dtype)))
    assert (done.returncode, done.stdout) == (0, "100 frames on 4 threads, 0 wrong\n")


def test_a_real_model(pipeline, real_models):
    done = pipeline(real_models / "mobilenet_v1_0.25_128_quant.tflite")
    assert (done.returncode, done.stdout) == (0, "100 frames on 4 threads, 0 wrong\n")


def test_litert_is_found_beside_an_installed_packcall(pipeline, saved, tmp_path):
    libraries = tmp_path / "site-packages" / "packcall" / "ffi" / "lib"
    libraries.mkdir(parents=True)
    for name in "libpackcall.so", "libpackcall_tflite.so":
        shutil.copy(Path(_paths.LIB_DIR, name), libraries)
    model, env = saved(tiny.affine()), {"LD_LIBRARY_PATH": libraries}
    assert "or set PACKCALL_LITERT_LIBRARY" in pipeline(model, env=env).stderr
    (tmp_path / "site-packages" / "ai_edge_litert").symlink_to(pipeline.package)
    assert pipeline(model, env=env).returncode == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiny.affine()[:-40], "is truncated or damaged"),
        (tiny.running_total(), "It needs the interpreter engine, in Python"),
        (tiny.resource_total(), "keeps state between runs"),
        (tiny.sum_and_difference(), "takes a model with one input"),
    ],
    ids=["truncated", "not native", "stateful", "two inputs"],
)
def test_a_failure_reaches_cpp_as_an_exception(pipeline, saved, content, message):
    done = pipeline(saved(content))
    assert done.returncode == 1
    assert message in done.stderr
