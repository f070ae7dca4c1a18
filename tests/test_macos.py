"""All that can be known of a Mac here: that setup.py builds for one. Nothing runs the result."""

import os
import runpy
import shlex
import subprocess

import pytest

from support.fixtures import ROOT

pytestmark = [pytest.mark.very_slow, pytest.mark.one_binding, pytest.mark.timeout(600)]

MACH_O = b"\xcf\xfa\xed\xfe"


def test_each_library_links_for_a_mac_and_seeks_its_runtimes_there(tmp_path):
    wheels = runpy.run_path(ROOT / "tools/wheels")
    python = wheels["install_tools"](wheels["ALWAYS"] + wheels["FOR_ZIG"])
    wheels["copy_sources"](tmp_path)
    compiler = shlex.join([str(python), "-m", "ziglang", "cc", "-target", "aarch64-macos.13.0"])
    as_on_a_mac = {
        "CC": compiler,
        "LDSHARED": f"{compiler} -bundle -Wl,-undefined,dynamic_lookup",
        "CFLAGS": "-Werror",
        "PACKCALL_BUILD": "ctypes",
        "_PYTHON_HOST_PLATFORM": "macosx-13.0-arm64",
    }
    build = [python, "setup.py", "--quiet", "build_ext", "--build-lib=built"]
    subprocess.run(build, cwd=tmp_path, env=os.environ | as_on_a_mac, check=True)
    built = {each.stem: each.read_bytes() for each in tmp_path.glob("built/**/*.so")}
    assert [each[:4] for each in built.values()] == [MACH_O] * 7
    assert b"libLiteRtMetalAccelerator.dylib" in built["libpackcall_tflite"]
    assert b"lib/libtvm_runtime.dylib" in built["libpackcall_relax"]
