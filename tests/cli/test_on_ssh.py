"""`--on ssh://`, through the real ssh and sshd."""

import contextlib
import glob
import os
import shlex
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import modelgen
from packcall import rpc
from packcall.rpc._client._ssh import INSTALL_DIR, Destination
from packcall.rpc._server._tunnel import ssh_session
from support.boards import eventually, is_gone
from support.sshd import Sshd, write_program

pytestmark = pytest.mark.one_binding

PACKCALL = f'exec {shlex.quote(sys.executable)} -m packcall "$@"'


@pytest.fixture
def board(tmp_path, monkeypatch):
    """Start an sshd with these settings, for a machine that has no packcall yet."""
    with contextlib.ExitStack() as cleanup:

        def start(*settings, **options):
            sshd = cleanup.enter_context(Sshd(tmp_path, *settings, **options))
            monkeypatch.setenv("PATH", sshd.environment["PATH"])
            return sshd

        (tmp_path / "m.tflite").write_bytes(modelgen.mobilenet_v2(size=32))
        yield start


def deployed(sshd, script=PACKCALL):
    write_program(sshd.home / INSTALL_DIR / "current/bin/packcall", script)
    return sshd


def remote_processes(sshd):
    return psutil.Process(sshd.connections[-1].pid).children(recursive=True)


def socket_of(processes):
    return next(each.cmdline()[-1] for each in processes if "tunnel" in each.cmdline())


def test_bench_needs_no_credentials_and_ignores_those_of_the_lab(cli, board, monkeypatch):
    sshd = deployed(board(), f"echo Welcome; printf 'to the board'; {PACKCALL}")
    monkeypatch.setenv("PACKCALL_CREDENTIALS", "missing.pem")
    result = cli.json("bench", "m.tflite", "--runs=3", f"--on=ssh://{sshd.destination}")
    assert len(result["samples_ms"]) == 3
    assert list((sshd.home / ".cache/packcall/uploads").iterdir())


@pytest.mark.slow
def test_the_cells_of_a_sweep_share_a_login(cli, board):
    sshd = deployed(board())
    rows = cli.json("sweep", "m.tflite", "--threads=1-4", "--runs=1", "--on=ssh://board")["results"]
    assert [len(row["samples_ms"]) for row in rows] == [1] * 4
    assert len(sshd.connections) <= 2  # One first checks that the board is in reach.
    eventually(lambda: all(each.poll() is not None for each in sshd.connections))


@pytest.mark.slow
def test_nothing_is_open_to_others_and_nothing_is_left(board):
    sshd = board()
    write_program(sshd.bin / "packcall", PACKCALL)
    with ssh_session(Destination.parse("board")) as remote:
        assert remote.listdir() == []
        (ssh,) = (each for each in psutil.Process().children() if each.name() == "ssh")
        processes = [ssh, *remote_processes(sshd)]
        sockets = next(word for word in ssh.cmdline() if word.startswith("-L"))[2:].split(":")
        folders = [os.path.dirname(each) for each in sockets]
        assert [stat.S_IMODE(os.stat(each).st_mode) for each in folders] == [0o700, 0o700]
        statuses = {link.status for each in processes for link in each.net_connections()}
        assert statuses == {psutil.CONN_ESTABLISHED}
    eventually(lambda: all(map(is_gone, processes)))
    assert not any(map(os.path.exists, folders))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_server_ends_with_the_command(board, spawn, stop):
    sshd = deployed(board())
    command = spawn("bench", "m.tflite", "--runs=1000000", "--on=ssh://board")
    eventually(lambda: glob.glob(f"{sshd.home}/.cache/packcall/uploads/*"))
    processes = remote_processes(sshd)
    folder = os.path.dirname(socket_of(processes))
    command.send_signal(stop)
    eventually(lambda: all(map(is_gone, processes)))
    assert not os.path.exists(folder)


def test_a_cut_connection_is_a_lost_board(board):
    sshd = deployed(board())
    with ssh_session(Destination.parse("board")) as remote:
        processes = remote_processes(sshd)
        (ssh,) = (each for each in psutil.Process().children() if each.name() == "ssh")
        ssh.kill()
        with pytest.raises(rpc.ConnectionLostError, match="ssh://board"):
            eventually(remote.listdir)
        eventually(lambda: all(map(is_gone, processes)))


def test_a_board_without_packcall_says_to_deploy(cli, board):
    board()
    assert "not installed on board. Run `packcall deploy board`" in cli.error(
        "bench", "m.tflite", "--on=ssh://board"
    )


def test_a_broken_install_shows_its_own_output(cli, board):
    deployed(board(), "echo 'ImportError: no numpy' >&2; exit 1")
    assert "ImportError: no numpy" in cli.error("bench", "m.tflite", "--on=ssh://board")


def test_a_refused_login_shows_sshs_reason(cli, board):
    board("PubkeyAuthentication no", "KbdInteractiveAuthentication no")
    assert "Permission denied" in cli.error("bench", "m.tflite", "--on=ssh://board")


@pytest.mark.slow
@pytest.mark.parametrize("dropbear", [True, False])
def test_a_board_that_cannot_forward_sockets_is_reached_on_the_same_login(board, dropbear):
    sshd = deployed(board("AllowStreamLocalForwarding no", dropbear=dropbear))
    python = f'printf Welcome; exec {shlex.quote(sys.executable)} "$@"'
    write_program(sshd.home / INSTALL_DIR / "current/bin/python", python)
    data, before = os.urandom(3 << 20), psutil.Process().children()
    with ssh_session(Destination.parse("board")) as remote, ThreadPoolExecutor(3) as pool:
        remote.upload(data, "data")
        assert list(pool.map(remote.download, ["data"] * 3)) == [data] * 3
        processes = remote_processes(sshd)
    assert len(sshd.connections) == 1
    eventually(lambda: all(map(is_gone, processes)))
    assert {each.pid for each in psutil.Process().children() if each not in before} <= {
        sshd.connections[0].pid
    }


@pytest.mark.slow
def test_mendels_key_is_offered_after_the_usual_ones(board, tmp_path, monkeypatch):
    board()
    monkeypatch.setenv("HOME", str(tmp_path))
    write_program(key := tmp_path / ".config/mdt/keys/mdt.key", "")
    keys = [word for word in Destination.parse("mendel@board").command(":") if word[:2] == "-i"]
    assert keys == [f"-i{tmp_path}/user_key", f"-i{key}"]
    assert f"-i{key}" not in Destination.parse("pi@board").command(":")


@pytest.mark.slow
def test_an_sshd_that_allows_no_way_in_is_named(cli, board):
    deployed(board("AllowStreamLocalForwarding no", "MaxSessions 1"))
    assert "AllowStreamLocalForwarding" in cli.error("bench", "m.tflite", "--on=ssh://board")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ssh://coral", (None, "coral", None)),
        ("ssh://pi@coral.local:2222/", ("pi", "coral.local", 2222)),
        (" ann@corp@[fe80::1%eth0]:22 ", ("ann@corp", "fe80::1%eth0", 22)),
    ],
)
def test_destinations(text, expected):
    assert Destination.parse(text) == expected
    assert Destination.parse(str(Destination.parse(text))) == expected


@pytest.mark.parametrize("text", ["", "-v", "-l@board", "a b", "$(x)", "board:0", "board/path"])
def test_what_is_no_destination_never_reaches_ssh(cli, text):
    assert "[USER@]HOST" in cli("bench", "m.tflite", f"--on=ssh://{text}", status=2).err


def test_credentials_are_refused_as_they_would_not_be_used(cli):
    refused = cli("bench", "m.tflite", "--on=ssh://board", "--credentials=lab.pem", status=2)
    assert "applies only to a server" in refused.err


@pytest.mark.parametrize("login", ["pi@board", "pi@board:22"])
def test_a_login_without_its_scheme_gets_a_hint(cli, monkeypatch, login):
    for name in "PACKCALL_TRACKER", "TVM_TRACKER_HOST", "TVM_TRACKER_PORT":
        monkeypatch.delenv(name, raising=False)
    assert f"--on ssh://{login}" in cli("bench", "m.tflite", f"--on={login}", status=2).err


def test_a_login_that_a_tracker_does_not_know_as_a_key_gets_a_hint(cli, board):
    with rpc.Tracker(port=0) as tracker:
        options = "--on=pi@board", f"--tracker=127.0.0.1:{tracker.port}", "--max-wait=0"
        assert "--on ssh://pi@board" in cli.error("bench", "m.tflite", *options)
