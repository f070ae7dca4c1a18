"""The model contracts hold on a TPU. These cross the bindings, so they run on both."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import packcall
from packcall import ModelError, rpc
from packcall.runtime import tflite
from packcall.runtime._targets import _devices, _library, _lock

pytestmark = pytest.mark.usefixtures("trusted")

X = np.uint8([[1, 2, 3, 4]])


@pytest.fixture(params=["local", "remote"])
def dev(request, trusted):
    if request.param == "local":
        yield packcall.cpu(0)
    else:
        with rpc.local_session() as session:
            yield session.cpu(0)


def test_each_thread_has_its_own_state_on_one_open_device(load, dev, trusted):
    model = load(dev=dev)
    all_set = threading.Barrier(4, timeout=20)

    def run(n):
        with pytest.raises(ModelError, match="has not been set"):
            model.invoke()
        model.set_input(0, X + n)
        all_set.wait()
        model.invoke()
        return model.get_output(0).numpy().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [(X + n + 1).tolist() for n in range(4)]
    assert model.instance()(X)[0].tolist() == (X + 1).tolist()
    assert model.instance().placement == model.placement
    assert str(model.placement) == "1 compiled part on the Edge TPU usb:0; 1 CAST on the CPU"
    events = trusted.events(here=True) + trusted.events(here=False)
    assert [each for each in events if each != "free"] == ["open 2-1"]


def test_a_real_compiled_model_matches_its_source(load, real_models):
    plain = tflite.create(real_models / "split_concat.tflite")
    model = load(model=real_models / "split_concat_edgetpu.tflite")
    random = np.random.default_rng(0)
    inputs = [random.integers(0, 256, each.shape, np.uint8) for each in plain.inputs]
    np.testing.assert_equal(tuple(model(*inputs)), tuple(plain(*inputs)))
    assert (model.engine, model.placement.cpu_operators) == ("interpreter", {})


def test_a_function_keeps_the_device_and_the_last_handle_frees_it(load, trusted):
    (tpu,) = _devices.devices(_library.library(str(trusted.path)))
    infer = load().module["infer"]
    gc.collect()
    assert infer(X)[0].numpy().tolist() == (X + 1).tolist()
    assert f"process {os.getpid()} " in _lock.holder(tpu)
    del infer
    assert trusted.events(here=True) == ["open 2-1", "free", "close"]
    assert _lock.holder(tpu) is None


def test_a_failed_load_frees_the_device_though_its_error_is_kept(load, trusted):
    (tpu,) = _devices.devices(_library.library(str(trusted.path)))
    trusted.fail("newer")
    with pytest.raises(ModelError) as kept:
        load()
    assert _lock.holder(tpu) is None, kept


def test_the_factory_takes_a_target(trusted, model_file):
    default = packcall.load_module(model_file)["default"]
    options = {"runtime_target": "edge_tpu:usb:0", "delegate": str(trusted.path)}
    module = default(packcall.cpu(0), {**options, "delegate_options": {"Performance": "Low"}})
    assert tflite.Model(module).placement.options == {"Performance": "Low"}
    with pytest.raises(ModelError, match=r"compiled from, m\.tflite, or the target edge_tpu"):
        default(packcall.cpu(0))
