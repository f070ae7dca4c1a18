"""The tracker's port, with scripted peers that can misbehave in ways that ours do not."""

import contextlib
import json
import logging
import random
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from packcall import rpc
from packcall.rpc._tracker import _tracker
from packcall.rpc._tracker._connections import Connections, Timeouts
from packcall.rpc._wire._codec import HEADER, TO_TRACKER, Preamble, Role
from packcall.rpc._wire._lab_messages import (
    Accepted,
    Facts,
    Grant,
    NoBoard,
    Query,
    Request,
    Reserve,
    Status,
    Summary,
    Unreserve,
    Waiting,
)
from packcall.rpc._wire._messages import Beat, Ended
from support.boards import eventually, within
from support.lab_peers import FREE, OPENING, Peers, agreement, entry

pytestmark = pytest.mark.one_binding

BUSY = Status("busy", "bob", 5)


@pytest.fixture
def start(caplog):
    """Start a tracker, and return its peers. Nothing may go wrong inside it."""
    with contextlib.ExitStack() as cleanup:

        def start(**options):
            tracker = cleanup.enter_context(rpc.Tracker(port=0, **{"grace": 0, **options}))
            peers = cleanup.enter_context(Peers(tracker.port))
            peers.tracker = tracker
            return peers

        yield start
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@pytest.fixture
def peers(start):
    return start()


@contextlib.contextmanager
def command(*options, ulimit=""):
    shell = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh"] if ulimit else []
    arguments = [*shell, sys.executable, "-m", "packcall", "tracker", "--port=0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*arguments, *options], text=True, **pipes) as child:
        try:
            with Peers(json.loads(child.stdout.readline())["port"]) as peers:
                yield child, peers
        finally:
            child.kill()


def summary(peers):
    with contextlib.closing(peers.open(Query())) as peer:
        return peer.expect(Summary)


def assert_it_serves(peers):
    board, waiter = peers.board("sound", "sound"), peers.waiter(key="sound")
    assert board.agree().token == waiter.expect(Grant, [Waiting]).token


def test_a_grant(start):
    peers = start(grant_timeout=7, heartbeat_timeout=30)
    board, ann = peers.board("a", port=9091), peers.waiter("ann\x1b")
    assert board.accepted == ann.accepted == Accepted(30)
    reserve = board.agree()
    assert (reserve.holder, reserve.secs) == (r"ann\x1b from 127.0.0.1", 7)
    assert ann.expect(Grant, [Waiting]) == Grant("a", "127.0.0.1", 9091, reserve.token)
    assert summary(peers).boards[0].state == "reserved"


def test_a_board_beside_the_tracker_is_at_the_address_that_the_client_used(peers):
    board, ann = peers.board("a", host=None), peers.waiter()
    board.agree()
    assert ann.expect(Grant, [Waiting]).host == summary(peers).boards[0].host == "127.0.0.1"


@pytest.mark.parametrize(
    ("host", "warned"), [("127.0.0.1", True), ("localhost", True), ("pi.lab", False), (None, False)]
)
def test_a_board_on_loopback_is_warned_by_a_tracker_that_is_not(start, monkeypatch, host, warned):
    with monkeypatch.context() as patch:
        patch.setattr(_tracker, "is_loopback", lambda _: False)
        peers = start()
    assert ("--host" in peers.board("a", host=host).accepted.warning) == warned


def test_a_waiter_hears_its_place_at_once_and_then_with_the_beat(peers):
    peers.board("a", status=BUSY)
    ann, bob = peers.waiter("ann"), peers.waiter("bob")
    waiting = bob.read()
    assert (waiting.place, waiting.boards, waiting.holdings[0].holder) == (2, 1, "bob")
    assert waiting.holdings[0].held_secs >= 5
    ann.close()
    assert bob.expect(Waiting).place == 1


@pytest.mark.parametrize(
    ("heartbeat", "callers", "interval"),
    [(10, 500, 1), (10, 1000, 2), (10, 8000, 2.5), (1, 9, 0.2)],
)
def test_beats_slow_down_in_a_large_lab(heartbeat, callers, interval):
    connections = Connections(Timeouts(heartbeat, 10, 0))
    connections.boards.update(range(callers))
    assert connections.interval() == interval


def test_one_for_whom_a_board_is_being_asked_is_not_told_that_it_waits(start):
    peers = start(heartbeat_timeout=3)
    _, ann = peers.board("slow"), peers.waiter()
    assert ann.read() == Beat()


def test_a_waiter_that_hangs_up_gives_back_its_reservation(peers):
    board, ann = peers.board("a"), peers.waiter()
    token = board.expect(Reserve).token
    ann.close()
    assert board.expect(Unreserve).token == token
    assert summary(peers).waiters == []


def test_an_unknown_key_is_refused_once_the_grace_is_over(start):
    began = time.monotonic()
    peers = start(grace=0.5)
    ann = peers.waiter(key="carol")
    peers.board("a")
    assert ann.expect(NoBoard, [Waiting]) == NoBoard(["coral"])
    assert time.monotonic() - began >= 0.5
    assert peers.waiter(key="carol").read() == NoBoard(["coral"])


def test_the_grace_begins_again_after_a_freeze():
    with command("--heartbeat-timeout=1", "--grace=1") as (child, peers):
        peers.waiter(key="carol").expect(NoBoard, [Waiting])
        ann = peers.open()
        child.send_signal(signal.SIGSTOP)
        time.sleep(0.8)  # The length of the freeze is what is tested.
        ann.send(Request("coral", "ann"))
        child.send_signal(signal.SIGCONT)
        ann.expect(Waiting, [Accepted])
        peers.board("a").agree()
        ann.expect(Grant, [Waiting])
        peers.waiter(key="carol").expect(NoBoard, [Waiting])


def test_the_silent_are_dropped_and_those_that_answer_are_not(start):
    peers = start(heartbeat_timeout=1)
    alive = peers.board("alive", status=BUSY)
    with within(2):
        peers.board("frozen", status=BUSY), peers.waiter()
        while len((now := summary(peers)).boards) > 1 or now.waiters:
            alive.expect(Beat)
            alive.send(Beat())
    assert [each.name for each in now.boards] == ["alive"]


def test_a_frozen_board_does_not_hold_up_a_waiter_for_the_whole_heartbeat_time(start):
    peers = start(heartbeat_timeout=60)
    frozen, ann = peers.board("frozen"), peers.waiter()
    token = frozen.expect(Reserve).token
    peers.board("sound").agree()
    assert ann.expect(Grant, [Waiting]).board == "sound"

    frozen.expect(Unreserve)
    frozen.send(agreement(token))
    frozen.send(FREE)
    peers.waiter()
    frozen.agree()


def test_a_board_that_beats_but_ignores_a_reservation_is_dropped(start):
    peers = start(heartbeat_timeout=1)
    board, ann = peers.board("deaf"), peers.waiter()
    with pytest.raises(ConnectionError):
        eventually(lambda: ann.send(Beat()) or board.send(Beat()))
    assert not summary(peers).boards
    assert summary(peers).waiters


def test_a_client_that_stays_after_its_answer_is_dropped(start):
    ann = start(heartbeat_timeout=0.3).waiter(key="unknown")
    with pytest.raises(ConnectionError):
        eventually(lambda: ann.send(Beat()))


def test_a_waiter_that_never_reads_is_dropped(start, caplog, monkeypatch):
    def tune(sock):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)

    monkeypatch.setattr("packcall.rpc._service.tune", tune)
    caplog.set_level(logging.INFO)
    peers = start(heartbeat_timeout=0.5)
    boards = [peers.board(f"b{n}", status=BUSY) for n in range(8)]
    ann = peers.waiter()

    def make_news():
        for board in boards:
            board.send(Status("busy", "\N{GOAT}" * 512, time.monotonic()))
        ann.send(Beat())

    with pytest.raises(ConnectionError):
        eventually(make_news)
    eventually(lambda: "it does not read what it is sent" in caplog.text)


def test_a_query_that_is_never_read_delays_nobody(peers):
    for n in range(100):
        peers.board(f"b{n}", facts=Facts(tpus=["x" * 256] * 200))
    peers.open(Query())
    with within(5):
        assert_it_serves(peers)


def test_a_summary_that_is_too_large_says_so(peers):
    for n in range(280):
        peers.board(f"b{n}", facts=Facts(tpus=["x" * 256] * 250))
    assert "too large" in peers.open(Query()).expect(Ended).detail


def test_a_second_registration_ends_the_first(peers):
    old, _ = peers.board("a", instance=b"1"), peers.board("a", instance=b"1")
    assert "same name and address" in old.expect(Ended).detail
    old.await_hang_up()
    assert len(summary(peers).boards) == 1


GARBAGE = {
    "too long": HEADER.pack(1 << 20, 0),
    "payload": HEADER.pack(0, 1),
    "not msgpack": HEADER.pack(3, 0) + b"\xc1\xc1\xc1",
    "bad port": TO_TRACKER.encode(entry("a", port=0)),
    "long name": TO_TRACKER.encode(entry("a" * 257)),
    "many versions": TO_TRACKER.encode(
        entry("a", facts=Facts(versions={str(n): "1" for n in range(65)}))
    ),
    "NaN": TO_TRACKER.encode(Request("coral", "ann", waited_secs=float("nan"))),
    "the tracker's own": TO_TRACKER.encode(Accepted(1)),
}


@pytest.mark.parametrize("data", GARBAGE.values(), ids=GARBAGE)
def test_garbage_ends_only_its_own_connection(peers, data):
    for peer in peers.open(), peers.board("a"), peers.waiter(key="pi", wait_for_key=True):
        peer.sock.sendall(data)
        assert peer.expect(Ended, [Waiting]).cause == "garbled"
    assert summary(peers) == Summary([], [])
    assert_it_serves(peers)


def test_a_message_out_of_turn_is_refused(peers):
    ann = peers.waiter(key="pi", wait_for_key=True)
    for peer, message in (peers.open(), FREE), (peers.board("a"), entry("b")), (ann, FREE):
        peer.send(message)
        assert type(message).__name__ in peer.expect(Ended, [Waiting]).detail


def test_damaged_conversations_leave_nothing_behind(start):
    peers = start(insecure=True)  # Otherwise, a caller that has already hung up is not heard.
    rng = random.Random(6)
    talks = [entry("a"), BUSY, FREE], [Request("coral", "ann", avoid=["a"]), Beat()], [Query()]
    descriptors = psutil.Process().num_fds()
    for _ in range(300):
        data = bytearray(OPENING + b"".join(map(TO_TRACKER.encode, rng.choice(talks))))
        data[rng.randrange(len(data))] = rng.randrange(256)
        with socket.create_connection(("127.0.0.1", peers.port)) as sock:
            sock.sendall(data[: rng.choice([None, rng.randrange(len(data))])])
    eventually(lambda: not (summary(peers).boards or summary(peers).waiters))
    eventually(lambda: psutil.Process().num_fds() <= descriptors)
    assert_it_serves(peers)


@pytest.mark.parametrize(
    "opening",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        Preamble(Role.CALL, False).pack(),
        Preamble(Role.TRACKER, False, version=99).pack(),
    ],
    ids=["http", "call", "version"],
)
def test_a_stranger_is_hung_up_on(peers, opening):
    with socket.create_connection(("127.0.0.1", peers.port), timeout=5) as sock:
        sock.sendall(opening)
        with contextlib.suppress(ConnectionResetError):
            while sock.recv(100):
                pass


@pytest.mark.parametrize("kind", ["boards", "waiters"])
def test_beyond_its_limit_it_refuses_and_says_why(peers, monkeypatch, kind):
    def first(name):
        return entry(name) if kind == "boards" else Request("pi", name, wait_for_key=True)

    monkeypatch.setattr(_tracker, f"MAX_{kind.upper()}", 1)
    (one := peers.open(first("one"))).expect(Accepted)
    refusal = Ended("busy", f"the tracker has 1 {kind}, which is its limit")
    assert peers.open(first("two")).read() == refusal
    one.close()
    eventually(lambda: isinstance(peers.open(first("three")).read(), Accepted))


@pytest.mark.slow
def test_with_few_descriptors_waiters_and_idlers_leave_room_for_a_board():
    with command("--silent", ulimit="-n 64") as (child, peers):
        request, waiters = Request("coral", "ann", wait_for_key=True), []
        while isinstance(answer := (peer := peers.open(request)).read(), Accepted):
            waiters.append(peer)
        assert "ulimit -n" in answer.detail
        for _ in range(100):
            peers.open()
        peers.board("a").agree()
        waiters[0].expect(Grant, [Waiting])
        child.terminate()
        assert "Too many open files" not in child.stderr.read()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_raises_its_limit_logs_and_stops_cleanly(stop):
    with command(ulimit="-Sn 64") as (child, peers):
        boards = [peers.board(f"b{n}\n") for n in range(100)]
        child.send_signal(stop)
        out, log = child.communicate()
        assert (child.returncode, out) == (0, "")
        assert r"board b99\n (key coral) joined, at 127.0.0.1:9" in log
        assert "Traceback" not in log
        assert boards[0].expect(Ended).cause == "stopped"


def test_closing_gives_back_every_descriptor_and_the_port():
    descriptors = psutil.Process().num_fds()
    with rpc.Tracker(port=0) as tracker, Peers(tracker.port) as peers:
        everyone = peers.board("a", status=BUSY), peers.waiter(), peers.open()
        tracker.close()
        tracker.wait()
        assert everyone[1].expect(Ended, [Waiting]).cause == "stopped"
        for peer in everyone:
            peer.await_hang_up()
    assert psutil.Process().num_fds() <= descriptors
    rpc.Tracker(port=tracker.port).close()


def test_a_port_that_is_taken(peers):
    with pytest.raises(rpc.RPCError, match="Choose another port"):
        rpc.Tracker(port=peers.port)
    with rpc.Tracker(port=peers.port, port_end=min(peers.port + 50, 65535)) as second:
        assert second.port > peers.port


def test_credentials(start, credentials, tmp_path):
    port = start(credentials=credentials).port
    rpc.keygen(other := tmp_path / "other.pem")
    for wrong in None, other:
        with pytest.raises(rpc.AuthenticationError):
            rpc.connect_tracker("127.0.0.1", port, credentials=wrong).summary()
    assert rpc.connect_tracker("127.0.0.1", port, credentials=credentials).summary().boards == []


def test_it_wants_credentials_beyond_loopback(monkeypatch):
    monkeypatch.setattr("packcall.rpc._service.is_loopback", lambda _: False)
    with pytest.raises(ValueError, match=r"pose as a board.*--credentials"):
        rpc.Tracker(port=0)
    rpc.Tracker(port=0, insecure=True).close()


@pytest.mark.parametrize("name", ["heartbeat_timeout", "grant_timeout", "grace"])
def test_bad_times_are_named(name):
    for value in -1, float("nan"), float("inf"), *([0] if name != "grace" else []):
        with pytest.raises(ValueError, match=name) as refused:
            rpc.Tracker(port=0, **{name: value})
        assert "no limit" not in str(refused.value)
    with pytest.raises(TypeError, match=name):
        rpc.Tracker(port=0, **{name: "10"})
