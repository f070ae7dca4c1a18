"""Models loaded as the commands load them, for tests that work in a folder of their own."""

from pathlib import Path

import numpy as np
import pytest

import packcall
from packcall._job import Job, ModelFile


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content, *inputs):
    """Load a model with an array, or the name of a file, for each input."""
    Path("model.tflite").write_bytes(content)
    files = [each if isinstance(each, str) else f"{i}.npy" for i, each in enumerate(inputs)]
    for file, each in zip(files, inputs):
        if file is not each:
            np.save(file, each)
    return Job(ModelFile("model.tflite"), files).load(packcall.cpu(0))
