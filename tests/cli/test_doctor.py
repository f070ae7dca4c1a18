import json
import os
import shutil
import socket

import numpy as np
import pytest

import packcall
from modelgen import self_test, tiny
from packcall import rpc
from packcall.runtime._targets import _lock
from packcall.runtime._targets._devices import Tpu
from support import formats
from support.edgetpu import StandIn, compiled_model
from support.machine import machine as machine

pytestmark = pytest.mark.one_binding


@pytest.fixture(autouse=True)
def plain(machine, monkeypatch, tmp_path):
    monkeypatch.delenv("PACKCALL_CREDENTIALS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def doctor(cli):
    """Run it, and give each check's findings as text."""

    def run(*args, status):
        document = json.loads(cli("doctor", "--json", *args, status=status).out)
        assert (document["schema_version"], document["healthy"]) == (1, status == 0)
        said = {}
        for each in document["findings"]:
            assert bool(each["remedy"]) == (each["status"] in ("fault", "warning")), each
            line = "{status}: {summary} {remedy}\n".format(**each)
            said[each["check"]] = said.get(each["check"], "") + line
        return said

    return run


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Start a server whose workers first run this code."""

    def start(code):
        (tmp_path / "quirk.py").write_text(f"import os, packcall\n{code}")
        monkeypatch.syspath_prepend(tmp_path)
        return rpc.Server(port=0, imports=["quirk"])

    return start


def on(server):
    return f"--on=127.0.0.1:{server.port}"


def test_a_machine_with_no_tpu_is_healthy(spawn):
    process = spawn("doctor")
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    assert f"binding             {packcall.backend};" in out
    assert out.splitlines()[-1] in ("No faults.", "1 warning.")  # Python 3.9's LiteRT is old.


@pytest.mark.slow
def test_a_tpu_that_is_wanted_must_be_there(cli):
    out = cli("doctor", "--target=edge_tpu", status=1).out
    assert "fault    devices" in out
    assert "Fix: Plug one in" in out
    assert "skipped  self-test" in out


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "m_edgetpu.tflite").write_bytes(compiled_model())
    with StandIn(tmp_path / "lib") as library:
        for name, value in library.environment.items():
            monkeypatch.setenv(name, value)
        yield library


@pytest.mark.slow
def test_a_tpu_is_opened_only_when_asked_for_and_proved_only_by_a_model(doctor, library, machine):
    machine.usb_tpu(speed=480)
    machine.rules('ATTRS{idVendor}=="1a6e|18d1", GROUP="plugdev"')
    said = doctor(status=0)
    assert (said["usb speed"][:7], said["self-test"][:7]) == ("warning", "skipped")
    assert library.events(here=False) == []

    said = doctor("--target=edge_tpu:usb:0", status=0)
    assert "usb:0 opened" in said["self-test"]
    assert said["tpu runtime"].startswith("warning: No model has yet run")

    said = doctor("m_edgetpu.tflite", "--target=edge_tpu", status=0)
    assert "The model ran on usb:0" in said["self-test"]
    assert said["tpu runtime"].startswith("ok")


@pytest.mark.slow
def test_a_library_that_does_not_match_the_runtime(doctor, library):
    library.fail("segfault")
    said = doctor("m_edgetpu.tflite", "--target=edge_tpu", status=1)
    assert "died of SIGSEGV" in said["self-test"]
    assert "do not match" in said["self-test"]
    assert said["tpu runtime"].startswith("fault")


@pytest.mark.slow
def test_a_held_tpu_is_left_alone(doctor, library):
    library.plug("2-1", "2-2")
    held = Tpu("usb:0", "usb", f"{library.folder}/2-1")
    _lock.acquire(held)
    try:
        said = doctor("--target=edge_tpu:usb:0", status=1)
        assert f"process {os.getpid()}" in said["holder"]
        assert library.events(here=False) == []
        assert "usb:1 opened" in doctor("--target=edge_tpu", status=0)["self-test"]
    finally:
        _lock.release(held)


def test_the_checks_run_on_the_board(doctor, machine, monkeypatch):
    machine.pci_tpu(driver=False)
    rpc.keygen("lab.pem")
    with rpc.Server(port=0, credentials="lab.pem") as server:
        monkeypatch.delenv("PACKCALL_TEST_ROOT")
        said = doctor(on(server), "--credentials=lab.pem", status=1)
    assert said["credentials"].startswith("ok")
    assert "gasket-dkms" in said["devices"]


@pytest.mark.slow
def test_a_runtime_that_crashes_is_a_finding(doctor, machine, monkeypatch):
    for package in "ai_edge_litert", "tflite_runtime":
        machine.write(f"site/{package}", **{"__init__.py": "import os; os.kill(os.getpid(), 4)"})
    monkeypatch.syspath_prepend(machine.root / "site")
    said = doctor(status=1)
    assert said["interpreter engine"].startswith("fault: The check died of SIGILL")
    assert said["pycoral"].startswith("ok")


def test_a_board_that_cannot_be_reached(doctor):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        said = doctor(f"--on=127.0.0.1:{closed.getsockname()[1]}", status=1)
    assert "Connection refused. Check the address" in said["connection"]


def test_a_busy_board_and_one_that_cannot_check_itself(doctor, serve):
    with serve("packcall.remove_global_func('packcall.doctor')") as server:
        with rpc.connect("127.0.0.1", server.port):
            assert f"(pid {os.getpid()})" in doctor(on(server), status=1)["connection"]
        assert "could not be run" in doctor(on(server), status=1)["connection"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"), [("os.abort()", "SIGABRT"), ("open('/dev/full/x')", "Not a directory")]
)
def test_a_worker_that_fails_is_a_finding(doctor, serve, body, expected):
    with serve(f"packcall.register_func('packcall.doctor', lambda *_: {body}, True)") as server:
        assert expected in doctor(on(server), status=1)["connection"]


def test_a_key_that_no_board_has(doctor):
    with rpc.Tracker(port=0) as tracker:
        said = doctor("--on=coral", f"--tracker=127.0.0.1:{tracker.port}", "--max-wait=0", status=1)
    assert "coral" in said["connection"]


@pytest.mark.slow
def test_each_fault_of_credentials(doctor):
    rpc.keygen("lab.pem")
    rpc.keygen("other.pem")
    with rpc.Server(port=0, credentials="lab.pem") as server:

        def with_file(*name):
            said = doctor(on(server), *(f"--credentials={each}" for each in name), status=1)
            return said["credentials"]

        assert "needs credentials" in with_file()
        assert "has other credentials" in with_file("other.pem")
        assert "packcall keygen" in with_file("absent.pem")
        os.chmod("lab.pem", 0o644)
        assert "chmod 600" in with_file("lab.pem")


def test_bad_usage(cli, tmp_path):
    (tmp_path / "m.tflite").write_bytes(tiny.affine())
    assert "'edge_tpu'" in cli("doctor", "--target=npu", status=2).err
    assert "give --target edge_tpu" in cli("doctor", "m.tflite", status=2).err
    assert "not compiled" in cli.error("doctor", "m.tflite", "--target=edge_tpu")


def test_bench_shows_the_conditions_and_warns_of_them(cli, machine, tmp_path):
    (tmp_path / "m.tflite").write_bytes(tiny.affine())
    machine.pi()
    machine.pci_tpu()
    machine.clock(600_000, governor="powersave")
    out, err = cli("bench", "m.tflite")
    assert "Cortex-A72, powersave governor, 600 MHz, 49 C, TPU 51 C, load 0.25" in out
    assert "Warning: The powersave governor" in err


@pytest.mark.slow
def test_the_self_test_runs_on_each_target_and_its_report_names_nobody(cli, library, tmp_path):
    document = cli.json("doctor", "m_edgetpu.tflite", "--self-test")
    trials = {(x["target"], x["model"], x["status"]) for x in document["self_test"]["trials"]}
    assert trials == {
        ("cpu", "float32", "ok"),
        ("cpu", "int8", "ok"),
        ("edge_tpu:usb:0", "MODEL", "ok"),
    }
    library.fail("segfault")
    assert "do not match" in cli("doctor", "m_edgetpu.tflite", "--self-test", status=1).out
    report = (tmp_path / "packcall-self-test.md").read_text()
    assert "self-test: failed" in report
    assert "loading: DeviceUnavailableError" in report
    assert not [x for x in ("/", "m_edgetpu", f" {socket.gethostname()} ") if x in report]


@pytest.mark.slow
def test_the_self_test_takes_a_model_that_is_large_enough_to_be_mapped(cli, library):
    with open("m_edgetpu.tflite", "ab") as model:
        model.write(bytes(9 << 20))
    trials = cli.json("doctor", "m_edgetpu.tflite", "--self-test")["self_test"]["trials"]
    assert ("edge_tpu:usb:0", "ok") in [(each["target"], each["status"]) for each in trials]


@pytest.mark.slow
def test_the_self_test_notices_wrong_outputs(monkeypatch, tmp_path):
    arrays = self_test.cases()
    np.savez(tmp_path / "cases.npz", **arrays | {"outputs": arrays["outputs"][::-1]})
    for file in "float32.tflite", "int8.tflite", "float32.onnx":
        shutil.copy(self_test.FOLDER / file, tmp_path)
    monkeypatch.setattr("packcall._self_test._FOLDER", tmp_path)
    found = packcall.doctor(self_test=True)
    assert not found
    assert {each.problem[:15] for each in found.self_test.trials} == {"outputs: off by"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "expected"),
    [("tflite.gpu", ("gpu:0", "tflite")), ("onnx.open_runtime", ("cpu", "onnx"))],
)
def test_a_crash_in_looking_for_a_runtime_or_a_gpu_is_the_one_fault(serve, function, expected):
    crash = f"packcall.register_func('packcall.{function}', lambda *_: os.abort(), True)"
    with serve(f"import packcall.runtime; {crash}") as server:
        found = packcall.doctor(on=f"127.0.0.1:{server.port}", self_test=True)
    *others, last = found.self_test.trials
    assert {(each.model, each.status) for each in others} == {("float32", "ok"), ("int8", "ok")}
    assert (last.target, last.runtime, last.problem) == (*expected, "starting: WorkerCrashedError")
    assert not found


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="needs dpkg")
def test_the_report_names_the_build_of_libedgetpu(machine):
    fields = "Package: libedgetpu1-std", "Status: install ok installed", "Version: 16.0tf2.19.1-1"
    machine.write("var/lib/dpkg", status="\n".join([*fields, "Architecture: all"]))
    assert "- libedgetpu: 16.0tf2.19.1-1\n" in packcall.doctor(self_test=True).report()


def test_the_built_in_files_are_what_modelgen_makes():
    for name in "float32", "int8":
        assert (self_test.FOLDER / f"{name}.tflite").read_bytes() == self_test.model(name)
    with np.load(self_test.FOLDER / "cases.npz") as stored:
        for name, array in self_test.cases().items():
            np.testing.assert_allclose(stored[name], array, atol=1e-6)


@pytest.mark.slow
def test_onnx_runtime_is_opened_and_tested_if_it_is_there(doctor, monkeypatch, tmp_path):
    formats.onnx_models()
    assert (self_test.FOLDER / "float32.onnx").read_bytes() == self_test.onnx_model()
    assert doctor(status=0)["further runtimes"].startswith("ok: onnxruntime 1.")
    trials = packcall.doctor(self_test=True).self_test.trials
    assert ("onnxruntime", "ok") in [(each.engine, each.status) for each in trials]

    (tmp_path / "libonnxruntime.so").write_text("cut short")
    monkeypatch.setenv("PACKCALL_ONNXRUNTIME_LIBRARY", str(tmp_path / "libonnxruntime.so"))
    said = doctor("--self-test", status=0)["further runtimes"]
    assert said.startswith("warning: ONNX Runtime cannot be loaded")
