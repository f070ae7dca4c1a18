"""A Dask cluster as the runner's executor. A job's files go with it, and credentials never do."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from packcall._arguments import import_optional
from packcall._bench import BenchJob
from packcall._job import Job
from packcall._options._declaring import map_paths, paths_in
from packcall._recipe._sources import files_beside
from packcall._sweep._watch import parts_of_file
from packcall.rpc import _credentials
from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._runner._jobs import JobResult
from packcall.rpc._runner._run import Order, run_job

_CONNECT_SECS = 10


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    distributed = import_optional("distributed", "--scheduler", "dask")
    for name in "distributed", "distributed.client":  # They log, at length, what they also raise.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "Sending large graph")  # Scattered data dies with a worker.
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionLostError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    try:
        if not client.nthreads():
            message = f"The Dask scheduler at {address} has no workers. The sweep waits for one."
            warnings.warn(message, stacklevel=1)
        yield _Cluster(client, address)
    finally:
        with contextlib.suppress(Exception):  # The first cause stands.
            client.close(timeout=3)


class _Cluster(Executor):
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """The runner gives `run_job` and an order."""
        (order,) = args
        ours: Future[JobResult] = Future()
        try:
            files = {path: _contents(path) for path in _shipped(order.job.job)}
        except OSError as error:
            ours.set_exception(_of_the_cell(error))
            return ours
        try:
            theirs = self._client.submit(_run_shipped, _Parcel(order, files), pure=False)
        except Exception as error:
            raise self._broken(error) from None
        ours.add_done_callback(lambda _: self._let_go(theirs))
        theirs.add_done_callback(lambda done: self._settle(ours, done))
        return ours

    def _let_go(self, theirs: Any) -> None:
        with contextlib.suppress(Exception):
            theirs.release()

    def _settle(self, ours: Future[JobResult], theirs: Any) -> None:
        if not ours.set_running_or_notify_cancel():
            return
        try:
            ours.set_result(theirs.result())
        except BaseException as error:
            if type(error).__name__ == "KilledWorker":  # Several died of it, so it is the cause.
                _of_the_cell(error)
            ours.set_exception(error if "attempts" in vars(error) else self._broken(error))

    def _broken(self, error: BaseException) -> RPCError:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return RPCError(
            f"the Dask cluster at {self._address} could not run a job ({cause}). Check that it is "
            "up, and that its scheduler and workers have this version of packcall."
        )


class _Parcel:
    """Dask would look inside a tuple or a dict for tasks and keys."""

    def __init__(self, order: Order, files: dict[Path, dict[str, bytes]]) -> None:
        self.order, self.files = order, files


def _of_the_cell(error: BaseException) -> BaseException:
    vars(error).update(board=None, attempts=0)
    return error


def _shipped(job: Job) -> list[Path]:
    """Return each file that a job names. A labelled set is too large, and must be shared."""
    return [each for each in paths_in(job) if each != job.scoring.data]


def _contents(path: Path) -> dict[str, bytes]:
    """Read a file and, for a model, those that go with it, by their paths from its folder."""
    kind, parts = parts_of_file(path)
    beside = {each.name: each.read_bytes() for each in files_beside(path)} if kind else {}
    return {**beside, **{os.path.relpath(each, path.parent): each.read_bytes() for each in parts}}


def _run_shipped(parcel: _Parcel) -> JobResult:
    order, work = parcel.order, parcel.order.job
    assert isinstance(work, BenchJob)
    if credentials := _credentials.find(None):
        order.source.use_credentials(credentials)
    with tempfile.TemporaryDirectory(prefix="packcall-") as folder:
        copies = {path: Path(folder, str(i), path.name) for i, path in enumerate(parcel.files)}
        for path, contents in parcel.files.items():
            for name, content in contents.items():
                (copy := copies[path].parent / name).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
        job = map_paths(work.job, lambda path: copies.get(path, path))
        return run_job(order._replace(job=dataclasses.replace(work, job=job)))
