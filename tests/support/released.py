"""An installed packcall, driven from outside as its users would drive it."""

import json
import os
import shlex
import subprocess

import pytest

from support.fixtures import ROOT

RELEASES = "af8367e", "051d8d5"  # These are the Makefile's, with the last release last.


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

    def config(self, *options):
        return shlex.split(self.cli("config", *options).stdout)
