"""The runner of a local sweep has one server for all its jobs, and a fresh worker for each."""

import dataclasses
import os
from collections.abc import Callable

import psutil
import pytest

import packcall
from packcall import rpc
from packcall._places import Local, place_of
from packcall.rpc._runner._jobs import Job
from packcall.rpc._runner._source import OneAtATime
from support.boards import eventually, is_gone

pytestmark = pytest.mark.one_binding


@dataclasses.dataclass
class FindWorker(Job):
    """Its document is the worker and the fork server. It then gives them to `harm`."""

    harm: Callable = lambda *_: None
    session_timeout = 0

    def _prepare(self):
        return self._find

    def _find(self, session):
        assert session.listdir() == []
        session.upload(b"", "worker-marker")
        (worker,) = (
            each
            for each in psutil.Process().children(recursive=True)
            if os.path.exists(f"/proc/{each.pid}/cwd/worker-marker")
        )
        processes = worker, worker.parent()
        self.harm(*processes)
        session.listdir()
        return packcall.Timings([1]), processes, None, []


def test_jobs_share_a_fork_server_until_the_runner_closes():
    with rpc.Runner._on(Local().source(), 0, None) as runner:
        crash = FindWorker(lambda worker, _: worker.kill())
        first, crashed, last = runner.submit_all([FindWorker(), crash, FindWorker()])
    assert isinstance(crashed.exception(), rpc.WorkerCrashedError)
    workers, fork_servers = zip(first.result().document, last.result().document)
    assert (len(set(workers)), len(set(fork_servers))) == (2, 1)
    assert all(map(is_gone, workers + fork_servers))


def test_a_job_that_outlasts_its_runner_leaves_no_server():
    source = OneAtATime(Local().source())
    source.close()
    session = source.lease(0, (), lambda: None)
    processes = FindWorker()._find(session)[1]
    source.release(session)
    eventually(lambda: all(map(is_gone, processes)))


def test_the_server_of_a_callers_own_session_is_not_kept():
    with rpc.local_session() as session:
        processes = FindWorker()._find(session)[1]
        source = OneAtATime(place_of({"on": session}).source())
        source.release(source.lease(0, (), lambda: None))
    eventually(lambda: all(map(is_gone, processes)), within=5)
