"""The extension in examples/ builds by each documented route, and does what it shows."""

import subprocess
import sys
from pathlib import Path
from shlex import split

import pytest

from support.native import compiler_for, need_cmake

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[1] / "examples" / "extension"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def config(*options):
    return output_of(sys.executable, "-m", "packcall", "config", *options).strip()


def with_compiler(folder):
    source, flags = EXAMPLE / "imaging.cpp", split(config("--cflags", "--ldflags"))
    output_of(
        *compiler_for(source), "-shared", "-fPIC", source, "-o", folder / "libimaging.so", *flags
    )


def with_cmake(folder):
    need_cmake()
    output_of("cmake", "-S", EXAMPLE, "-B", folder, f"-Dpackcall_DIR={config('--cmakedir')}")
    output_of("cmake", "--build", folder)


@pytest.mark.parametrize("build", [with_compiler, with_cmake])
def test_example(build, tmp_path):
    build(tmp_path)
    assert output_of(
        sys.executable, EXAMPLE / "use.py", tmp_path / "libimaging.so"
    ).splitlines() == [
        "clamped: 255",
        "black: 192 white: 64",
        "['(16, 16) of uint8', '(256,) of int64']",
        "refused: threshold, argument 1: expected a tensor of uint8, got one of float32",
    ]
