"""`--on KEY`: bench and run on a tracker's boards."""

import json
import os
import pty
import signal
import socket

import numpy as np
import pytest

from modelgen import tiny
from support.boards import within
from support.lab import ENVIRONMENT, Lab

pytestmark = pytest.mark.one_binding

BENCH = "bench", "m.tflite", "--runs=1"


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), "--heartbeat-timeout=2", "--grace=0") as running:
        running.add_boards("a", "[bold]b")
        yield running


@pytest.fixture
def lab(shared_lab):
    shared_lab.thaw()
    shared_lab.await_free("a", "[bold]b")
    shared_lab.await_waiters(0)
    return shared_lab


@pytest.fixture
def coral(lab):
    return "--on=coral", f"--tracker={lab.address}"


@pytest.fixture
def held(lab):
    with lab.connect().request("coral", board="a") as a, lab.connect().request("coral"):
        yield a


@pytest.fixture(autouse=True)
def _model_and_no_lab_of_the_users(tmp_path, monkeypatch):
    (tmp_path / "m.tflite").write_bytes(tiny.affine())
    for name in ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)


def test_bench_and_run_take_a_free_board_without_a_word(cli, coral):
    assert cli.json(*BENCH, *coral, "--board=a")["board"]["name"] == "a"
    np.save("x.npy", np.ones((1, 4), "float32"))
    assert cli("run", "m.tflite", "x.npy", *coral).err == ""


@pytest.mark.parametrize("name", ["PACKCALL_TRACKER", "TVM_TRACKER_PORT"])
def test_the_tracker_may_come_from_the_environment(cli, lab, monkeypatch, name):
    monkeypatch.setenv(name, lab.address if name == "PACKCALL_TRACKER" else str(lab.port))
    assert cli.json(*BENCH, "--on=coral")["samples_ms"]


@pytest.mark.slow
def test_a_log_shows_each_change_in_the_wait_and_json_stays_alone(spawn, lab, coral, held):
    process = spawn(*BENCH, *coral, "--priority=7", "--json")
    line = process.stderr.readline()
    assert line.startswith("Waiting for 'coral': number 1 in the queue; ")
    assert line.count(f"(pid {os.getpid()})") == 2
    assert [waiter.priority for waiter in lab.summary().waiters] == [7]
    lab.restart()
    assert "the tracker is away" in process.stderr.readline()
    assert "number 1 in the queue" in process.stderr.readline()
    held.close()
    assert json.loads(process.stdout.read())["board"]["name"] == "a"
    assert process.wait() == 0


@pytest.mark.slow
def test_a_terminal_shows_the_wait_and_ctrl_c_leaves_the_queue(spawn, lab, coral, held):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb"):
        environment = {**os.environ, "TERM": "xterm", "COLUMNS": "400"}
        process = spawn(*BENCH, *coral, stderr=theirs, env=environment)
        seen = b""
        while b"[bold]b is held by" not in seen:
            seen += terminal.read(4096)
        process.send_signal(signal.SIGINT)
        while b"Interrupted" not in seen:
            seen += terminal.read(4096)
        assert process.wait() == 130
    assert b"Traceback" not in seen
    lab.await_waiters(0)


def test_max_wait_bounds_the_wait(cli, lab, coral, held):
    assert "no board within 0.2 s" in cli.error(*BENCH, *coral, "--max-wait=0.2")
    assert "a is held by" in cli.error(*BENCH, *coral, "--max-wait=0")
    lab.freeze()
    with within(1.5):
        assert "no answer yet" in cli.error(*BENCH, *coral, "--max-wait=0.2")


def test_an_unknown_key_lists_the_keys_unless_it_is_waited_for(cli, coral):
    unknown = *BENCH, *coral, "--on=tpu"
    assert "Its keys are 'coral'" in cli.error(*unknown)
    assert "registered yet" in cli.error(*unknown, "--wait-for-key", "--max-wait=0.2")


def test_a_wrong_address_is_explained(cli, lab):
    assert "--on KEY --tracker" in cli.error(*BENCH, f"--on={lab.address}")
    server = f"--tracker=127.0.0.1:{lab.boards['a'].port}"
    assert "is a server, not a tracker" in cli.error(*BENCH, "--on=coral", server)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nobody = f"--tracker=127.0.0.1:{unused.getsockname()[1]}"
        assert "`packcall tracker` is running" in cli.error(*BENCH, "--on=coral", nobody)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--on=coral", "give --tracker"),
        ("--on=coral --tracker=lab", "not HOST:PORT"),
        ("--on=coral --max-wait=-1", "0 or more seconds"),
        ("--on=coral --priority=9999999999", "32 bits"),
        ("--on=coral --priority=x", "not a whole number"),
        ("--on=coral --max-wait=x", "not a number"),
        ("--on=", "--on is empty"),
        ("--tracker=127.0.0.1:1", "--tracker applies only to a key"),
        ("--on=127.0.0.1:1 --priority=1", "--priority applies only to a key"),
        ("--board=a", "--board applies only to a key"),
    ],
)
def test_bad_usage(cli, options, words):
    assert words in cli(*BENCH, *options.split(), status=2).err
