"""Compiling C and C++ against the installed packcall."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from packcall.ffi import _paths

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
# What runs a compiled program, where the tests themselves are emulated.
EMULATOR = list(filter(None, [os.environ.get("PACKCALL_TEST_EMULATOR")]))


def need_cmake():
    if not shutil.which("cmake"):
        pytest.skip("needs CMake")


def compiler_for(source):
    if Path(source).suffix == ".c":
        return [*shlex.split(os.environ.get("CC", "cc")), "-std=gnu11", *WARNINGS]
    return [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", *WARNINGS]


def compile_library(source, output, *flags):
    command = [*compiler_for(source), "-shared", "-fPIC", *flags, *_paths.cflags()]
    subprocess.run([*command, source, "-o", output, *_paths.ldflags(), "-ldl"], check=True)
    return output
