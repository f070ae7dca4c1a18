"""An installed packcall, driven from outside as its users would drive it."""

import json
import os
import shlex
import subprocess

import numpy as np
import pytest
from PIL import Image

from modelgen import tiny
from support.fixtures import ROOT

PROGRAMS = ROOT / "tests" / "released" / "programs"


def installed_release(commit):
    """Return the virtual environment of a release, whose source is in its folder `source`."""
    folder = ROOT / ".venv" / f"released-{commit}"
    if not (folder / "installed").exists():
        pytest.skip(
            f"needs a release: run `make .venv/released-{commit}/installed` in a clone that has "
            "its commit (after `git fetch --unshallow`, if the clone is shallow)"
        )
    return folder


class Version:
    """One installation of packcall. Each of its commands runs in a process of its own."""

    def __init__(self, python):
        self.python = os.fspath(python)

    def run(self, *args, status=0, cwd=None):
        command = [self.python, *map(str, args)]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=150)
        assert done.returncode == status, done.stdout[-2000:] + done.stderr
        return done

    def cli(self, *args, status=0):
        return self.run("-m", "packcall", *args, status=status)

    def json(self, *args, status=0):
        return json.loads(self.cli(*args, "--json", status=status).stdout)

    def program(self, name, *args, cwd=None):
        """Run a file of PROGRAMS, which uses only what the release made public."""
        return self.run(PROGRAMS / name, *args, cwd=cwd).stdout

    def config(self, *options):
        return shlex.split(self.cli("config", *options).stdout)


def write_files(folder):
    """The models and inputs that the tests and their programs use."""
    (folder / "affine.tflite").write_bytes(tiny.affine())
    (folder / "colour.tflite").write_bytes(tiny.mean_colour())
    (folder / "calculator.tflite").write_bytes(tiny.calculator())
    (folder / "bad.tflite").write_text("no model")
    np.save(folder / "x.npy", np.float32([[1, 2, 3, 4]]))
    Image.new("RGB", (16, 16), "lime").save(folder / "green.png")
    (folder / "labels.txt").write_text("red\ngreen\nblue\n")
    return folder
