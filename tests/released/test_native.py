"""C and C++ that was written or built for the release runs on today's libraries."""

import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.native import compiler_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def folder_of(version, option, flag):
    (path,) = (word[2:] for word in version.config(option) if word.startswith(flag))
    return Path(path)


def build(source, output, headers, libraries, *flags):
    command = [*compiler_for(source), *flags, f"-I{headers}", source, "-o", output]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lpackcall", "-pthread"]
    subprocess.run(command, check=True, timeout=200)


def run_pipeline(model):
    # An editable install does not have LiteRT beside it.
    litert = Path(find_spec("ai_edge_litert").origin).with_name("libLiteRt.so")
    env = {"PACKCALL_LITERT_LIBRARY": litert}
    done = subprocess.run(
        ["./pipeline", model], env=env, capture_output=True, text=True, timeout=50
    )
    return done.returncode, done.stdout or done.stderr


def assert_pipeline_works():
    assert run_pipeline("affine.tflite") == (0, "100 frames on 4 threads, 0 wrong\n")
    status, message = run_pipeline("bad.tflite")
    assert (status, "bad.tflite" in message) == (1, True), message


@pytest.mark.one_binding
def test_a_program_of_the_release_builds_today(new, old_examples):
    headers, libraries = folder_of(new, "--cflags", "-I"), folder_of(new, "--ldflags", "-L")
    build(old_examples / "pipeline/pipeline.cpp", "pipeline", headers, libraries)
    assert_pipeline_works()


@pytest.mark.one_binding
def test_a_binary_outlives_an_upgrade_in_place(old, new, old_examples, tmp_path):
    installed = tmp_path / "lib"
    installed.symlink_to(folder_of(old, "--ldflags", "-L"))
    headers = folder_of(old, "--cflags", "-I")
    build(old_examples / "pipeline/pipeline.cpp", "pipeline", headers, installed)
    assert_pipeline_works()
    installed.unlink()
    installed.symlink_to(folder_of(new, "--ldflags", "-L"))
    assert_pipeline_works()


def test_an_extension_that_was_built_for_the_release_loads(old, new, old_examples, tmp_path):
    example, library = old_examples / "extension", tmp_path / "libimaging.so"
    folders = folder_of(old, "--cflags", "-I"), folder_of(old, "--ldflags", "-L")
    build(example / "imaging.cpp", library, *folders, "-shared", "-fPIC", "-fvisibility=hidden")
    released, today = (each.run(example / "use.py", library).stdout for each in (old, new))
    assert today == released
    assert "clamped: 255" in today


@pytest.mark.one_binding
def test_every_c_function_is_still_exported(old, new):
    def exported(version):
        library = folder_of(version, "--ldflags", "-L") / "libpackcall.so"
        table = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
        return {line.split()[-1] for line in table.splitlines()}

    header = (folder_of(old, "--cflags", "-I") / "packcall/packcall.h").read_text()
    public = {name for name in exported(old) if f"{name}(" in header}
    assert len(public) > 20
    assert sorted(public - exported(new)) == []
