"""A login through ssh has a machine alone: it takes turns with servers, and with other logins."""

import contextlib
import multiprocessing
import os
import queue
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from packcall import rpc
from packcall.rpc._client._session import whoami
from packcall.rpc._client._ssh import INSTALL_DIR, Destination
from packcall.rpc._server._tunnel import ssh_session
from packcall.rpc._server._turns import LoginTurn, ServerTurn
from support.boards import Board, eventually, is_gone, signal_all, within
from support.lab import Lab
from support.sshd import Sshd, write_program
from support.users import ANN, as_user

pytestmark = pytest.mark.one_binding

PYTHON = shlex.quote(sys.executable)


@pytest.fixture
def locks(tmp_path, monkeypatch):
    """The folder of locks on a made-up machine, so that other tests' servers are not on it."""
    monkeypatch.setenv("PACKCALL_TEST_ROOT", str(tmp_path / "system"))
    (folder := tmp_path / "system" / "tmp").mkdir(parents=True)
    return folder


@pytest.fixture
def sshd(tmp_path, monkeypatch):
    """A machine with packcall deployed. The servers that a test starts are on it too."""
    with Sshd(tmp_path) as running:
        monkeypatch.setenv("PATH", running.environment["PATH"])
        monkeypatch.setenv("PACKCALL_TEST_ROOT", str(tmp_path / "system"))
        deploy(running, f'exec {PYTHON} -m packcall "$@"')
        yield running


def deploy(sshd, script):
    write_program(sshd.home / INSTALL_DIR / "current/bin/packcall", script)


def log_in(**options):
    return ssh_session(Destination.parse("board"), **options)


def processes_of(sshd, login=-1):
    return psutil.Process(sshd.connections[login].pid).children(recursive=True)


@contextlib.contextmanager
def waiting(open_session):
    """Give a future of the session once it is known to wait, and the status that said so."""
    statuses = queue.SimpleQueue()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(open_session, on_wait=statuses.put)
        while not (status := statuses.get(timeout=30)).holdings:
            pass
        yield future, status
    future.result().close()


@pytest.mark.slow
def test_a_login_waits_for_the_session_of_another_users_server(sshd, tmp_path):
    with Board(tmp_path, "--cache-size=0", prefix=as_user(ANN)) as board:
        log_in().close()  # So root makes the lock files, which the other user must share.
        with board.connect() as remote, waiting(log_in) as (login, status):
            assert str(status).startswith("Waiting for 'ssh://board': ")
            assert f"is held by {whoami()} from 127.0.0.1 for" in str(status)
            assert not any("_fork_server" in " ".join(p.cmdline()) for p in processes_of(sshd))
            assert (remote.listdir(), login.done()) == ([], False)
            remote.close()
            assert login.result().listdir() == []
            with pytest.raises(rpc.BoardBusyError, match=r"\) through ssh has held it for \d+ s"):
                board.connect()
        board.connect().close()


@pytest.mark.slow
def test_a_trackers_client_waits_for_a_login_and_a_queue_cannot_starve_the_next(sshd, tmp_path):
    with Lab(tmp_path) as lab:
        lab.add_board("pi4")

        def request(**options):
            return lab.connect().request("coral", **options)

        with log_in() as login, waiting(request) as (first, status):
            assert status.holdings[0].holder == f"{whoami()} through ssh"
            login.close()
            first.result()
            with waiting(request) as (second, _), waiting(log_in) as (next_login, _):
                first.result().close()
                assert (next_login.result().listdir(), second.done()) == ([], False)
                next_login.result().close()
        lab.await_free("pi4")
        with log_in():  # Nobody asks for the board, and the tracker still hears.
            eventually(lambda: lab.states() == {"pi4": "busy"})
        lab.await_free("pi4")


@pytest.mark.slow
def test_two_logins_take_turns_and_a_killed_one_leaves_no_lock(sshd):
    with log_in(), waiting(log_in) as (second, status):
        assert status.holdings[0].holder == f"{whoami()} through ssh"
        assert not second.done()
        (tunnel,) = (each for each in processes_of(sshd, 0) if "tunnel" in each.cmdline())
        socket = tunnel.cmdline()[-1]
        tunnel.kill()
        assert second.result().listdir() == []
    os.unlink(socket)
    os.rmdir(os.path.dirname(socket))


@pytest.mark.slow
def test_a_login_that_gives_up_leaves_the_line(sshd, tmp_path):
    def interrupt(_):
        signal.raise_signal(signal.SIGINT)

    with Board(tmp_path) as board:
        with board.connect():
            with within(10), pytest.raises(rpc.BoardBusyError, match=r"within 0.6 s.*is held by"):
                log_in(max_wait=0.6)
            with pytest.raises(KeyboardInterrupt):
                log_in(on_wait=interrupt)
        board.connect().close()
        log_in(max_wait=0).close()


@pytest.mark.slow
def test_a_killed_server_leaves_no_lock(sshd, tmp_path):
    with Board(tmp_path) as board, board.connect(), waiting(log_in) as (login, _):
        processes = board.processes()
        signal_all(processes[:1], signal.SIGKILL)
        assert login.result().listdir() == []
        eventually(lambda: all(map(is_gone, processes)))


@pytest.mark.slow
def test_a_client_that_freezes_while_it_waits_does_not_keep_the_machine(sshd, tmp_path):
    impatient = "from packcall.rpc._server import _tunnel as t; t._ARRIVAL_SECS = 0.1"
    deploy(sshd, f"exec {PYTHON} -c \"{impatient}; t.serve('$2')\"")

    def can_connect():
        with contextlib.suppress(rpc.BoardBusyError), board.connect():
            return True

    def freeze_once(status):
        if not frozen:
            frozen.append(status)
            remote.close()
            eventually(can_connect)

    frozen = []
    with Board(tmp_path) as board, board.connect() as remote, log_in(on_wait=freeze_once) as late:
        assert (late.listdir(), len(frozen)) == ([], 1)
        assert not can_connect()


def test_servers_share_a_machine_and_a_login_waits_for_the_last(locks):
    first, second, login = ServerTurn(), ServerTurn(), LoginTurn()
    assert (first.take("ann"), second.take("bob")) == (None, None)
    assert login.take("eve").holder == "bob"
    second.give_back()
    assert login.take("eve").holder == "another session"
    assert second.take("bob").holder == "eve through ssh"
    first.give_back()
    assert login.take("eve") is None
    login.give_back()
    assert second.take("bob") is None
    second.give_back()


def test_a_forked_child_does_not_keep_its_parents_turn(locks):
    server, login, forking = ServerTurn(), LoginTurn(), multiprocessing.get_context("fork")
    started, finished = forking.Event(), forking.Event()
    server.take("ann")
    child = forking.Process(target=lambda: (started.set(), finished.wait(30)))
    child.start()
    started.wait(30)
    server.give_back()
    assert login.take("bob") is None
    finished.set()
    child.join()
    login.give_back()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_a_locks_place_is_not_written_through(locks, tmp_path, link, caplog):
    (precious := tmp_path / "precious").write_text("kept")
    link(precious, locks / "packcall-servers")
    assert ServerTurn().take("ann") is None
    eventually(lambda: "packcall-servers cannot be locked" in caplog.text)
    with pytest.raises(rpc.RPCError, match="cannot take turns"):
        (login := LoginTurn()).take("bob")
    login.give_back()
    assert precious.read_text() == "kept"
