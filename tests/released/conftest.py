"""The last release, which the Makefile builds from its commit, is `old`. This checkout is `new`."""

import sys

import pytest

from support.lab import ENVIRONMENT
from support.released import Version, installed_release, write_files


@pytest.fixture(scope="session")
def old():
    return Version(installed_release("af8367e") / "bin" / "python")


@pytest.fixture(scope="session")
def new():
    return Version(sys.executable)


@pytest.fixture(scope="session")
def versions(old, new):
    return {"old": old, "new": new}


@pytest.fixture(scope="session")
def old_examples(old):
    return installed_release("af8367e") / "source" / "examples"


@pytest.fixture(scope="module", autouse=True)
def _no_lab_of_the_users():
    with pytest.MonkeyPatch.context() as patch:
        for name in *ENVIRONMENT, "PYTHONPATH":  # That path could hide the release.
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path))
