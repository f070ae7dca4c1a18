import json
import os
import pty
import signal

import pytest

from packcall import rpc
from packcall.rpc._wire._lab_messages import Facts, Status
from support.lab import ENVIRONMENT
from support.lab_peers import Peers

pytestmark = pytest.mark.one_binding

PATIENT = {"heartbeat_timeout": 600}  # The scripted peers answer no beats.


@pytest.fixture(autouse=True)
def _no_lab_of_the_users(monkeypatch):
    for name in ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def peers():
    with rpc.Tracker(port=0, **PATIENT) as tracker, Peers(tracker.port) as peers:
        peers.tracker, peers.option = tracker, f"--tracker=127.0.0.1:{tracker.port}"
        yield peers


@pytest.fixture
def shelf(peers):
    facts = Facts("aarch64", 4, ["native", "interpreter"], ["usb:0"], "1.0")
    peers.board("a", status=Status("busy", "bob", 600), facts=facts)
    peers.board("p", "pi", port=9091)
    peers.waiter("ann", waited_secs=300)
    peers.waiter("ci", priority=5, board="a", waited_secs=180)
    peers.waiter("cy", "jetson", wait_for_key=True, waited_secs=240)
    return peers


def test_the_tables(cli, shelf):
    lines = [" ".join(line.split()) for line in cli("boards", shelf.option).out.splitlines()]
    assert list(filter(None, lines)) == [
        f"Tracker 127.0.0.1:{shelf.port}: 2 boards, 1 free, 3 waiting",
        "Boards",
        "name key state holder for address hardware",
        "a coral busy bob 10 min 127.0.0.1:9 aarch64, 4 cores, 1 Edge TPU, native+interpreter",
        "p pi free 127.0.0.1:9091",
        "Keys",
        "key boards free waiting",
        "coral 1 0 2",
        "jetson 0 0 1",
        "pi 1 1 0",
        "Queue",
        "key place who priority wants waited",
        "coral 1 ci from 127.0.0.1 5 a 3 min",
        "coral 2 ann from 127.0.0.1 1 5 min",
        "jetson 1 cy from 127.0.0.1 1 4 min",
    ]


def test_json(cli, shelf):
    document = cli.json("boards", shelf.option)
    assert list(document) == ["schema_version", "tracker", "boards", "waiters", "keys", "refused"]
    assert document["boards"][0] == {
        "name": "a",
        "key": "coral",
        "host": "127.0.0.1",
        "port": 9,
        "state": "busy",
        "holder": "bob",
        "held_secs": pytest.approx(630, abs=30),
        "facts": {
            "protocols": ["packcall"],
            "machine": "aarch64",
            "cores": 4,
            "engines": ["native", "interpreter"],
            "tpus": ["usb:0"],
            "version": "1.0",
            "versions": {},
        },
    }
    assert document["waiters"][0] == {
        "key": "coral",
        "holder": "ci from 127.0.0.1",
        "priority": 5,
        "board": "a",
        "waited_secs": pytest.approx(210, abs=30),
    }
    assert document["keys"][0] == {"key": "coral", "boards": 1, "free": 0, "waiting": 2}


def test_an_empty_lab_says_how_to_add_a_board(cli, peers):
    assert f"packcall server --tracker 127.0.0.1:{peers.port}" in cli("boards", peers.option).out


def test_names_stay_text(cli, peers):
    name = "[red]\x1b[2J:goat:\n"
    peers.board(name, name, host=name, status=Status("busy", name), facts=Facts(name))
    assert cli("boards", peers.option).out.count(r"[red]\x1b[2J:goat:\n") == 6
    assert cli.json("boards", peers.option)["boards"][0]["name"] == name


def test_the_ways_to_name_the_tracker(cli, peers, monkeypatch):
    expected = cli.json("boards", peers.option)
    assert cli.json("boards", "--host=127.0.0.1", f"--port={peers.port}") == expected
    for name, value in ("TVM_TRACKER_PORT", peers.port), ("PACKCALL_TRACKER", expected["tracker"]):
        with monkeypatch.context() as patch:
            patch.setenv(name, str(value))
            assert cli.json("boards") == expected
    assert "either" in cli("boards", peers.option, f"--port={peers.port}", status=2).err
    assert "HOST:PORT" in cli("boards", "--tracker=lab", status=2).err


def test_credentials(cli):
    rpc.keygen("lab.pem")
    with rpc.Tracker(port=0, credentials="lab.pem") as tracker:
        assert "credentials" in cli.error("boards", f"--port={tracker.port}")
        assert cli.json("boards", f"--port={tracker.port}", "--credentials=lab.pem")["keys"] == []


@pytest.mark.parametrize("options", [[], ["--watch"]])
def test_no_tracker(cli, peers, options):
    peers.tracker.close()
    assert f"127.0.0.1:{peers.port}" in cli.error("boards", peers.option, *options)


def test_watching_reports_changes_and_outlasts_the_tracker(spawn, peers):
    def names():
        return [board["name"] for board in json.loads(watch.stdout.readline())["boards"]]

    watch = spawn("boards", peers.option, "--watch", "--json")
    assert names() == []
    peers.board("a", status=Status("busy", "bob"))
    assert names() == ["a"]
    peers.tracker.close()
    assert "Still watching" in watch.stderr.readline()
    with rpc.Tracker(port=peers.port, **PATIENT):
        assert names() == []
        watch.send_signal(signal.SIGINT)
        assert watch.communicate() == ("", "")
    assert watch.returncode == 0


def test_watching_redraws_a_terminal(spawn, shelf):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        spawn("boards", shelf.option, "--watch", stdout=theirs)
        os.close(theirs)
        seen = b""
        while seen.count(b"Queue") < 2:
            seen += terminal.read(4096)
    assert seen.count(b"\x1b[2J") == 2


@pytest.mark.parametrize("option", ["--heartbeat-timeout=0", "--grant-timeout=nan", "--grace=-1"])
def test_a_trackers_bad_time_is_bad_usage(cli, option):
    assert option.partition("=")[0] in cli("tracker", "--port=0", option, status=2).err
