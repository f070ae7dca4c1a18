"""Who is let in: one client at a time, of this protocol, with the credentials if there are any."""

import contextlib
import getpass
import os
import random
import re
import shutil
import socket
import ssl
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import packcall
from packcall import rpc
from packcall.rpc import _service
from packcall.rpc._credentials import tls_context
from packcall.rpc._server import _supervisor
from packcall.rpc._tracker import _connections
from packcall.rpc._wire._codec import (
    CALLS,
    CONNECTION_NUMBER,
    CONTROL,
    HEADER,
    MAX_HANDSHAKES,
    PREAMBLE,
    VERSION,
    Preamble,
    Role,
)
from packcall.rpc._wire._handshake import opening
from packcall.rpc._wire._messages import Call, Ended, Hello
from support.boards import Board, eventually, within
from support.proxy import Proxy

OPENING = opening(Role.CONTROL, False).pack()
FIRST_CALL = CONNECTION_NUMBER.pack(99) + CALLS.encode(Call([], "listdir", [], 0))


def dial(board, data=b""):
    sock = socket.create_connection(("127.0.0.1", board.port), 20)
    sock.sendall(data)
    return sock


def read_to_end(sock):
    received = b""
    with sock, contextlib.suppress(ConnectionError, ssl.SSLError):
        while part := sock.recv(4096):
            received += part
    return received


@contextlib.contextmanager
def impostor(answer):
    """The address of a server that gives `answer` to a preamble, and hangs up."""

    def serve():
        with listener.accept()[0] as sock, contextlib.suppress(OSError):
            sock.recv(PREAMBLE.size)
            sock.sendall(answer)
            sock.shutdown(socket.SHUT_WR)
            while sock.recv(4096):  # Closing on unread data would reset the connection.
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()


def test_a_busy_board_says_who_holds_it(board, remote):
    with within(1), pytest.raises(rpc.BoardBusyError) as caught:
        board.connect()
    holder = f"{getpass.getuser()}@{socket.gethostname()} (pid {os.getpid()}) from 127.0.0.1"
    assert caught.match(rf"is busy: {re.escape(holder)} has held it for \d s")
    assert remote.listdir() == []


def test_a_client_that_waits_to_be_admitted_does_not_take_the_board_for_lost(monkeypatch):
    monkeypatch.setattr(_supervisor, "_CLEANUP_WAIT", 1)
    with rpc.Server(port=0, cache_size=0, imports="support.board_functions") as server:
        first = rpc.connect("127.0.0.1", server.port)
        fork_server = psutil.Process(first.get_function("board.getpid")()).parent()
        fork_server.suspend()
        try:
            del first
            with pytest.raises(rpc.BoardBusyError, match="still clearing up after"):
                rpc.connect("127.0.0.1", server.port, heartbeat_timeout=0.5)
        finally:
            fork_server.resume()
        rpc.connect("127.0.0.1", server.port).close()


def test_a_holders_name_cannot_drive_a_terminal(board):
    with dial(board, OPENING + CONTROL.encode(Hello("\x1b[2Jeve\n", 0, 0))) as holder:
        stream = holder.makefile("rb")
        stream.read(PREAMBLE.size)
        CONTROL.read(stream)
        stream.close()
        with pytest.raises(rpc.BoardBusyError, match=r"\\x1b\[2Jeve\\n from"):
            board.connect()
    assert "\x1b" not in board.log()


def test_of_clients_that_race_exactly_one_wins(board):
    with ThreadPoolExecutor(8) as pool:
        attempts = [pool.submit(board.connect) for _ in range(8)]
    (winner,) = (each.result() for each in attempts if not each.exception())
    winner.close()
    assert sum(isinstance(each.exception(), rpc.BoardBusyError) for each in attempts) == 7


GARBAGE = {
    "nothing": b"",
    "half a preamble": OPENING[:9],
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "noise": random.Random(0).randbytes(5000),
    "unknown role": Preamble(99, False).pack(),
    "unknown route": Preamble(Role.CALL, False, b"x" * 16).pack() + bytes(16),
    "huge frame": OPENING + HEADER.pack(2**32 - 1, 2**64 - 1),
    "empty frame": OPENING + HEADER.pack(0, 0),
    "unknown message": OPENING + HEADER.pack(11, 0) + b"\x81\xa4type\xa4Stop",
    "name not utf-8": OPENING + CONTROL.encode(Hello("ab", 0, 0)).replace(b"ab", b"\xff\xfe"),
    "negative time": OPENING + CONTROL.encode(Hello("", -1, 0)),
    "time not a number": OPENING + CONTROL.encode(Hello("", 0, float("nan"))),
}


@pytest.mark.parametrize("garbage", GARBAGE.values(), ids=GARBAGE)
def test_a_silent_or_garbage_connection_disturbs_nobody(either, garbage):
    board, options = either
    with dial(board, garbage), within(1), board.connect(**options) as remote:
        second = dial(board, garbage)
        if len(garbage) < PREAMBLE.size:
            second.shutdown(socket.SHUT_WR)
        assert len(read_to_end(second)) <= PREAMBLE.size
        assert remote.listdir() == []


def test_connections_that_wait_on_a_handshake_are_bounded(board):
    before = board.supervisor.num_fds()
    with contextlib.ExitStack() as cleanup:
        crowd = [cleanup.enter_context(dial(board)) for _ in range(MAX_HANDSHAKES + 100)]
        with board.connect() as remote:
            assert remote.listdir() == []
        assert read_to_end(crowd[0]) == b""
        assert board.supervisor.num_fds() <= before + MAX_HANDSHAKES + 5
    eventually(lambda: board.supervisor.num_fds() <= before + 5)


def test_connections_that_wait_on_a_workers_handshake_are_bounded(board, remote):
    threads = remote.get_function("board.active_count")
    before = threads()
    silent = Preamble(Role.CALL, False, remote._peer.control.welcome.route).pack()
    with contextlib.ExitStack() as cleanup:
        for _ in range(MAX_HANDSHAKES + 20):
            cleanup.enter_context(dial(board, silent))
            assert threads() <= before + MAX_HANDSHAKES
        eventually(lambda: threads() == before + MAX_HANDSHAKES)
    eventually(lambda: threads() == before)


def test_a_handshake_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(_service, "HANDSHAKE_TIMEOUT", 0.1)
    with rpc.Server(port=0, cache_size=0) as server, within(1):
        assert read_to_end(dial(server)) == b""
        assert read_to_end(dial(server, OPENING)) == OPENING


def test_another_protocol_version_is_told_both(board):
    newer = Preamble(Role.CONTROL, False, b"9.1.0\x1b", VERSION + 1).pack()
    assert Preamble.unpack(read_to_end(dial(board, newer))).version == VERSION
    with impostor(newer) as address, pytest.raises(rpc.ProtocolError) as caught:
        rpc.connect(*address)
    assert str(caught.value) == (
        f"127.0.0.1:{address[1]} runs packcall 9.1.0 (protocol {VERSION + 1}), and this client "
        f"packcall {packcall.__version__} (protocol {VERSION}). Upgrade packcall on this machine, "
        "or put this version there with `packcall deploy USER@127.0.0.1`."
    )


def test_a_waiter_hears_of_a_board_of_another_version_until_that_stops_calling(monkeypatch):
    heard = []

    def hear(status):
        heard.append(status.trouble)
        if status.trouble:
            monkeypatch.setattr(_connections, "_MISMATCH_SECS", 0)
        elif any(heard):
            raise InterruptedError
        else:
            read_to_end(dial(tracker, Preamble(Role.TRACKER, False, version=1).pack()))

    with rpc.Tracker(port=0, heartbeat_timeout=0.5) as tracker, pytest.raises(InterruptedError):
        rpc.connect_tracker("127.0.0.1", tracker.port).request("k", wait_for_key=True, on_wait=hear)
    assert "refused packcall 0.1.0 (protocol 1) on 127.0.0.1" in heard[-2]
    assert "`packcall deploy USER@127.0.0.1`" in heard[-2]


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n", rpc.ProtocolError, "began with b'SSH-2.0"),
        (b"", rpc.ConnectionLostError, "did not answer as a packcall server"),
        (OPENING + HEADER.pack(2**31, 0), rpc.ProtocolError, "the limits are 65,536"),
        (OPENING + CONTROL.encode(Ended("later", "it is too hot")), rpc.RPCError, "it is too hot"),
    ],
)
def test_something_else_on_the_port_is_named(answer, error, words):
    with impostor(answer) as address, pytest.raises((error, rpc.ConnectionLostError)) as caught:
        rpc.connect(*address)
    assert caught.type is error
    assert caught.match(words)


# ---- Credentials ---------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def other_credentials(tmp_path_factory):
    path = tmp_path_factory.mktemp("other") / "other.pem"
    rpc.keygen(path)
    return path


@pytest.mark.slow
def test_keygen_writes_a_private_file_and_never_overwrites_one(tmp_path):
    command = [sys.executable, "-m", "packcall", "keygen"]
    subprocess.run(command, cwd=tmp_path, check=True, umask=0, capture_output=True)
    path = tmp_path / "packcall.pem"
    written = path.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    again = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (again.returncode, len(again.stderr.splitlines())) == (1, 1)
    assert "packcall.pem" in again.stderr
    assert path.read_bytes() == written


def test_keygen_without_openssl_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rpc.RPCError, match="needs the `openssl` command"):
        rpc.keygen(tmp_path / "lab.pem")
    assert list(tmp_path.iterdir()) == []


def test_credentials_must_match_at_both_ends(board, secure_board, credentials, other_credentials):
    with pytest.raises(rpc.AuthenticationError, match="needs credentials"):
        secure_board.connect()
    with pytest.raises(rpc.AuthenticationError, match=r"other credentials than .*other.pem"):
        secure_board.connect(credentials=other_credentials)
    with pytest.raises(rpc.AuthenticationError, match="cannot prove who it is"):
        board.connect(credentials=credentials)


def test_credentials_may_come_from_the_environment(board, secure_board, credentials, monkeypatch):
    monkeypatch.setenv("PACKCALL_CREDENTIALS", str(credentials))
    secure_board.connect().close()
    with pytest.raises(rpc.AuthenticationError, match="unset PACKCALL_CREDENTIALS"):
        board.connect()


@pytest.mark.slow
def test_a_server_keeps_the_credentials_that_it_started_with(tmp_path, credentials):
    copy = shutil.copy(credentials, tmp_path / "lab.pem")
    with rpc.Server(port=0, credentials=copy) as server:
        os.remove(copy)
        rpc.keygen(copy)
        for _ in range(2):  # The first session's worker was started with the server.
            with rpc.connect("127.0.0.1", server.port, credentials=credentials) as remote:
                assert remote.listdir() == []


def test_unfit_credentials_are_refused(tmp_path, credentials):
    (tmp_path / "empty").touch()
    shutil.copyfile(credentials, tmp_path / "public")
    (tmp_path / "public").chmod(0o644)
    for name, words in ("absent", "No such file"), ("empty", "no key"), ("public", "chmod 600"):
        with pytest.raises(rpc.AuthenticationError, match=words):
            rpc.Server(port=0, credentials=tmp_path / name)


def test_a_stranger_gets_no_session_and_no_call(secure_board, credentials, other_credentials):
    def context(file):
        careless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
        if file:
            careless.load_cert_chain(file)
        return careless

    def attempt(preamble, tls, data):
        """Return the start of the answer, if there is one."""
        sock = dial(secure_board, preamble.pack())
        with contextlib.ExitStack() as cleanup, contextlib.suppress(ConnectionError, ssl.SSLError):
            cleanup.enter_context(sock)
            if preamble.role == Role.CONTROL:
                sock.recv(PREAMBLE.size)
            if tls:
                sock = cleanup.enter_context(tls.wrap_socket(sock))
            sock.sendall(data)
            if (answer := sock.recv(4096)) and answer[0] != TLS_ALERT:
                return answer

    ours = tls_context(str(credentials), server=False)
    hello, call = CONTROL.encode(Hello("", 0, 0)), FIRST_CALL
    with secure_board.connect(credentials=credentials) as remote:
        welcome = remote._peer.control.welcome
        control, line = Preamble(Role.CONTROL, True), Preamble(Role.CALL, True, welcome.route)
        assert b"busy" in attempt(control, ours, hello)
        assert attempt(line, ours, welcome.ticket + call)
        assert not attempt(line, ours, bytes(16) + call)
        for tls in None, context(None), context(other_credentials):
            assert not attempt(control, tls, hello)
            assert not attempt(line, tls, welcome.ticket + call)
        assert not attempt(line._replace(secure=False), None, welcome.ticket + call)
        assert remote.listdir() == []


TLS_ALERT = 21


def test_an_unknown_role_is_not_served_as_a_call(board, remote):
    welcome = remote._peer.control.welcome
    sock = dial(board, Preamble(99, False, welcome.route).pack() + welcome.ticket + FIRST_CALL)
    with contextlib.suppress(OSError):  # It may be reset already.
        sock.shutdown(socket.SHUT_WR)
    assert read_to_end(sock) == b""


def test_a_ticket_is_for_one_session(board):
    with board.connect() as first:
        old = first._peer.control.welcome
    with board.connect() as second:
        for route in old.route, second._peer.control.welcome.route:
            preamble = Preamble(Role.CALL, False, route).pack()
            assert read_to_end(dial(board, preamble + old.ticket + FIRST_CALL)) == b""


def test_with_credentials_the_network_sees_nothing(either):
    board, options = either
    with Proxy(board.port) as proxy, rpc.connect("127.0.0.1", proxy.port, **options) as remote:
        remote.get_function("board.echo")("a trade secret")
        private = b"a trade secret", b"pi4-a", remote._peer.control.welcome.ticket
    seen = b"".join(data for _, data in proxy.traffic)
    assert [each in seen for each in private] == [not options] * 3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_credentials_work_on_a_board_whose_clock_is_years_behind(tmp_path, credentials):
    in_the_past = ["faketime", "--exclude-monotonic", "2001-01-01"]
    with (
        Board(tmp_path, f"--credentials={credentials}", prefix=in_the_past) as board,
        board.connect(credentials=credentials) as remote,
    ):
        assert remote.listdir() == []
        assert board.log().startswith("2001-01-01")
