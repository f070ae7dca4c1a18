"""Choosing a TPU, its options, and its lock."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from packcall import DeviceUnavailableError, ModelError
from packcall.runtime import tflite
from packcall.runtime._targets import _devices, _library, _lock
from packcall.runtime.tflite import _plugin, _runtime
from support.edgetpu import StandIn, compiled_model, plain_model

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("trusted")]

HOLD = """
import os, sys
from packcall.runtime import tflite
model = tflite.create("m_edgetpu.tflite", runtime_target="edge_tpu")
if os.fork() == 0:
    try:
        model(model.module["new_input"](0))
    except Exception as error:
        print(error)
    del model
    print("dropped")
sys.stdin.read()
"""


def tpus_of(stand_in):
    return _devices.devices(_library.library(str(stand_in.path)))


@pytest.mark.parametrize(
    ("device", "name", "port"),
    [
        ("", "pci:0", "apex_0"),
        (":pci", "pci:0", "apex_0"),
        (":usb", "usb:0", "2-9"),
        (":usb:1", "usb:1", "2-10"),
        ("::2", "usb:1", "2-10"),
        (":1", "usb:0", "2-9"),
    ],
)
def test_names_follow_the_ports_and_not_the_librarys_order(load, trusted, device, name, port):
    trusted.plug("2-10", "apex_0", "2-9")
    model = load(f"edge_tpu{device}", delegate_options={"Performance": "High"})
    assert model.placement.target == f"edge_tpu:{name}"
    assert trusted.events(here=True) == [f"open {port} Performance=High"]


def test_the_plugin_interface_is_given_the_librarys_own_number(tmp_path):
    with StandIn(tmp_path / "plugin", "-DPLUGIN_ONLY") as old:
        old.plug("2-2", "2-1")
        model = tflite.create(
            compiled_model(), delegate=old.path, delegate_options={"device": "usb:0"}
        )
        assert model.placement.device_path.endswith("2-1")
        assert old.events(here=True) == ["open plugin device=usb:1"]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"target": "edge_tpu:"}, ValueError, "runtime_target must be"),
        ({"target": "edge_tpu:usb0"}, ValueError, "is named usb, pci, usb:N"),
        ({"target": "edge_tpu:usb:1"}, DeviceUnavailableError, "This machine has usb:0"),
        ({"engine": "native"}, ValueError, "needs the interpreter engine"),
        ({"delegate_options": {"Performance": "max"}}, ValueError, "Low, Medium, High or Max"),
        ({"delegate_options": {"performance": "Max"}}, ValueError, "no option 'performance'"),
        ({"delegate_options": {"Usb.MaxBulkInQueueLength": 257}}, ValueError, "from 0 to 256"),
        ({"delegate_options": ["a=b"]}, TypeError, "must be a dict"),
        ({"target": "edge_tpu:pci", "delegate_options": {"device": "usb"}}, ValueError, "but the"),
        ({"model": plain_model()}, ModelError, r"Use MODEL_edgetpu\.tflite"),
    ],
)
def test_nothing_is_opened_for_a_bad_request(load, trusted, options, error, text):
    with pytest.raises(error, match=text):
        load(**options)
    assert trusted.events(here=True) == []


def test_no_device(load, trusted):
    trusted.plug()
    with pytest.raises(DeviceUnavailableError, match=r"finds no Edge TPU.*lsusb"):
        load()


def test_options_that_the_library_would_ignore_are_refused(load, trusted, monkeypatch):
    first = load(delegate_options={"Performance": "Low"})
    assert load().placement.options == first.placement.options
    with pytest.raises(DeviceUnavailableError, match="would ignore new ones"):
        load(delegate_options={"Performance": "High"})
    with open(trusted.path, "ab") as library:
        library.write(b"\0EdgeTpu is throttled.\0")
    with pytest.raises(DeviceUnavailableError, match="libedgetpu1-max"):
        load(delegate_options={"Performance": "Max"})
    trusted.plug("apex_0")
    with pytest.raises(DeviceUnavailableError, match="only to an Edge TPU on USB"):
        load(delegate_options={"Usb.AlwaysDfu": True})


def test_the_holder_is_named_until_it_dies_though_its_fork_lives(load, trusted, spawn, model_file):
    trusted.plug("2-1", "2-2")
    holder = spawn("-c", HOLD)
    assert "before this process was forked" in holder.stdout.readline()
    assert holder.stdout.readline() == "dropped\n"
    assert trusted.events(here=False) == ["open 2-1"]
    assert f"'s process {holder.pid} (python), since" in _lock.holder(tpus_of(trusted)[0])
    with pytest.raises(DeviceUnavailableError, match=f"usb:0 is held by .* {holder.pid} "):
        load("edge_tpu:usb:0")
    assert load().placement.target == "edge_tpu:usb:1"
    holder.kill()
    holder.wait()
    assert load("edge_tpu:usb:0").placement.target == "edge_tpu:usb:0"


def test_a_tpu_is_not_opened_while_another_thread_closes_it(load, trusted, monkeypatch):
    closing, may_close, close = threading.Event(), threading.Event(), _plugin._close

    def close_slowly(*args):
        closing.set()
        may_close.wait(20)
        close(*args)

    monkeypatch.setattr(_plugin, "_close", close_slowly)
    models = [load()]
    with ThreadPoolExecutor(2) as pool:
        pool.submit(models.clear)
        assert closing.wait(20)
        second = pool.submit(load, delegate_options={"Performance": "Low"})
        wait([second], 0.3)
        may_close.set()
        second.result(20)
        assert trusted.events(here=True) == [
            "open 2-1",
            "free",
            "close",
            "open 2-1 Performance=Low",
        ]


def test_a_usb_tpu_that_another_program_claimed_is_passed_over(
    load, trusted, spawn, tmp_path, monkeypatch
):
    trusted.plug("2-1", "2-2")
    interface = trusted.folder / "2-1/2-1:1.0"
    interface.mkdir(parents=True)
    (interface / "driver").symlink_to("../../bus/usb/drivers/usbfs")
    with pytest.raises(DeviceUnavailableError, match="held by a program other than packcall"):
        load("edge_tpu:usb:0")
    assert load().placement.target == "edge_tpu:usb:1"

    monkeypatch.setattr(_devices, "_USB_NODES", tmp_path)
    for name in "busnum", "devnum":
        (interface.parent / name).write_text("2\n")
    (tmp_path / "002").mkdir()
    other = spawn("-c", "node = open('002/002', 'w'); print(); input()")
    other.stdout.readline()
    with pytest.raises(DeviceUnavailableError, match=rf"held by process {other.pid} \(python"):
        load("edge_tpu:usb:0")
    (interface / "driver").unlink()  # To have the node open, as a fork does, is not to hold it.
    load("edge_tpu:usb:0")


def test_any_user_can_take_the_lock(load, trusted):
    umask = os.umask(0o077)
    try:
        load()
    finally:
        os.umask(umask)
    file = _lock.lock_file(tpus_of(trusted)[0])
    assert file.stat().st_mode & 0o777 == 0o666
    assert file.parent.stat().st_mode & 0o007 == 0o007


def test_the_kernel_names_a_holder_that_is_not_packcall(load, trusted, tmp_path, monkeypatch):
    trusted.plug("apex_0")
    monkeypatch.setenv("PACKCALL_TEST_ROOT", str(tmp_path))
    (owner := tmp_path / "sys/class/apex/apex_0/device_owner").parent.mkdir(parents=True)
    owner.write_text("4242\n")
    with pytest.raises(DeviceUnavailableError, match="held by process 4242"):
        load()
    owner.write_text("0\n")
    load()


def test_a_missing_permission_has_a_remedy(trusted, monkeypatch):
    trusted.plug("apex_0")
    (trusted.folder / "apex_0").touch()
    (tpu,) = tpus_of(trusted)
    assert _devices.obstacle(tpu) is None
    monkeypatch.setattr(os, "access", lambda *_: False)  # The tests may run as root.
    assert "/apex_0. `packcall doctor` gives the commands" in _devices.obstacle(tpu)


def test_a_library_that_cannot_load_has_a_remedy(monkeypatch):
    monkeypatch.setattr(_library, "_NAME", "libedgetpu.so.absent")
    with pytest.raises(DeviceUnavailableError, match=r"cannot open shared.*libedgetpu1-std"):
        tflite.create(compiled_model(), runtime_target="edge_tpu")
    assert "apt install libusb" in _library._cannot_load("x", "libusb-1.0.so.0: cannot open")
    with pytest.raises(DeviceUnavailableError, match="not an external delegate"):
        tflite.create(plain_model(), delegate="libm.so.6")


@pytest.mark.parametrize(("module", "chosen"), [("edgetpu", True), ("unrelated", False)])
def test_googles_pycoral_brings_its_runtime(tmp_path, monkeypatch, module, chosen):
    for name in "pycoral/__init__.py", f"pycoral/utils/{module}.py", "tflite_runtime/__init__.py":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tflite._runtime, "load", lambda *packages: packages)
    assert _runtime.for_tpu() == ((("tflite_runtime",),) if chosen else ())


def test_importing_loads_no_library():
    code = "import packcall.rpc; print(open('/proc/self/maps').read())"
    assert b"libedgetpu" not in subprocess.check_output([sys.executable, "-c", code], timeout=30)


def test_a_tpu_that_fails_to_open_is_passed_over(load, trusted):
    trusted.plug("2-1", "2-2")
    trusted.fail("open")
    with pytest.raises(DeviceUnavailableError, match=r"cannot open .* usb:0 .* Also, .* usb:1"):
        load()
    trusted.fail("2-1")
    assert load().placement.target == "edge_tpu:usb:1"
    assert _lock.holder(tpus_of(trusted)[0]) is None
