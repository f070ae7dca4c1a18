"""A test that takes `load` is part of the contract: it runs on each engine and each device."""

import functools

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
