"""The last release, which the Makefile builds from its commit, is `old`. This checkout is `new`."""

import shutil
import sys

import pytest

from support.fixtures import ROOT
from support.lab import ENVIRONMENT
from support.released import RELEASES, Version, installed_release


@pytest.fixture(scope="session")
def old():
    return Version(installed_release(RELEASES[-1]) / "bin" / "python")


@pytest.fixture(scope="session")
def new():
    return Version(sys.executable)


@pytest.fixture(scope="session")
def old_examples():
    return installed_release(RELEASES[-1]) / "source" / "examples"


@pytest.fixture(scope="module", autouse=True)
def _no_lab_of_the_users():
    with pytest.MonkeyPatch.context() as patch:
        for name in *ENVIRONMENT, "PYTHONPATH":  # That path could hide the release.
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _beside_the_inputs(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "stored" / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
