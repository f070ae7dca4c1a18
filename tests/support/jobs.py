"""Tests that work in a folder of their own, and a timing that keeps its model at hand."""

import pytest

import packcall
from packcall._bench import Timed, benchmark
from packcall._job import Job, Workload


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content, *inputs, dev=None, **options):
    """Load a model with an array, or the name of a file, for each input."""
    return Timed.of(Workload(Job.of(content, inputs, options))).load(dev or packcall.cpu(0))


def time_loaded(loaded, **options):
    return benchmark(loaded, loaded.workload.job.timing, **options)
