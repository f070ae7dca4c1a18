"""The C++ tests in core/, with the core compiled from its sources under each sanitizer."""

import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

from support.native import compiler_for

pytestmark = [pytest.mark.very_slow, pytest.mark.timeout(300)]

TESTS = Path(__file__).parent / "core"
FFI = Path(__file__).parents[2] / "ffi"
CASES = re.findall(r"^TEST\((\w+)\)", "".join(map(Path.read_text, TESTS.glob("*.hpp"))), re.M)

FAULTS = {
    "address": ("int *p = new int; delete p; return *p;", "heap-use-after-free"),
    "undefined": ("volatile int n = 1 << 30; n = n * 2;", "signed integer overflow"),
    "thread": ("static int n; std::thread t([] { n++; }); n++; t.join();", "data race"),
}


def build(sanitizer, output, sources, *flags):
    common = ["-g", "-D_GNU_SOURCE", f"-I{FFI / 'include'}", "-pthread"]
    checks = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    command = [*compiler_for(sources[0]), *common, *checks, *sources, "-o", output, *flags]
    subprocess.run(command, check=True)
    return output


def run(program, **environment):
    # The sanitizers of older compilers crash at random under a new kernel's address randomisation.
    command = ["setarch", platform.machine(), "--addr-no-randomize", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_core_is_clean(sanitizer, tmp_path):
    shared = "-O1", "-shared", "-fPIC"
    core = build(sanitizer, tmp_path / "core.so", sorted(FFI.glob("core/*.c")), *shared, "-ldl")
    library = build(sanitizer, tmp_path / "library.so", [TESTS / "library.c"], *shared, core)
    result = run(build(sanitizer, tmp_path / "main", [TESTS / "main.cpp"], core), LIBRARY=library)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.split()) == sorted(CASES)


@pytest.mark.parametrize("sanitizer", FAULTS)
def test_the_sanitizer_would_notice(sanitizer, tmp_path):
    fault, report = FAULTS[sanitizer]
    source = tmp_path / "fault.cpp"
    source.write_text(f"#include <thread>\nint main() {{ {fault} }}")
    result = run(build(sanitizer, tmp_path / "fault", [source], "-w"))
    assert result.returncode != 0
    assert report in result.stderr
