"""A test that takes `load` is part of the contract: it runs on each engine and each device."""

import functools
import os
import subprocess
import sys
import textwrap

import pytest

import packcall
from packcall import rpc
from packcall.runtime import tflite


@pytest.fixture(scope="module", params=["local", "remote"])
def dev(request):
    if request.param == "local":
        yield packcall.cpu(0)
    else:
        with rpc.local_session() as session:
            yield session.cpu(0)


@pytest.fixture(params=[pytest.param("native", marks=pytest.mark.native), "interpreter"])
def engine(request):
    return request.param


@pytest.fixture
def load(dev, engine):
    return functools.partial(tflite.create, dev=dev, engine=engine)


@pytest.fixture
def python():
    """Run code in a new interpreter, which must succeed, and return what it printed."""

    def run(code, *args, **variables):
        path = os.pathsep.join(sys.path)
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
            env={**os.environ, "PYTHONPATH": path, **variables},
            capture_output=True,
            text=True,
            timeout=50,
        )
        assert done.returncode == 0, done.stdout[-500:] + done.stderr
        return done.stdout

    return run


@pytest.fixture
def saved(tmp_path):
    """Write a model to a file, and return its path."""

    def save(content, name="model.tflite"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save
