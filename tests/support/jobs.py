"""Models loaded as the commands load them, for tests that work in a folder of their own."""

import pytest

import packcall
from packcall._job import Job
from packcall._workload import Workload


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content, *inputs, **options):
    """Load a model with an array, or the name of a file, for each input."""
    return Workload(Job(content, inputs, **options)).load(packcall.cpu(0))
