"""The trial of an unknown pair, and the symptoms. A missed crash would end pytest itself."""

import os

import numpy as np
import pytest

from packcall import DeviceUnavailableError, ModelError, rpc
from packcall.runtime import tflite
from packcall.runtime._targets import _devices, _library, _lock
from packcall.runtime.tflite import _delegation, _trial
from support.edgetpu import StandIn, compiled_model, plain_model

pytestmark = pytest.mark.one_binding

X = np.uint8([[1, 2, 3, 4]])


def trials(stand_in):
    return sum(event.startswith("open") for event in stand_in.events(here=False))


def test_a_good_pair_is_tried_once_until_a_file_changes(load, stand_in, monkeypatch):
    monkeypatch.setattr(_library, "_NAME", str(stand_in.path))
    assert _delegation.verdict() is None
    model = load()
    assert model.placement.open_ms > model.load_ms
    del model
    load()
    assert trials(stand_in) == 1
    assert _delegation.verdict().works
    os.utime(stand_in.path, (0, 0))
    assert _delegation.verdict() is None
    _delegation.self_test(*_devices.devices(), compiled_model())
    assert _delegation.verdict().works


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "text"), [("old", "SIGSEGV"), ("type", "Unsupported data type")])
def test_a_mismatch_is_diagnosed_and_remembered(load, stand_in, fault, text):
    stand_in.fail(fault)
    for _ in range(2):
        with pytest.raises(DeviceUnavailableError, match=r"do not match\. Install") as raised:
            load()
        assert text in str(raised.value)
    assert (trials(stand_in), stand_in.events(here=True)) == (1, [])
    if fault == "old":  # One crafted model must not condemn a pair.
        stand_in.fail("")
        load(model=compiled_model(b"another"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [
        ("newer", ModelError, r"Upgrade libedgetpu.*requires runtime version \(15\)"),
        ("garbled", ModelError, "in a trial.*cannot load this model.*Failed to parse"),
        ("usb", DeviceUnavailableError, "USB link.*transfer on tag 1 failed"),
        ("hang", DeviceUnavailableError, "hung for 1 s.*Unplug"),
    ],
)
def test_other_failures_say_nothing_of_the_pair(load, stand_in, monkeypatch, fault, error, text):
    monkeypatch.setattr(_library, "_NAME", str(stand_in.path))
    if fault == "hang":
        monkeypatch.setattr(_trial, "_TPU_TIMEOUT", 1)
    stand_in.fail(fault)
    with pytest.raises(error, match=text):
        load()
    assert stand_in.events(here=True) == []
    assert _delegation.verdict() is None
    assert _lock.holder(*_devices.devices()) is None


@pytest.mark.slow
def test_symptoms_reach_a_client_with_the_boards_output(trusted):
    symptoms = {
        "open": (DeviceUnavailableError, "cannot open the Edge TPU usb:0.*Stop.*USB error -6"),
        "newer": (ModelError, "Upgrade libedgetpu.*Package requires runtime version"),
        "type": (ModelError, "do not match.*Unsupported data type"),
        "usb": (rpc.WorkerCrashedError, "(?s)SIGABRT.*powered hub.*transfer on tag 1 failed"),
        "segfault": (rpc.WorkerCrashedError, "(?s)SIGSEGV.*do not match.*Opened the Edge TPU"),
    }
    with rpc.Server(port=0) as server:
        for fault, (error, text) in symptoms.items():
            trusted.fail(fault)
            with rpc.connect(server.host, server.port) as board, pytest.raises(error, match=text):
                tflite.create(compiled_model(), board.cpu(0), "edge_tpu")(X)


@pytest.fixture
def other(stand_in, tmp_path):
    with StandIn(tmp_path / "other", "-DOTHER", name="libother.so") as made:
        yield made


def test_another_delegate(other):
    model = tflite.create(plain_model(), delegate=other.path, delegate_options={"cores": 2})
    for each in model, model.instance():
        assert each(np.float32([[1, -2, 3, -4]]))[0].tolist() == [[-1, -2, -3, -4]]
    assert str(model.placement) == f"1 operator on {other.path}; 1 ABS on the CPU"
    assert other.events(here=True) == ["open plugin cores=2"] * 2
    assert trials(other) == 1

    same = {"delegate": other.path, "delegate_options": {"cores": 2}}
    with pytest.raises(ModelError, match=r"took none of its operators \(ABS, FLOOR\)"):
        tflite.create(plain_model("FLOOR"), **same)
    with pytest.raises(DeviceUnavailableError, match="is not libedgetpu"):
        tflite.create(compiled_model(), runtime_target="edge_tpu", delegate=other.path)
    with pytest.raises(ModelError, match=r"does not take that part\. Use the target edge_tpu"):
        tflite.create(compiled_model(), **same)
    other.fail("open")
    with pytest.raises(DeviceUnavailableError, match=r"made no delegate.*no such backend"):
        tflite.create(plain_model(), **same)


def test_another_delegate_is_tried_too(other):
    other.fail("old")
    with pytest.raises(DeviceUnavailableError, match=r"died of SIGSEGV.*may not match"):
        tflite.create(plain_model(), delegate=other.path)


def test_a_later_instance_does_not_fall_back_to_the_cpu(other):
    model = tflite.create(plain_model(), delegate=other.path)
    other.fail("idle")
    with pytest.raises(ModelError, match="took none of its operators"):
        model.instance()(np.zeros((1, 4), np.float32))


def test_a_damaged_library_stops_neither_its_user_nor_a_worker(load, stand_in):
    os.truncate(stand_in.path, 5000)
    damaged = "died of SIGBUS while it loaded.*Reinstall"
    with pytest.raises(DeviceUnavailableError, match=damaged):
        load()
    with rpc.local_session() as board:
        tflite.create(plain_model(), board.cpu(0))
        with pytest.raises(DeviceUnavailableError, match=damaged):
            tflite.create(compiled_model(), board.cpu(0), "edge_tpu")
