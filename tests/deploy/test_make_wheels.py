"""When `make wheels` builds, and the tools that it builds with."""

import os
import runpy
import subprocess
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.one_binding

MAKEFILE = Path(__file__).parents[2] / "Makefile"


def test_a_wheel_that_was_deleted_is_built_again(tmp_path):
    wheels = [f"dist/packcall-{n}-manylinux.whl" for n in range(4)]
    for name in "pyproject.toml", "setup.py", "tools/wheels", *wheels, "dist/.built":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def would_build():
        command, env = ["make", "-nf", MAKEFILE, "wheels"], {"PATH": os.environ["PATH"]}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=True)
        return b"tools/wheels" in done.stdout

    assert not would_build()
    (tmp_path / wheels[0]).unlink()
    assert would_build()


@pytest.mark.slow
def test_tools_that_were_left_half_made_are_made_again(tmp_path, monkeypatch):
    """Ctrl-C leaves a Python without pip, and so does Debian without python3-venv."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tool = runpy.run_path(MAKEFILE.parent / "tools/wheels")
    venv.create(tool["CACHE"] / f"wheels-{tool['VERSION']}", symlinks=True)
    assert tool["install_tools"]([]).with_name("pip").exists()
