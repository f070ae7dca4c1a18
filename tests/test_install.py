"""Each way of installing gives a packcall that works, outside the checkout."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import modelgen

pytestmark = [pytest.mark.very_slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[1]
WHICH_BINDING = "-c", "import packcall; print(packcall.backend)"


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PACKCALL_BACKEND", "PACKCALL_BUILD", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with open(ROOT / "setup.py") as lock:  # Each build lays its files out in the checkout.
        fcntl.flock(lock, fcntl.LOCK_EX)
        output_of(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    return next(folder.iterdir())


def install(requirement, python=sys.executable):
    output_of(python, "-m", "venv", "venv")
    output_of("venv/bin/pip", "install", "--no-compile", "--no-cache-dir", requirement)


def assert_works(binding):
    assert output_of("venv/bin/python", *WHICH_BINDING) == f"{binding}\n"
    Path("model.tflite").write_bytes(modelgen.mobilenet_v2(size=32))
    result = output_of("venv/bin/packcall", "bench", "model.tflite", "--runs", "5", "--json")
    assert len(json.loads(result)["samples_ms"]) == 5
    cmake = Path(output_of("venv/bin/packcall", "config", "--cmakedir").strip())
    assert (cmake / "packcallConfig.cmake").is_file()
    assert (cmake.parent / "include" / "packcall" / "cxx" / "export.hpp").is_file()


def test_wheel(sdist):
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist)
    (wheel,) = Path().glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.endswith((".c", ".pyx"))]
    install(wheel)
    assert_works("cython")


def test_git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    install(f"git+{ROOT.as_uri()}")
    assert_works("cython")


def test_sdist_on_a_python_without_headers(sdist):
    prefix = Path("headless").absolute()
    (prefix / "bin").mkdir(parents=True)
    (prefix / sys.platlibdir).symlink_to(Path(sys.base_prefix, sys.platlibdir))
    install(sdist, python=shutil.copy(os.path.realpath(sys.executable), prefix / "bin" / "python3"))
    assert_works("ctypes")
    (metadata,) = Path("venv").glob("lib/*/site-packages/packcall-*/WHEEL")
    assert "Tag: py3-none-" in metadata.read_text()

    refused = subprocess.run(
        ["venv/bin/packcall", "--version"],
        env=os.environ | {"PACKCALL_BACKEND": "cython"},
        capture_output=True,
        text=True,
    )
    assert refused.returncode == 1
    assert "built without that binding" in refused.stderr
    assert "Traceback" not in refused.stderr
