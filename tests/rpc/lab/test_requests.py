"""A lab as its user sees it: a real tracker, real boards, and real clients to kill."""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar

import numpy as np
import psutil
import pytest

import packcall
from modelgen import tiny
from packcall import rpc
from packcall.rpc import request_remote
from packcall.runtime import tflite
from support.boards import eventually, within
from support.lab import Lab
from support.proxy import Proxy

pytestmark = pytest.mark.one_binding

HEARTBEAT, GRANT = 1.0, 0.5
QUICK = f"--heartbeat-timeout={HEARTBEAT}", f"--grant-timeout={GRANT}"
KEYS = {"solo": "pi", "coral-a": "coral", "coral-b": "coral"}


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), *QUICK, "--grace=0") as running:
        with ThreadPoolExecutor() as pool:
            list(pool.map(running.add_board, KEYS, KEYS.values()))
        yield running
    assert "Traceback" not in running.log()


@pytest.fixture
def lab(shared_lab):
    """That each test finds the boards free and the queue empty is itself a check."""
    shared_lab.start()
    shared_lab.thaw()
    shared_lab.await_free(*KEYS)
    shared_lab.await_waiters(0)
    yield shared_lab
    while Asking.all:  # So that one failure does not leave the boards held for the next test.
        Asking.all.pop().future.add_done_callback(lambda f: f.exception() or f.result().close())


@pytest.fixture
def tracker(lab):
    return lab.connect()


@pytest.fixture
def held(tracker):
    """The session that has the only "pi"."""
    with tracker.request("pi") as session:
        yield session


class Asking:
    """A request on another thread."""

    all: ClassVar = []

    def __init__(self, tracker, *args, **options):
        self._statuses = queue.SimpleQueue()
        self.future = Future()
        self.all.append(self)
        options = {"timeout": 30, "on_wait": self._statuses.put, **options}
        threading.Thread(target=self._ask, args=(tracker, args, options), daemon=True).start()

    def _ask(self, tracker, args, options):
        try:
            self.future.set_result(tracker.request(*args, **options))
        except Exception as error:
            self.future.set_exception(error)

    def until(self, condition):
        while not condition(status := self._statuses.get(timeout=20)):
            pass
        return status

    def at(self, place):
        return self.until(lambda status: status.place == place and not status.tracker_away)

    def session(self):
        return self.future.result(20)


@pytest.fixture
def user(lab):
    """Run a script that has `tracker` in a process of its own."""
    prelude = "import os, sys\nfrom packcall import rpc\ntracker = rpc.connect_tracker()\n"
    with contextlib.ExitStack() as cleanup:

        def start(script):
            child = subprocess.Popen(
                [sys.executable, "-u", "-c", prelude + textwrap.dedent(script)],
                env={**os.environ, "PACKCALL_TRACKER": lab.address},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            cleanup.enter_context(child)
            cleanup.callback(child.kill)
            return child

        yield start


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def join_queue(lab, place):
    """A place that is regained is only as exact as a message is quick, so leave a gap."""
    eventually(lambda: all(each.waited_secs > 0.15 for each in lab.summary().waiters))
    asking = Asking(lab.connect(), "pi")
    asking.at(place)
    return asking


def works(session):
    return session.get_function("board.echo")(7) == 7


def no_request_runs():
    return all(thread.name != "packcall-request" for thread in threading.enumerate())


# Asking


def test_the_well_known_script(lab):
    host, port = "127.0.0.1", lab.port
    model_bytes, data = tiny.affine(), np.ones((1, 4), "float32")

    remote = request_remote("coral", host, port, timeout=60)
    dev = remote.cpu(0)
    runtime = tflite.create(model_bytes, dev, runtime_target="cpu")
    runtime.set_input(0, packcall.tensor(data, dev))
    results = runtime.module.time_evaluator("invoke", dev, number=10, repeat=3)().results

    assert len(results) == 3
    assert min(results) > 0
    del remote, dev, runtime  # The script never closes its session.
    lab.await_free("coral-a", "coral-b")


def test_the_timeout_of_request_remote_is_the_sessions(lab):
    remote = request_remote("pi", "127.0.0.1", lab.port, timeout=0.2)
    with pytest.raises(rpc.SessionTimeoutError):
        remote.get_function("board.hang")()


def test_the_summary_has_each_boards_facts_and_holder(tracker, held):
    eventually(lambda: any(board.state == "busy" for board in tracker.summary().boards))
    boards = {board.name: board for board in tracker.summary().boards}
    assert {name: board.key for name, board in boards.items()} == KEYS
    solo = boards[held.board_name]
    assert f"pid {os.getpid()}" in solo.holder
    assert solo.facts.machine == os.uname().machine
    assert solo.facts.cores > 0
    assert solo.facts.engines
    assert solo.facts.versions == held.get_function("packcall.board_facts")()["versions"]


def test_a_request_may_name_a_board_or_avoid_one(tracker):
    for name, other in ("coral-a", "coral-b"), ("coral-b", "coral-a"):
        for options in {"board": name}, {"avoid": [other]}, {"avoid": other}:
            with tracker.request("coral", **options) as session:
                assert session.board_name == name
    with tracker.request("pi", avoid=["solo"]) as session:
        assert session.board_name == "solo"


def test_the_queue_is_by_priority_and_then_arrival(tracker, held):
    first = Asking(tracker, "pi")
    first.at(1)
    second = Asking(tracker, "pi")
    second.at(2)
    urgent = Asking(tracker, "pi", priority=5)
    urgent.at(1)
    second.at(3)
    held.close()
    for asking in urgent, first, second:
        asking.session().close()


def test_a_waiter_sees_its_place_and_the_holders_each_second(tracker, held):
    asking = Asking(tracker, "pi")
    status = asking.until(lambda status: status.holdings)
    assert (status.place, status.boards, status.tracker_away) == (1, 1, False)
    assert str(status).startswith("Waiting for 'pi': number 1 in the queue; solo is held by ")
    assert f"pid {os.getpid()}" in str(status)
    with within(2):
        assert asking.at(1).holdings[0].held_secs > status.holdings[0].held_secs
    held.close()
    asking.session().close()


def test_threads_never_share_a_board(tracker):
    taken = {"coral-a": threading.Lock(), "coral-b": threading.Lock()}

    def use(_):
        with tracker.request("coral", timeout=30) as session:
            assert taken[session.board_name].acquire(blocking=False)
            assert works(session)
            taken[session.board_name].release()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(24)))


def test_a_tracker_session_pickles(tracker):
    with pickle.loads(pickle.dumps(tracker)) as copy, copy.request("pi") as session:
        assert works(session)


def test_an_unknown_key_or_board_is_refused_at_once_with_those_that_exist(tracker):
    with within(1):
        with pytest.raises(rpc.NoBoardError, match=r"key 'corral'.* 'coral', 'pi'.*wait_for_key"):
            tracker.request("corral")
        with pytest.raises(rpc.NoBoardError, match=r"named 'solo'.* 'coral-a', 'coral-b'"):
            tracker.request("coral", board="solo")


@pytest.mark.slow
def test_a_request_may_wait_for_its_key(lab, tracker):
    asking = Asking(tracker, "new", wait_for_key=True)
    assert "no such board is registered yet" in str(asking.at(1))
    with rpc.Server(port=0, key="new", name="n", tracker_addr=("127.0.0.1", lab.port)):
        assert asking.session().board_name == "n"


@pytest.mark.slow
def test_a_board_may_start_first_and_a_new_tracker_allows_it_time(tmp_path):
    with Lab(tmp_path, "--grace=30") as lab:
        lab.kill()
        board = lab.add_board("early", wait=False)
        with frozen(board.supervisor):
            lab.start()
            asking = Asking(lab.connect(), "coral")
            assert asking.at(1).boards == 0
        assert works(asking.session())


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"key": ""}, ValueError, "not a key"),
        ({"key": None}, TypeError, "a key is a str"),
        ({"priority": 1.5}, TypeError, "priority"),
        ({"priority": 2**31}, ValueError, "priority"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": "3"}, TypeError, "timeout"),
        ({"session_timeout": -1}, ValueError, "session_timeout"),
        ({"board": "\ud800"}, ValueError, "board"),
        ({"avoid": [1]}, TypeError, "avoid"),
        ({"avoid": list(map(str, range(200)))}, ValueError, "avoid"),
        ({"on_wait": 1}, TypeError, "on_wait"),
    ],
)
def test_a_wrong_argument_is_named(tracker, options, kind, words):
    with pytest.raises(kind, match=words):
        tracker.request(**{"key": "pi", **options})


# Giving up


def test_timeout_bounds_the_wait_and_says_who_has_the_board(tracker, held):
    started = time.monotonic()
    with pytest.raises(rpc.NoBoardError, match=r"within 0.3 s.*number 1.*solo is held by"):
        tracker.request("pi", timeout=0.3)
    assert 0.3 <= time.monotonic() - started < 1


def test_a_timeout_of_zero_takes_only_a_free_board(tracker):
    tracker.request("pi").close()
    with tracker.request("pi", timeout=0), within(1), pytest.raises(rpc.NoBoardError):
        tracker.request("pi", timeout=0)


def test_timeout_bounds_the_wait_on_a_frozen_or_dead_tracker(lab, tracker):
    for fail, words in (lab.freeze, "no answer yet"), (lab.kill, "the tracker is away"):
        fail()
        with within(1), pytest.raises(rpc.NoBoardError, match=words):
            tracker.request("pi", timeout=0.3)
        eventually(no_request_runs, within=1)


def test_timeout_bounds_a_slow_look_up(tracker, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: answered.wait() and [])
    with within(1), pytest.raises(rpc.NoBoardError):
        tracker.request("pi", timeout=0.1)
    answered.set()
    eventually(no_request_runs)


def test_an_exception_from_on_wait_gives_up_even_a_board_that_came_meanwhile(lab, tracker, held):
    def change_of_mind(_):
        held.close()
        eventually(no_request_runs)
        raise LookupError("enough")

    with pytest.raises(LookupError, match="enough") as kept:
        tracker.request("pi", on_wait=change_of_mind)
    with lab.boards["solo"].connect():
        assert kept.traceback  # Its frames do not hold the board.


def test_a_slow_on_wait_misses_no_heartbeat(lab, tracker, held):
    def dawdle(_):
        time.sleep(1.5 * HEARTBEAT)
        assert len(lab.summary().waiters) == 1
        held.close()
        eventually(no_request_runs)

    tracker.request("pi", on_wait=dawdle).close()


def test_ctrl_c_leaves_the_queue_though_the_process_lives(lab, held, user):
    child = user("""
        try:
            tracker.request("pi", on_wait=print)
        except KeyboardInterrupt as kept:
            print("interrupted")
            input()
    """)
    assert "number 1" in child.stdout.readline()
    child.send_signal(signal.SIGINT)
    assert "interrupted\n" in iter(child.stdout.readline, "")
    lab.await_waiters(0)
    held.close()
    lab.boards["solo"].connect().close()


# Clients that fail


@pytest.mark.slow
def test_a_waiter_that_dies_leaves_the_queue_though_its_forked_child_lives(tmp_path, user):
    with Lab(tmp_path, "--heartbeat-timeout=600") as patient:
        child = user(f"""
            def fork(status):
                if os.fork() == 0:
                    sys.stdin.read()
                    os._exit(0)
                print("forked")
            tracker = rpc.connect_tracker("127.0.0.1", {patient.port})
            tracker.request("pi", wait_for_key=True, on_wait=fork)
        """)
        assert child.stdout.readline() == "forked\n"
        patient.await_waiters(1)
        child.kill()
        patient.await_waiters(0)


@pytest.mark.slow
def test_a_frozen_waiter_is_dropped_and_comes_back_to_its_place(lab, held, user):
    child = user("print(tracker.request('pi').board_name)")
    lab.await_waiters(1)
    later = join_queue(lab, 2)
    with frozen(psutil.Process(child.pid)):
        later.at(1)
    later.at(2)
    held.close()
    assert child.stdout.readline() == "solo\n"
    later.session().close()


def test_a_lease_ends_with_its_holder(tracker, user):
    child = user("tracker.request('pi').get_function('board.hang')(lambda: print('held'))")
    assert child.stdout.readline() == "held\n"
    asking = Asking(tracker, "pi")
    asking.at(1)
    child.kill()
    with within(2), asking.session() as session:
        assert works(session)


# Grants that fail


@pytest.fixture
def before_claim(monkeypatch):
    """Functions to run, one for each grant, between the grant and its use."""
    steps, claim = [], rpc._client._waiter.Waiter._claim

    def delayed(waiter, grant):
        if steps:
            steps.pop(0)()
        return claim(waiter, grant)

    monkeypatch.setattr(rpc._client._waiter.Waiter, "_claim", delayed)
    return steps


def test_an_unused_grant_expires_and_its_owner_keeps_its_place(lab, held, before_claim):
    slow, second, third = (join_queue(lab, place) for place in (1, 2, 3))
    before_claim.append(second.session)
    held.close()
    with second.session():
        lab.await_waiters(2)
    slow.session().close()
    third.session().close()


def test_a_granted_board_that_froze_is_replaced(lab, before_claim):
    tracker = lab.connect(heartbeat_timeout=0.5)
    with contextlib.ExitStack() as cleanup:
        other = tracker.request("coral", board="coral-b")
        before_claim.append(lambda: cleanup.enter_context(frozen(lab.boards["coral-a"].supervisor)))
        asking = Asking(tracker, "coral")
        assert "coral-a was granted but failed" in str(asking.until(lambda status: status.trouble))
        other.close()
        with asking.session() as session:
            assert session.board_name == "coral-b"


def test_timeout_bounds_the_wait_on_a_granted_board_that_froze(lab, tracker, before_claim):
    with contextlib.ExitStack() as cleanup:
        before_claim.append(lambda: cleanup.enter_context(frozen(lab.boards["solo"].supervisor)))
        with within(1), pytest.raises(rpc.NoBoardError) as kept:
            tracker.request("pi", timeout=0.3)
    eventually(no_request_runs)
    lab.await_free("solo")
    assert kept.traceback


@pytest.mark.slow
def test_a_request_outlasts_the_death_of_its_only_board(lab, tracker, before_claim):
    board = lab.add_board("mortal", "mortal")
    before_claim.append(board.supervisor.kill)
    asking = Asking(tracker, "mortal")
    asking.until(lambda status: status.place and not status.boards)
    with lab.add_board("mortal", "mortal"), asking.session() as session:
        assert works(session)


def test_a_frozen_board_leaves_the_free_list_and_comes_back(lab, tracker):
    with frozen(lab.boards["coral-a"].supervisor):
        eventually(lambda: "coral-a" not in lab.states(), within=HEARTBEAT + 1)
        with tracker.request("coral") as session:
            assert session.board_name == "coral-b"
    lab.await_free("coral-a")


@pytest.mark.slow
def test_an_unreachable_board_is_named_or_else_passed_over(lab, tracker, closed_port):
    where = f"127.0.0.1:{closed_port}"
    with lab.add_board("hidden", "pi", f"--custom-addr={where}"):
        words = rf"granted hidden 3 times.*cannot reach {where}.*--custom-addr"
        with pytest.raises(rpc.ConnectionLostError, match=words):
            tracker.request("pi", board="hidden")
        with tracker.request("pi", board="solo"):
            asking = Asking(tracker, "pi")
            asking.until(lambda status: "hidden was granted but failed" in status.trouble)
        with asking.session() as session:
            assert session.board_name == "solo"


@pytest.mark.slow
def test_an_address_that_leads_to_another_board_is_not_used(lab, tracker):
    where = f"127.0.0.1:{lab.boards['solo'].port}"
    astray = lab.add_board("astray", "astray", f"--custom-addr={where}")
    with (
        astray,
        pytest.raises(rpc.ConnectionLostError, match=r"another board, solo.*--custom-addr"),
    ):
        tracker.request("astray")


@pytest.mark.slow
def test_namesakes_are_told_apart(lab, tracker):
    one, two = lab.add_boards("twin", "twin", key="twins")
    with one, two:
        with tracker.request("twins") as session:
            name = session.board_name
        assert name in {f"twin@127.0.0.1:{board.port}" for board in (one, two)}
        with tracker.request("twins", avoid=[name]) as session:
            assert session.board_name != name


# Trackers that fail


@pytest.mark.slow
@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("freeze", "thaw")])
def test_an_outage_disturbs_no_session_and_no_place(lab, tracker, held, fail, recover):
    waiters = [join_queue(lab, place) for place in (1, 2, 3)]
    getattr(lab, fail)()
    for asking in waiters:
        assert "the tracker is away" in str(asking.until(lambda status: status.tracker_away))
    waiters.append(Asking(tracker, "pi"))
    waiters[-1].until(lambda status: not status.place)  # It has met the outage too.
    assert works(held)
    getattr(lab, recover)()
    for place, asking in enumerate(waiters, 1):
        asking.at(place)
    assert works(held)
    held.close()
    for asking in waiters:
        asking.session().close()


def test_a_request_made_to_a_frozen_tracker_allows_the_boards_time_to_return(lab, tracker):
    lab.freeze()
    asking = Asking(tracker, "pi")
    for _ in range(2):  # Seconds, by which time the boards have hung up.
        asking.at(0)
    lab.thaw()
    asking.session().close()


def test_the_pauses_between_attempts_stay_short(lab, tracker, held):
    asking = Asking(tracker, "pi")
    asking.at(1)
    lab.kill()
    held.close()
    for _ in range(5):  # Seconds, by which time a pause that only doubled would be several.
        asking.until(lambda status: status.tracker_away)
    lab.start()
    with within(2.5):
        asking.session().close()


def test_a_cut_connection_is_made_again(lab, held):
    with Proxy(lab.port) as proxy:
        asking = Asking(rpc.connect_tracker("127.0.0.1", proxy.port), "pi")
        asking.at(1)
        proxy.cut()
        eventually(lambda: len(proxy.connections) == 3)
        held.close()
        asking.session().close()


def test_a_tracker_that_was_never_reached_is_a_prompt_error(lab, closed_port):
    words = rf"cannot reach 127.0.0.1:{closed_port}.*`packcall tracker`"
    with within(1):
        with pytest.raises(rpc.ConnectionLostError, match=words):
            rpc.connect_tracker("127.0.0.1", closed_port)
        with pytest.raises(rpc.ConnectionLostError, match=words):
            request_remote("pi", "127.0.0.1", closed_port)
    lab.freeze()
    with within(1), pytest.raises(rpc.ConnectionLostError, match=r"tracker: it was silent for 0.2"):
        lab.connect(heartbeat_timeout=0.2)


# Addresses and credentials


def test_a_tracker_and_a_server_are_told_apart(lab):
    with pytest.raises(rpc.ProtocolError, match=r"is a tracker, not a server.*connect_tracker"):
        rpc.connect("127.0.0.1", lab.port)
    with pytest.raises(rpc.ProtocolError, match=r"is a server, not a tracker.*rpc.connect "):
        rpc.connect_tracker("127.0.0.1", lab.boards["solo"].port)


def test_our_variable_comes_before_tvms(lab, closed_port, monkeypatch):
    def found(*args):
        tracker = rpc.TrackerSession(*args)  # This does not connect.
        return tracker.host, tracker.port

    assert found() == ("127.0.0.1", 9190)
    monkeypatch.setenv("TVM_TRACKER_HOST", "localhost")
    assert found() == ("localhost", 9190)
    monkeypatch.setenv("TVM_TRACKER_PORT", str(lab.port))
    request_remote("pi").close()
    monkeypatch.setenv("PACKCALL_TRACKER", f"[::1]:{closed_port}")
    assert found() == ("::1", closed_port)
    assert found("127.0.0.1", 1) == ("127.0.0.1", 1)


@pytest.mark.parametrize("name", ["PACKCALL_TRACKER", "TVM_TRACKER_PORT"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "lab")
    with pytest.raises(ValueError, match=f"{name}: 'lab' is not"):
        rpc.TrackerSession()


@pytest.mark.slow
def test_credentials_serve_for_the_tracker_and_its_boards(lab, tmp_path, credentials, monkeypatch):
    rpc.keygen(others := tmp_path / "others.pem")
    with pytest.raises(rpc.AuthenticationError, match="has no credentials"):
        lab.connect(credentials=credentials)
    with Lab(tmp_path, credentials=credentials) as secure:
        secure.add_board("safe")
        with pytest.raises(rpc.AuthenticationError, match=r"needs credentials.*the tracker's file"):
            secure.connect(credentials=None)
        with pytest.raises(rpc.AuthenticationError, match="other credentials"):
            secure.connect(credentials=others)
        monkeypatch.setenv("PACKCALL_CREDENTIALS", str(credentials))
        with request_remote("coral", "127.0.0.1", secure.port):
            asking = Asking(secure.connect(), "coral")
            asking.at(1)
            secure.restart()
        assert works(asking.session())
