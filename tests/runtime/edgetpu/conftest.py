import functools
import gc
import subprocess
import sys

import pytest

from packcall.runtime import tflite
from packcall.runtime._targets import _library
from packcall.runtime.tflite import _runtime, _trial
from support.edgetpu import StandIn, compiled_model


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """New processes find it by its name. This one's loader has already read its search path."""
    with StandIn(tmp_path / "lib") as made:
        for name, value in made.environment.items():
            monkeypatch.setenv(name, value)
        yield made
        gc.collect()


@pytest.fixture
def trusted(stand_in):
    """The stand-in with a good verdict, which spares each test a trial."""
    file = _trial.verdict_file(_library.library(str(stand_in.path)), _runtime.for_tpu(), {})
    _trial.remember(file, _trial.Verdict(True))
    return stand_in


@pytest.fixture
def load(stand_in):
    """Load a compiled model in this process, or on `dev`."""

    def create(target="edge_tpu", model=None, **options):
        model = model or compiled_model()
        return tflite.create(model, runtime_target=target, delegate=stand_in.path, **options)

    return create


@pytest.fixture
def spawn(tmp_path):
    """Start Python with these arguments. It does not outlive the test."""
    processes = []
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    popen = functools.partial(subprocess.Popen, cwd=tmp_path, text=True, **pipes)

    def start(*args):
        processes.append(popen([sys.executable, "-u", *map(str, args)]))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.terminate()


@pytest.fixture
def model_file(tmp_path):
    (tmp_path / "m_edgetpu.tflite").write_bytes(compiled_model())
    return tmp_path / "m_edgetpu.tflite"
