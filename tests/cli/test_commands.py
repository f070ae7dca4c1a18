"""What all commands share, and the two small ones."""

import json
import re
import shlex
import signal
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from modelgen import tiny
from packcall import rpc


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "packcall", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imported
    assert not {"rich", "PIL", "ai_edge_litert", "tflite_runtime", "asyncio"} & set(imported)


def test_version(cli):
    assert cli("--version").out == f"packcall {version('packcall')}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nonsense", "No such command"),
        ("bnech m", "Did you mean 'bench'?"),
        ("evaluate m val", "Did you mean 'eval'?"),
        ("server --port 0 --key a:b", "is not a key"),
        ("server --port 9 --port-end 9", "must be above --port"),
        ("tracker --port 9 --port-end 9", "must be above --port"),
        ("bench m --on pi4", "not HOST:PORT"),
        ("bench m --on pi4:70000", "not HOST:PORT"),
        ("bench m --runs 0", "--runs"),
        ("bench m --max-secs nan", "0 or more seconds"),
        ("bench m --runs 1000001", "--runs"),
        ("bench m --shape 1,-1,3", "not sizes above zero"),
        ("bench m --shape a=1 --shape 2", "every shape, or of none"),
        ("bench m --shape a=1 --shape a=2", "given twice"),
        ("bench m --credentials lab.pem", "give --on"),
        ("bench m --profile --engine interpreter", "needs the native engine"),
        ("run m x --min-score nan", "must be a finite number"),
        ("run m zeros --output nowhere/out.npz", "no folder nowhere"),
        ("config --cmakedir --cflags", "alone"),
        ("bench m --mean 0", "only to an image"),
        ("run m", "INPUT"),
        ("run m x --std 0", "above zero"),
        ("run m x --mean red", "not a number"),
        ("run m x --output cat.jpg", "must end in .npz"),
        ("config", "--cflags"),
    ],
)
def test_bad_usage(cli, line, message):
    Path("m").write_bytes(tiny.affine())
    assert message in cli(*line.split(), status=2).err


@pytest.mark.parametrize(
    "content",
    [None, b"", tiny.affine()[:200], b"<html>Not found</html>"],
    ids=["missing", "empty", "truncated", "other"],
)
@pytest.mark.parametrize("line", ["bench {}", "run {} x.npy", "inspect {}"])
def test_a_bad_model_is_named(cli, line, content):
    if content is not None:
        Path("bad.tflite").write_bytes(content)
    assert "bad.tflite" in cli.error(*line.format("bad.tflite").split())


def test_a_folder_in_the_place_of_the_model_is_explained(cli):
    assert "Give the model's file first" in cli.error("eval", ".", "m.tflite")


def test_a_wrong_input_is_explained(cli, on):
    Path("m.tflite").write_bytes(tiny.affine())
    np.save("x.npy", np.zeros((1, 4)))
    message = cli.error("run", "m.tflite", "x.npy", on)
    assert (
        "x.npy: it holds float64 [1, 4], which does not fit input 'x' (float32 [1, 4])" in message
    )


def test_a_second_model_points_to_the_commands_that_take_several(cli, on):
    Path("m.tflite").write_bytes(tiny.affine())
    assert "packcall sweep" in cli.error("bench", "m.tflite", "m.tflite", on)


def test_no_server_at_the_address(cli):
    Path("m.tflite").write_bytes(tiny.affine())
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        assert address in cli.error("bench", "m.tflite", "--on", address)
        # A mistyped input is found before a board is asked for.
        assert "typo.npy: No such" in cli.error("run", "m.tflite", "typo.npy", "--on", address)


def test_credentials_reach_the_server(cli, spawn):
    Path("m.tflite").write_bytes(tiny.affine())
    cli("keygen", "lab.pem")
    server = spawn("server", "--port=0", "--credentials=lab.pem", "--json")
    bench = "bench", "m.tflite", f"--on=127.0.0.1:{json.loads(server.stdout.readline())['port']}"
    assert "credentials" in cli.error(*bench)
    assert cli.json(*bench, "--credentials", "lab.pem")["samples_ms"]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_server_says_where_it_listens_and_stops_cleanly(spawn, stop):
    server = spawn("server", "--port", "0")
    port = re.fullmatch(r"Listening on 127\.0\.0\.1:(\d+)\n", server.stdout.readline())[1]
    with rpc.connect("127.0.0.1", int(port)) as remote:
        assert remote.cpu(0).exist
        server.send_signal(stop)
        _, log = server.communicate()
    assert server.returncode == 0
    assert "Traceback" not in log


def test_a_server_on_a_port_in_use(spawn, on):
    port = on.rpartition(":")[2]
    server = spawn("server", "--port", port)
    (message,) = server.communicate()[1].splitlines()
    assert server.returncode == 1
    assert port in message


def test_config_flags_build_a_program_that_runs(cli):
    Path("main.c").write_text("#include <packcall/packcall.h>\nint main(void) { return 7; }\n")
    flags = shlex.split(cli("config", "--cflags", "--ldflags").out)
    subprocess.run(["cc", "main.c", "-Wl,--no-as-needed", *flags, "-o", "main"], check=True)
    assert subprocess.run(["./main"], check=False).returncode == 7


def test_config_cmakedir_is_a_bare_path(cli, monkeypatch):
    assert list(Path(cli("config", "--cmakedir").out.rstrip()).glob("*.cmake"))
    monkeypatch.setattr("packcall.ffi._paths.CMAKE_DIR", Path("/my venv/cmake"))
    assert cli("config", "--cmakedir").out == "/my venv/cmake\n"
