"""A stand-in phone, through the real adb. It has no bionic and no SELinux."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import modelgen
import packcall
from modelgen import tiny
from packcall import rpc
from support import formats, quantizable
from support.android import new_desk
from support.boards import eventually
from support.tvm import Tvm

pytestmark = pytest.mark.timeout(600)

PACKCALL = sys.executable, "-m", "packcall"
# This is a phone that asks adb to prove who it is, and accepts no answer.
LOCKED_PHONE = """
import socket, struct
listener = socket.create_server(("127.0.0.1", 7001))
print(flush=True)
sock, command = listener.accept()[0], int.from_bytes(b"AUTH", "little")
stream = sock.makefile("rb")
while header := stream.read(24):
    kind, detail, _, size, _, _ = struct.unpack("<4s5I", header)
    stream.read(size)
    if (kind, detail) != (b"AUTH", 3):  # That is adb's public key, for the owner to accept.
        sock.sendall(struct.pack("<6I", command, 1, 0, 20, 0, command ^ 0xFFFFFFFF) + bytes(20))
"""
# This is an app that knows the server's socket, and says whether it was answered.
APP = """
import os, socket, sys
from packcall.rpc._wire._codec import Role
from packcall.rpc._wire._handshake import opening
hello = opening(Role.CONTROL, False).pack()
os.setuid(int(sys.argv[1]))
for name in sys.argv[2:]:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect("\\0" + name)
        try:
            sock.sendall(hello)
            print(bool(sock.recv(1)))
        except ConnectionError:
            print(False)
"""


@pytest.fixture(scope="module")
def desk(environment):
    with new_desk() as made:
        environment(made.environment)
        yield made


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "m.tflite").write_bytes(modelgen.mobilenet_v2(size=32))
    (folder / "colour.tflite").write_bytes(tiny.mean_colour())
    (folder / "colour.onnx").write_bytes(formats.onnx_models().mean_colour())
    for index, colour in enumerate(["red", "lime", "blue"]):
        (folder / f"val/{index}").mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(folder / f"val/{index}/a.png")
    return folder


@pytest.fixture(scope="module")
def deployed(desk, laptop, files, tmp_path_factory):
    made = desk.new_phone(tmp_path_factory.mktemp("phone")).plug_in()
    before = laptop.cli("bench", files / "m.tflite", "--on=adb://", status=1).stderr
    assert f"packcall is not installed on {made.url}. Run `packcall deploy {made.url}`" in before
    made.deployment = laptop.json("deploy", "adb://")
    return made


@pytest.fixture
def phone(deployed, long_run):
    """After each test, nothing is left on the phone."""
    yield deployed.plug_in()
    eventually(lambda: not deployed.leftovers())


@pytest.fixture(scope="module")
def long_run(deployed, files, tmp_path_factory):
    """A copy of the phone, on another desk, runs for a minute while the other tests go on."""
    root = tmp_path_factory.mktemp("other")
    subprocess.run(["cp", "-a", deployed.root / "data", root], check=True)
    with new_desk() as other:
        other.new_phone(root).plug_in()
        command = [*PACKCALL, "bench", files / "m.tflite", "--on=adb://", "--duration=60"]
        options = {"env": os.environ | other.environment, "stdout": subprocess.PIPE}
        with subprocess.Popen([*command, "--rate=2", "--json"], **options) as bench:
            yield bench
            bench.kill()


def test_the_stand_in_has_the_shells_limits(phone):
    assert phone.shell("echo $USER_ID").stdout == "2000\n"
    for denied in "mkfifo fifo", "ln packcall/packcall-logins link", "ls /tmp", "ls /lib64":
        assert phone.shell(f"cd /data/local/tmp && {denied}").returncode == 1
    assert not phone.desk.host.run("ss", "-Hl", "--vsock", capture_output=True).stdout
    vsock = "import socket; socket.socket(socket.AF_VSOCK)"
    said = phone.shell(f"{phone.deployment['release']}/bin/python -c '{vsock}'").stderr
    assert "Address family not supported" in said


def test_deploy_brings_a_glibc_and_each_runtime_and_is_safe_to_repeat(phone, laptop):
    first = phone.deployment
    assert (first["ok"], first["destination"]) == (True, phone.url)
    assert (first["board"]["system"], first["board"]["glibc"]) == ("Android", [2, 34])
    assert [each.partition("==")[0] for each in first["runtimes"]] == ["onnx"]
    found = {each["check"]: each for each in first["doctor"]["findings"]}
    assert found["native engine"]["status"] == found["further runtimes"]["status"] == "ok"
    assert "only on the CPU" in found["glibc"]["summary"]
    assert f"Already installed: {first['release']}" in laptop.cli("deploy", phone.url).stdout
    installed = (phone.root / "data/local/tmp/packcall").rglob("*")
    assert not [each for each in installed if not each.is_symlink() and each.stat().st_mode & 0o022]


def test_a_result_names_the_phone_and_says_what_it_stands_for(phone, laptop, files):
    shown = " ".join(
        laptop.cli("bench", files / "m.tflite", "--on=adb://", "--cpus=0").stdout.split()
    )
    for fact in "Google Pixel 8, Google Tensor G3, Android 15", "48 C, battery 85%", "CPU only":
        assert fact in shown
    assert "board Pixel 8," in shown
    assert "engine native" in shown


def test_each_other_verb_runs_there(phone, files):
    lite, onnx, on = files / "colour.tflite", files / "colour.onnx", phone.url
    raw = {"preset": "raw", "on": on}
    assert packcall.run(lite, files / "val/2/a.png", **raw).outputs[0].top[0].index == 2
    assert packcall.evaluate(onnx, files / "val", **raw).metrics["top1"] == 1
    assert packcall.compare_outputs(lite, lite, on=on)
    rows = packcall.sweep([lite, onnx], runs=3, on=on)
    assert [(row.board.name, row.engine) for row in rows] == [
        ("Pixel 8", "native"),
        ("Pixel 8", "onnxruntime"),
    ]
    assert "CPU only" in " ".join(str(rows).split())
    assert packcall.doctor(self_test=True, on=on)


def test_a_quantised_model_is_judged_there(phone, tmp_path):
    (model := tmp_path / "m.onnx").write_bytes(quantizable.onnx_model())
    quantizable.pictures(photos := tmp_path / "photos", labelled=False)
    with packcall.Board("adb://").open() as session:
        found = packcall.quantize(model, photos, output=tmp_path / "out", preset="unit", on=session)
    assert found
    assert "CPU only" in str(found)


def test_a_sweep_that_is_resumed_on_another_phone_measures_again(phone, files, tmp_path):
    def sweep():
        (row,) = packcall.sweep(
            [files / "m.tflite"], runs=3, on="adb://", results=tmp_path / "r.jsonl"
        )
        return row.board.name

    assert sweep() == "Pixel 8"
    properties = (getprop := phone.root / "system/bin/getprop").read_text()
    getprop.write_text(properties.replace("Pixel 8", "Pixel 9"))
    try:
        assert sweep() == "Pixel 9"
    finally:
        getprop.write_text(properties)


def test_what_the_phone_lacks_is_explained(phone, files):
    with packcall.Board("adb://").open() as session:
        for model in "colour.tflite", "colour.onnx":
            with pytest.raises(packcall.DeviceUnavailableError, match="only the CPU on Android"):
                packcall.bench(files / model, target="gpu", on=session)
        with pytest.raises(packcall.ModelError, match=f"`packcall deploy {phone.url} --with tvm`"):
            session.get_function("packcall.tvm.open_runtime")()


def test_no_app_is_served_and_a_second_client_takes_turns(phone, desk):
    data = os.urandom(5 << 20)
    with packcall.Board("adb://").open() as session, ThreadPoolExecutor(3) as pool:
        session.upload(data, "data")
        assert list(pool.map(session.download, ["data"] * 3)) == [data] * 3
        assert desk.ports() == {phone.port}
        sockets = desk.host.run("ss", "-Hlx", capture_output=True).stdout.split()
        (name,) = (each[1:] for each in sockets if each.startswith("@packcall"))
        for user, is_served in ("10123", "False\n"), ("2000", "True\n"):
            app = desk.host.run(sys.executable, "-c", APP, user, name, capture_output=True)
            assert app.stdout == is_served
        with pytest.raises(rpc.BoardBusyError, match="through adb"):
            packcall.Board("adb://", max_wait=0).open()


@pytest.mark.parametrize("mishap", ["a pulled cable", "a killed client"])
def test_a_run_that_is_cut_leaves_nothing(phone, files, mishap):
    command = [*PACKCALL, "bench", files / "m.tflite", "--on=adb://", "--runs=1000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as bench:
        eventually(lambda: list(phone.root.glob("data/local/tmp/packcall-*/files")))
        if mishap == "a killed client":
            bench.send_signal(signal.SIGKILL)
        else:
            phone.unplug()
            assert "the phone has gone from adb, as when its cable is pulled" in bench.stderr.read()


def test_a_cable_that_is_pulled_in_a_deploy_leaves_the_old_release(phone):
    def pull(step, *_):
        if step.startswith("Sending"):
            phone.unplug()

    with pytest.raises(rpc.ConnectionLostError, match="its cable is pulled"):
        packcall.deploy("adb://", force=True, progress=pull)
    eventually(lambda: not phone.leftovers())
    old = phone.root / phone.deployment["release"].lstrip("/")
    assert list(old.parent.iterdir()) == [old]
    assert "packcall" in phone.plug_in().shell(f"{phone.deployment['command']} --version").stdout


def test_each_reason_that_there_is_no_phone_has_its_own_message(phone, desk, monkeypatch):
    def refusal(on):
        with pytest.raises(rpc.RPCError) as opening:
            packcall.Board(on).open()
        with pytest.raises(rpc.RPCError) as deploying:
            packcall.deploy(on)
        assert str(opening.value) == str(deploying.value)
        return str(opening.value)

    assert f"no phone with the serial ABC. It lists only {phone.url}." in refusal("adb://ABC")
    desk.start(sys.executable, "-c", LOCKED_PHONE, stdout=subprocess.PIPE).stdout.readline()
    desk.adb("connect", "127.0.0.1:7001")
    assert "2 phones. Name one" in refusal("adb://")
    monkeypatch.setenv("ANDROID_SERIAL", "127.0.0.1:7001")
    assert 'accept "Allow USB debugging?"' in refusal("adb://")
    monkeypatch.delenv("ANDROID_SERIAL")
    desk.adb("disconnect")
    assert "adb finds no phone. Plug it in" in refusal("adb://")
    monkeypatch.setenv("PATH", "")
    assert "needs the `adb` command" in refusal("adb://")


def test_adbs_server_is_found_at_its_usual_port(phone, desk, files):
    usual = {name: value for name, value in os.environ.items() if name != "ADB_SERVER_SOCKET"}
    desk.adb("connect", phone.serial, env=usual)
    desk.host.run(*PACKCALL, "bench", files / "m.tflite", "--on=adb://", "--runs=3", env=usual)
    desk.adb("kill-server", env=usual)


def test_a_phone_joins_a_lab_and_comes_back_to_it(phone, desk, files, tmp_path):
    rpc.keygen(secret := tmp_path / "lab.pem")
    with rpc.Tracker(port=0, credentials=secret) as tracker:
        lab = {"tracker": f"127.0.0.1:{tracker.port}", "credentials": secret}
        command = [*PACKCALL, "server", "--on=adb://", "--port=0", "--key=pixel", "--json"]
        command += [f"--{name}={value}" for name, value in lab.items()]
        pipe = subprocess.PIPE

        def states():
            asked = rpc.connect_tracker("127.0.0.1", tracker.port, credentials=secret)
            return [(each.name, each.state) for each in asked.summary().boards]

        with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as server:
            try:
                port = json.loads(server.stdout.readline())["port"]
                assert packcall.bench(files / "m.tflite", on="pixel", **lab).board.name == "Pixel 8"
                with pytest.raises(rpc.AuthenticationError):
                    rpc.connect("127.0.0.1", port)
                assert desk.ports() == {phone.port}
                with packcall.Board("adb://").open():
                    eventually(lambda: states() == [("Pixel 8", "busy")])
                phone.unplug()
                eventually(lambda: not states() and not phone.leftovers())
                phone.plug_in()
                eventually(lambda: states() == [("Pixel 8", "free")])
                session = packcall.Board("pixel", **lab).open()
            finally:
                server.terminate()
            log = server.stderr.read()
        with pytest.raises(rpc.ConnectionLostError, match="the server was shut down"):
            session.listdir()
    assert "its cable is pulled" in log
    assert "session opened by" in log


def test_a_lab_that_refuses_the_phone_is_named(phone, tmp_path):
    for name in "ours.pem", "theirs.pem":
        rpc.keygen(tmp_path / name)
    with rpc.Tracker(port=0, credentials=tmp_path / "theirs.pem") as tracker:
        joining = {"tracker_addr": ("127.0.0.1", tracker.port), "key": "pixel", "on": "adb://"}
        with pytest.raises(rpc.RPCError, match=f"^cannot join .* than {tmp_path}/ours.pem"):
            rpc.Server(port=0, credentials=tmp_path / "ours.pem", **joining)


def test_tvms_tuners_reach_it(phone):
    with rpc.Tracker(port=0, tvm_compat=True) as tracker, Tvm() as tvm:
        joining = {"tracker_addr": ("127.0.0.1", tracker.port), "key": "pixel", "on": "adb://"}
        with rpc.Server(port=0, tvm_compat=True, **joining):
            tvm.import_tuning()
            for runner in (
                "t.TuningRunner('pixel', t.QUICK, tracker=f'127.0.0.1:{port}')",
                "t.TuningRunner('adb://', t.QUICK)",
            ):
                code = f"with {runner} as runner: result = t.outcomes(runner, t.trial(t.matmul()))"
                (seconds,) = tvm(code, port=tracker.port)
                assert [0 < each < 1 for each in seconds] == [True, True]
            code = (
                "result = tvm.rpc.connect_tracker('127.0.0.1', port).request('pixel').cpu().exist"
            )
            assert tvm(code, port=tracker.port)


def test_a_run_of_a_minute_is_not_cut_short(long_run):
    load = json.loads(long_run.stdout.read())["sustained"]
    assert (load["cut_short"], load["secs"] >= 60, load["frames"] > 100) == (None, True, True)
