"""A board's half of the tracker protocol, against a tracker that the test plays."""

import asyncio
import contextlib
import functools
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from packcall import rpc
from packcall.rpc._client._control import Control
from packcall.rpc._client._dialer import over_tcp
from packcall.rpc._server._occupancy import Occupancy
from packcall.rpc._server._registration import Registration, RegistrationConfig
from packcall.rpc._server._turns import Turn
from packcall.rpc._wire._codec import FROM_TRACKER, PREAMBLE, TO_TRACKER, Preamble, Role
from packcall.rpc._wire._lab_messages import Accepted, Facts, Reserve, Status, Unreserve
from packcall.rpc._wire._messages import Beat, Hello
from support.boards import within
from support.lab_peers import Peers

pytestmark = pytest.mark.one_binding

ANN, BOB = b"a" * 16, b"b" * 16


class PlayedTracker:
    def __init__(self, listener):
        self.address = listener.getsockname()
        self._listener = listener
        self._stream = None

    def accept(self, heartbeat_timeout=0):
        """Take the board's next connection, and return its `Register`."""
        self.hang_up()
        with self._listener.accept()[0] as sock:
            self._stream = sock.makefile("rwb")
        assert Preamble.unpack(self._stream.read(PREAMBLE.size)).role == Role.TRACKER
        self._stream.write(Preamble(Role.TRACKER, False).pack())
        return self.ask(Accepted(heartbeat_timeout))

    def ask(self, message):
        self._stream.write(FROM_TRACKER.encode(message))
        self._stream.flush()
        return self.hear()

    def hear(self):
        return TO_TRACKER.read(self._stream)

    def hang_up(self):
        if self._stream:
            self._stream.close()


@contextlib.contextmanager
def registered(**options):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        tracker = PlayedTracker(listener)
        register = pool.submit(tracker.accept)
        options = {"key": "coral", "name": "pi4-a", "cache_size": 0, **options}
        with rpc.Server(port=0, tracker_addr=tracker.address, **options) as server:
            yield tracker, server, register.result()
        tracker.hang_up()


@pytest.fixture
def played():
    with registered() as (tracker, server, _):
        yield tracker, server


def come(server, grant):
    """Present a grant, be welcomed, and leave."""
    control = Control(over_tcp("127.0.0.1", server.port, 10, None), Hello("ann", 0, 10, grant))
    control._socket.close()


def test_a_board_registers_with_its_facts():
    with registered() as (_, server, register):
        assert (register.key, register.name) == ("coral", "pi4-a")
        assert (register.host, register.port) == ("127.0.0.1", server.port)
        assert register.status.state == "free"
        assert register.facts.cores > 0
        assert "interpreter" in register.facts.engines


def test_a_reserved_board_admits_only_the_grant(played):
    tracker, server = played
    status = tracker.ask(Reserve(ANN, "ann", 60))
    assert (status.state, status.token, status.kept) == ("reserved", ANN, True)
    status = tracker.ask(Reserve(BOB, "bob", 60))
    assert (status.holder, status.token, status.kept) == ("ann", BOB, False)
    for wrong in b"", BOB:
        with pytest.raises(rpc.BoardBusyError, match="promised it to ann"):
            come(server, wrong)
    come(server, ANN)
    assert [tracker.hear().state for _ in range(2)] == ["busy", "free"]


def test_a_grant_that_is_not_used_expires(played):
    tracker, server = played
    assert tracker.ask(Reserve(ANN, "ann", 0.05)).kept
    assert tracker.hear().state == "free"
    come(server, b"")


def test_only_its_own_token_withdraws_a_reservation(played):
    tracker, _ = played
    tracker.ask(Reserve(ANN, "ann", 60))
    tracker._stream.write(FROM_TRACKER.encode(Unreserve(BOB)))
    assert tracker.ask(Beat()) == Beat()
    assert tracker.ask(Unreserve(ANN)).state == "free"


def test_a_tracker_cannot_take_a_board_from_its_holder(played):
    tracker, server = played
    with rpc.connect("127.0.0.1", server.port) as remote:
        assert tracker.hear().state == "busy"
        status = tracker.ask(Reserve(BOB, "bob", 60))
        assert (status.state, status.kept) == ("busy", False)
        assert tracker.accept().status.holder == status.holder
        assert remote.listdir() == []


def test_a_reservation_outlasts_the_trackers_connection(played):
    tracker, server = played
    tracker.ask(Reserve(ANN, "ann", 60))
    status = tracker.accept().status
    assert (status.state, status.holder, status.kept) == ("reserved", "ann", False)
    come(server, ANN)


def test_a_board_leaves_a_silent_tracker_and_calls_again(played):
    tracker, _ = played
    first = tracker.accept(heartbeat_timeout=0.1)
    with within(2), pytest.raises(EOFError):
        tracker.hear()
    assert tracker.accept().instance == first.instance


def config_on_loopback(tracker):
    return RegistrationConfig(tracker, "coral", "127.0.0.1", 9090, socket.AF_INET, False)


@pytest.mark.parametrize("turns", range(6))
def test_a_board_stops_though_its_tracker_hangs_up_at_that_moment(turns):
    async def stop_after_turns(tracker):
        registration = Registration(
            config_on_loopback(tracker.address), "a", None, Occupancy(Turn())
        )
        accepted = asyncio.get_running_loop().run_in_executor(None, tracker.accept, 60)
        await registration.start(Facts())
        await accepted
        tracker.hang_up()
        for _ in range(turns):
            await asyncio.sleep(0)
        await asyncio.wait_for(registration.stop(), 2)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(stop_after_turns(PlayedTracker(listener)))


STUCK_LOOK_UP = """
import socket, threading
from packcall import rpc

def never(*_, **__):
    asked.set()
    threading.Event().wait()

asked = threading.Event()
tracker = rpc.Tracker(port=0)
with rpc.Server(port=0, tracker_addr=("127.0.0.1", tracker.port), key="coral", cache_size=0):
    socket.getaddrinfo = never
    tracker.close()
    asked.wait()
"""


@pytest.mark.slow
def test_a_stuck_name_server_does_not_hold_up_exit():
    subprocess.run([sys.executable, "-c", STUCK_LOOK_UP], check=True, timeout=20)


def test_a_tracker_at_the_unspecified_address_is_on_this_machine():
    config = config_on_loopback(("0.0.0.0", 9190))
    assert config.why_unreachable("0.0.0.0") is None
    assert "could not reach it" in config.why_unreachable("192.0.2.1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("custom", "expected"),
    [("localhost", ("localhost", None)), ("::1", ("::1", None)), (" [::1]:7 ", ("::1", 7))],
)
def test_a_custom_address_is_what_the_tracker_hears(custom, expected):
    with registered(custom_addr=custom) as (_, server, register):
        assert (register.host, register.port) == (expected[0], expected[1] or server.port)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"key": ""}, ValueError, "not a key"),
        ({"key": "a:b"}, ValueError, "not a key"),
        ({"custom_addr": "0.0.0.0"}, ValueError, "must name this board"),
        ({"custom_addr": "localhost:0"}, ValueError, "HOST:PORT"),
        ({"tracker_addr": "a..b:9190"}, ValueError, "'a..b', is not a host name"),
        ({"tracker_addr": 9190}, TypeError, "tracker_addr is"),
    ],
)
def test_bad_arguments_are_refused(board, options, error, text):
    with pytest.raises(error, match=text):
        rpc.Server(port=0, **{"tracker_addr": ("127.0.0.1", board.port), "key": "k", **options})


def test_a_server_is_not_taken_for_a_tracker(board):
    with pytest.raises(rpc.ProtocolError, match="it is a server, not a tracker"):
        rpc.Server(port=0, tracker_addr=("127.0.0.1", board.port), key="coral")


@pytest.mark.slow
def test_credentials_that_differ_from_the_trackers_stop_the_server(credentials, tmp_path):
    rpc.keygen(other := tmp_path / "other.pem")
    with rpc.Tracker(port=0, credentials=credentials) as tracker:
        options = {"port": 0, "tracker_addr": ("127.0.0.1", tracker.port), "key": "coral"}
        with pytest.raises(rpc.AuthenticationError, match="it needs credentials"):
            rpc.Server(**options)
        with pytest.raises(rpc.AuthenticationError, match="other credentials"):
            rpc.Server(**options, credentials=other)


def test_port_end_takes_the_first_free_port(board):
    with rpc.Server(port=board.port, port_end=board.port + 50, cache_size=0) as server:
        assert board.port < server.port < board.port + 50
    with pytest.raises(rpc.RPCError, match="in use"):
        rpc.Server(port=board.port, port_end=board.port + 1)
    with pytest.raises(ValueError, match="must be above"):
        rpc.Server(port=board.port, port_end=board.port)


@pytest.mark.slow
def test_a_second_live_server_of_one_name_and_address_is_refused(caplog):
    with rpc.Tracker(port=0) as tracker:
        options = {"key": "k", "name": "pi", "custom_addr": "127.0.0.1:9", "cache_size": 0}
        start = functools.partial(
            rpc.Server, port=0, tracker_addr=("127.0.0.1", tracker.port), **options
        )
        lab = rpc.connect_tracker("127.0.0.1", tracker.port)
        with start() as first, rpc.connect("127.0.0.1", first.port):
            with pytest.raises(rpc.RPCError, match=r"registered as pi@127.0.0.1:9 .* \(--name\)"):
                start()
            assert [each.state for each in lab.summary().boards] == ["busy"]
            assert "not registered" not in caplog.text


@pytest.mark.slow
def test_a_restarted_board_replaces_its_entry_though_the_old_connection_never_closed():
    with rpc.Tracker(port=0) as tracker, Peers(tracker.port) as peers:
        peers.board("pi", "k", status=Status("busy"))  # It answers nothing from now on.
        options = {"key": "k", "name": "pi", "custom_addr": "127.0.0.1:9", "cache_size": 0}
        with rpc.Server(port=0, tracker_addr=("127.0.0.1", tracker.port), **options):
            boards = rpc.connect_tracker("127.0.0.1", tracker.port).summary().boards
            assert [each.state for each in boards] == ["free"]
