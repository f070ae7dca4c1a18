"""A client of either version works with the other's servers and trackers."""

import contextlib
import shlex
from pathlib import Path

import numpy as np
import pytest

from support.boards import Board
from support.edgetpu import StandIn, compiled_model
from support.machine import Machine
from support.sshd import Sshd, write_program

pytestmark = [pytest.mark.slow, pytest.mark.one_binding, pytest.mark.timeout(300)]


@pytest.fixture(scope="module", params=["old-client-new-board", "new-client-old-board"])
def pair(request, versions):
    return [versions[name] for name in request.param.split("-")[::2]]


@pytest.fixture
def client(pair):
    return pair[0]


@pytest.fixture(scope="module")
def board(pair, tmp_path_factory):
    with Board(tmp_path_factory.mktemp("board"), python=pair[1].python) as running:
        yield running
    assert "Traceback" not in running.log()


@pytest.fixture
def on(board):
    return f"--on=127.0.0.1:{board.port}"


def test_a_session(client, board, testing_library):
    assert client.program("session.py", board.port, testing_library) == "done\n"


def test_bench(client, on):
    options = "--runs=4", "--warmup=1", "--threads=2", "--max-secs=50", "--profile"
    result = client.json("bench", "colour.tflite", "green.png", on, *options)
    assert (len(result["samples_ms"]), result["warmup_runs"], result["threads"]) == (4, 1, 2)
    assert result["profile"]["operators"]
    assert result["board"]["versions"]["packcall"]
    assert result["conditions"]["cores"] == result["board"]["cores"]
    assert min(result["load_ms"], result["first_run_ms"], result["peak_rss_mb"]) > 0


def test_bench_with_an_engine_a_signature_and_a_shape(client, on):
    options = "--runs=2", "--engine=interpreter", "--signature=negate", "--shape=x=5"
    result = client.json("bench", "calculator.tflite", on, *options)
    assert (result["engine"], result["signature"]) == ("interpreter", "negate")
    assert result["inputs"][0]["shape"] == [5]


def test_run(client, on):
    options = "--labels=labels.txt", "--output=out.npz"
    result = client.json("run", "colour.tflite", "green.png", on, *options)
    assert result["outputs"][0]["top"][0]["label"] == "green"
    with np.load("out.npz") as saved:
        assert saved["scores"].tolist() == [[0, 255, 0]]


def test_compare(client, on):
    result = client.json("compare", "affine.tflite", "affine.tflite", on.replace("=", "-b="))
    assert (result["passed"], result["outputs"][0]["max_diff"]) == (True, 0)


def test_doctor(client, on):
    result = client.json("doctor", on)
    assert result["healthy"]
    assert result["board"]
    assert "ok" in {finding["status"] for finding in result["findings"]}


def test_sweep(client, on):
    models = "affine.tflite", "bad.tflite"
    done = client.json("sweep", *models, on, "--threads=1,2", "--runs=2", status=1)
    assert (done["cells"], done["failed"]) == (4, 2)
    assert sorted(row["threads"] for row in done["results"] if "error" not in row) == [1, 2]


def test_an_edge_tpu(pair, client, tmp_path, monkeypatch):
    machine = Machine(tmp_path / "machine")
    machine.usb_tpu()
    Path("m_edgetpu.tflite").write_bytes(compiled_model())
    with StandIn(tmp_path / "lib") as stand_in, contextlib.ExitStack() as cleanup:
        with monkeypatch.context() as only_on_the_board:
            for name, value in stand_in.environment.items():
                only_on_the_board.setenv(name, value)
            only_on_the_board.setenv("PACKCALL_TEST_ROOT", str(machine.root))
            board = cleanup.enter_context(Board(tmp_path, python=pair[1].python))
        options = f"--on=127.0.0.1:{board.port}", "--target=edge_tpu:usb:0"
        extra = "--delegate-option=Performance=Max", "--runs=2"
        placement = client.json("bench", "m_edgetpu.tflite", *options, *extra)["placement"]
        examined = client.json("doctor", "m_edgetpu.tflite", *options)
    assert {each["check"]: each["status"] for each in examined["findings"]}["self-test"] == "ok"
    assert (placement["target"], placement["options"]) == ("edge_tpu:usb:0", {"Performance": "Max"})
    assert placement["delegated_operators"] == {"edgetpu-custom-op": 1}


def test_credentials(pair, client, tmp_path):
    client.cli("keygen", "ours.pem")
    client.cli("keygen", "theirs.pem")
    with Board(tmp_path, f"--credentials={tmp_path}/ours.pem", python=pair[1].python) as board:
        bench = "bench", "affine.tflite", "--runs=2", f"--on=127.0.0.1:{board.port}"
        assert len(client.json(*bench, "--credentials=ours.pem")["samples_ms"]) == 2
        assert "credentials" in client.cli(*bench, "--credentials=theirs.pem", status=1).stderr
        assert "credentials" in client.cli(*bench, status=1).stderr


def test_a_tunnel_through_ssh(pair, client, tmp_path, monkeypatch):
    with Sshd(tmp_path) as sshd:
        monkeypatch.setenv("PATH", sshd.environment["PATH"])
        deployed = sshd.home / ".local/share/packcall/current/bin/packcall"
        write_program(deployed, f'exec {shlex.quote(pair[1].python)} -m packcall "$@"')
        result = client.json("run", "affine.tflite", "x.npy", f"--on=ssh://{sshd.destination}")
    assert result["outputs"][0]["values"] == [3, 5, 7, 9]
