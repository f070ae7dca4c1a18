"""A batch on a lab in which everything fails.

The seed fixes the jobs, the order of the faults and how long each lasts. Each fault is due once so
many jobs have begun, so the schedule keeps pace with any machine. Set PACKCALL_CHAOS_SEED
for another schedule. The evidence is witness.cpp's: a kernel lock on each board, and a record.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from packcall import rpc
from support.boards import TESTS, Board, eventually, signal_all
from support.lab import Lab
from support.witness import SOURCE, Witness

SEED = int(os.environ.get("PACKCALL_CHAOS_SEED", 6))
BOARDS, CLIENTS, JOBS = ("a", "b", "c", "d"), 16, 300
TIMEOUT = 2  # This is every heartbeat time-out.
BRIEF, LONG = 0.4, TIMEOUT + 1.5  # One is ridden out, and the other is taken for a death.
FAULTS = [
    *[("kill_worker", 0)] * 3,
    *[("freeze_worker", 0)] * 2,
    *[("kill_board", BRIEF), ("kill_board", LONG), ("kill_supervisor", 0), ("kill_supervisor", 0)],
    *[("freeze_board", BRIEF), ("freeze_board", LONG), ("freeze_board", LONG)],
    *[("kill_client", 0)] * 3,
    *[("freeze_client", BRIEF), ("freeze_client", LONG), ("freeze_client", LONG)],
    *[("kill_tracker", 0), ("kill_tracker", LONG)],
    *[("freeze_tracker", BRIEF), ("freeze_tracker", LONG)],
]
OWN_ERRORS = {"crash": "WorkerCrashedError", "hang": "SessionTimeoutError", "throw": "ValueError"}

CLIENT = f"""
import concurrent.futures, json, sys
from packcall import rpc
from support.witness import Witness

witness = Witness(*sys.argv[2:])
lab = rpc.connect_tracker("127.0.0.1", int(sys.argv[1]), heartbeat_timeout={TIMEOUT})
print("ready", flush=True)
with rpc.Runner("coral", lab, wait_for_key=True, retries=4) as runner:
    names = {{
        runner.submit(witness.job(name, how, 60, session_timeout=1 if how == "hang" else 5)): name
        for name, how in json.load(sys.stdin).items()
    }}
    for future in concurrent.futures.as_completed(names):
        end = future.exception() or future.result()
        print(json.dumps([names[future], type(end).__name__, str(end), end.board, end.attempts]))
"""


class Chaos:
    """Each fault is a method. It strikes `board`, or whatever is using that board just then."""

    def __init__(self, folder, lab, witness, cleanup):
        self.clients, self.killed, self.struck = [], set(), defaultdict(set)
        self._folder, self._lab, self._witness, self._cleanup = folder, lab, witness, cleanup
        self._boards = {}
        self._turns = {name: threading.Lock() for name in (*BOARDS, "tracker")}

    def start_board(self, name):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        options = f"--tracker={self._lab.address}", "--key=coral", f"--client-timeout={TIMEOUT}"
        board = Board(folder, *options, prefix=("env", f"WITNESS_BOARD={name}"), name=name)
        self._boards[name] = self._cleanup.enter_context(board)

    def start_client(self):
        witness = self._witness
        command = [
            sys.executable,
            "-c",
            CLIENT,
            str(self._lab.port),
            witness.library,
            witness.folder,
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        client = subprocess.Popen(command, cwd=TESTS, text=True, **pipes)
        self._cleanup.enter_context(client)
        self._cleanup.callback(client.kill)
        self.clients.append(client)

    def strike(self, fault, board, seconds):
        with self._turns["tracker" if "tracker" in fault else board]:
            getattr(self, fault)(board, seconds)

    def kill_worker(self, board, _):
        self._signal_worker(board, signal.SIGKILL, "WorkerCrashedError")

    def freeze_worker(self, board, _):
        self._signal_worker(board, signal.SIGSTOP, "SessionTimeoutError")

    def kill_board(self, board, seconds):
        self._next_visit(board)
        signal_all(self._boards[board].processes(), signal.SIGKILL)
        time.sleep(seconds)
        self.start_board(board)

    def kill_supervisor(self, board, _):
        """Its worker is left behind, and must be gone before the next server's comes."""
        self._next_visit(board)
        self._boards[board].supervisor.kill()
        self.start_board(board)

    def freeze_board(self, board, seconds):
        self._next_visit(board)
        freeze(self._boards[board].processes(), seconds)

    def kill_client(self, board, _):
        client = self._client_of(board)
        self.killed.add(client)
        client.kill()

    def freeze_client(self, board, seconds):
        freeze([self._client_of(board)], seconds)

    def kill_tracker(self, _, seconds):
        self._lab.kill()
        time.sleep(seconds)
        self._lab.start()

    def freeze_tracker(self, _, seconds):
        freeze([self._lab.tracker], seconds)

    def _next_visit(self, board):
        """The next job to begin there. If the batch is over, the last."""
        seen = len(self._witness.visits())
        eventually(
            lambda: (
                any(visit.board == board for visit in self._witness.visits()[seen:])
                or all(client.poll() is not None for client in self.clients)
            ),
            60,
        )
        return [visit for visit in self._witness.visits() if visit.board == board][-1]

    def _client_of(self, board):
        return self.clients[int(self._next_visit(board).job) % CLIENTS]

    def _signal_worker(self, board, number, error):
        visit = self._next_visit(board)
        self.struck[visit.job].add(error)
        ours = self._boards[board].processes()
        signal_all([each for each in ours if each.pid == int(visit.pid)], number)


def freeze(processes, seconds):
    signal_all(processes, signal.SIGSTOP)
    time.sleep(seconds)
    signal_all(processes, signal.SIGCONT)


@pytest.fixture
def witness(build_library, tmp_path):
    return Witness(build_library(SOURCE), tmp_path)


@pytest.mark.slow
def test_the_witness_notices_a_shared_board(witness, monkeypatch):
    monkeypatch.setenv("WITNESS_BOARD", "a")
    with rpc.local_session() as first, rpc.local_session() as second:
        for session, name in (first, 0), (second, 1), (first, 2):
            session.upload(witness.library)
            session.load_module(witness.library.name)["act"](*witness.job(name).args)
    assert [visit.company for visit in witness.visits()] == ["alone", "shared", "shared"]


@pytest.mark.very_slow
@pytest.mark.timeout(240)
def test_every_job_is_accounted_for_whatever_fails(witness, tmp_path):
    rng = random.Random(SEED)
    kinds = [*OWN_ERRORS] * 6
    kinds = rng.sample(kinds + ["work"] * (JOBS - len(kinds)), JOBS)
    shares = [{str(n): kinds[n] for n in range(first, JOBS, CLIENTS)} for first in range(CLIENTS)]
    dues = sorted(rng.sample(range(5, JOBS * 2 // 3), len(FAULTS)))
    schedule = zip(dues, rng.sample(FAULTS, len(FAULTS)), rng.choices(BOARDS, k=len(FAULTS)))

    options = f"--heartbeat-timeout={TIMEOUT}", f"--grant-timeout={TIMEOUT}"
    with Lab(tmp_path, *options) as lab, contextlib.ExitStack() as cleanup:
        chaos = Chaos(tmp_path, lab, witness, cleanup)
        pool = ThreadPoolExecutor(len(FAULTS))
        list(pool.map(chaos.start_board, BOARDS))
        for _ in shares:
            chaos.start_client()
        cleanup.enter_context(pool)
        for client in chaos.clients:
            assert client.stdout.readline() == "ready\n", client.stderr.read()
        for client, share in zip(chaos.clients, shares):
            with client.stdin:
                json.dump(share, client.stdin)

        faults = []
        for due, (fault, seconds), board in schedule:
            eventually(lambda due=due: len(witness.visits()) >= due, 60)
            faults.append(pool.submit(chaos.strike, fault, board, seconds))
        for fault in faults:
            fault.result(60)

        outcomes = []
        for client, share in zip(chaos.clients, shares):
            status = client.wait(60)
            if client not in chaos.killed:
                assert (status, client.stderr.read()) == (0, "")
                own = [json.loads(line) for line in client.stdout]
                assert sorted(name for name, *_ in own) == sorted(share)
                outcomes += own
        lab.await_free(*BOARDS)
        lab.await_waiters(0)
        assert "Traceback" not in lab.log()
    for log in tmp_path.glob("*/log"):
        assert "Traceback" not in log.read_text()

    visits = witness.visits()
    assert [visit for visit in visits if visit.company != "alone"] == []
    for name, end, message, board, attempts in outcomes:
        kind, seen = kinds[int(name)], [visit.board for visit in visits if visit.job == name]
        assert end in {OWN_ERRORS.get(kind, "JobResult"), *chaos.struck[name]}, (kind, message)
        assert len(seen) <= attempts, (name, message)
        assert board in seen or end == "SessionTimeoutError", (name, message)
    for error in OWN_ERRORS.values():  # One such job may lose a board first, but not each of them.
        assert min(attempts for _, end, *_, attempts in outcomes if end == error) == 1, error
    retried = sum(attempts > 1 for *_, attempts in outcomes)
    assert 0 < retried < len(outcomes) / 4
    ends = dict(Counter(end for _, end, *_ in outcomes))
    print(
        f"seed {SEED}: {len(visits)} visits, {len(chaos.killed)} killed, {retried} retried, {ends}"
    )
