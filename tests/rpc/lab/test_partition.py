"""A tracker, a board and its clients on separate hosts, with the network cut between them."""

import ast
import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support import network
from support.boards import Board, eventually, within

pytestmark = [pytest.mark.one_binding, pytest.mark.slow]

PACKCALL = sys.executable, "-m", "packcall"
CLIENT = """
import sys
from packcall import rpc
lab = rpc.connect_tracker(sys.argv[1], 9190, heartbeat_timeout=1)
for line in sys.stdin:
    try:
        result = eval(line)
    except rpc.RPCError as error:
        result = type(error).__name__
    print(repr(result), flush=True)
"""
REQUEST = "(remote := lab.request('coral')).name"
ECHO = "remote.get_function('board.echo')(7)"
STATES = "[board.state for board in lab.summary().boards]"


class Client:
    """Evaluates expressions in a process on another host."""

    def __init__(self, child):
        self._child = child

    def begin(self, expression):
        print(expression, file=self._child.stdin, flush=True)

    def result(self):
        return ast.literal_eval(self._child.stdout.readline())

    def __call__(self, expression):
        self.begin(expression)
        return self.result()


@pytest.fixture
def site(credentials):
    """Three hosts, a tracker on the first, and the means to start more programs on any."""
    with network.hosts(3) as (office, shelf, laptop), contextlib.ExitStack() as cleanup:

        def start(host, *command):
            child = subprocess.Popen(
                [*host.prefix, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env={**os.environ, "PACKCALL_CREDENTIALS": str(credentials)},
            )
            cleanup.enter_context(child)
            cleanup.callback(child.kill)
            return child

        def client(host):
            return Client(start(host, sys.executable, "-c", CLIENT, office.address))

        tracker = start(office, *PACKCALL, "tracker", "--host=0.0.0.0", "--heartbeat-timeout=1")
        assert tracker.stdout.readline()
        yield SimpleNamespace(office=office, shelf=shelf, laptop=laptop, client=client)


def test_a_partition_never_shares_a_board_and_heals_by_itself(site, credentials, tmp_path):
    flags = "--host=0.0.0.0", f"--tracker={site.office.address}:9190", "--key=coral"
    flags += f"--credentials={credentials}", "--client-timeout=2"
    with Board(tmp_path, *flags, prefix=site.shelf.prefix) as board:
        ann, bob, watcher = site.client(site.laptop), *map(site.client, [site.office] * 2)
        name = f"pi4-a ({site.shelf.address}:{board.port})"
        assert ann(REQUEST) == name
        bob.begin(REQUEST)
        eventually(lambda: watcher("len(lab.summary().waiters)") == 1)

        with site.shelf.cut_from(site.office):
            eventually(lambda: watcher(STATES) == [], within=3)
            assert ann(ECHO) == 7
        eventually(lambda: watcher(STATES) == ["busy"])
        assert ann(ECHO) == 7
        assert watcher("len(lab.summary().waiters)") == 1

        with site.shelf.cut_from(site.laptop):
            with within(3):
                assert ann(ECHO) == "ConnectionLostError"
            assert bob.result() == name
        assert "the client was silent for 2 s" in board.log()
        assert (ann(ECHO), bob(ECHO)) == ("ConnectionLostError", 7)


def test_a_server_on_loopback_refuses_to_join_a_distant_tracker(site):
    command = *PACKCALL, "server", f"--tracker={site.office.address}:9190", "--key=coral"
    with pytest.raises(subprocess.CalledProcessError) as refused:
        site.shelf.run(*command, capture_output=True)
    assert "could not reach it" in refused.value.stderr
    assert "--host 0.0.0.0" in refused.value.stderr


def test_a_board_on_the_trackers_own_machine_is_reached_from_afar(site, credentials, tmp_path):
    flags = "--host=0.0.0.0", "--tracker=127.0.0.1:9190", "--key=coral"
    flags += (f"--credentials={credentials}",)
    with Board(tmp_path, *flags, prefix=site.office.prefix) as board:
        assert site.client(site.laptop)(REQUEST) == f"pi4-a ({site.office.address}:{board.port})"


def test_a_loopback_board_of_a_public_tracker_is_warned(site, credentials, tmp_path):
    flags = "--tracker=127.0.0.1:9190", "--key=coral", f"--credentials={credentials}", "--silent"
    with Board(tmp_path, *flags, prefix=site.office.prefix) as board:
        assert "the tracker at 127.0.0.1:9190 says" in board.log()
