"""A Dask cluster as the runner's executor. A job's files go with it, and credentials never do."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from packcall._bench import ModelJob
from packcall.rpc import _credentials
from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._runner._jobs import JobResult
from packcall.rpc._runner._run import Order, run_job
from packcall.runtime._formats import parts_of

_CONNECT_SECS = 10


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise RPCError("--scheduler needs Dask: pip install 'packcall[dask]'") from None
    for name in "distributed", "distributed.client":  # They log, at length, what they also raise.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "Sending large graph")  # Scattered data dies with a worker.
    try:
        client = Client(address, timeout=_CONNECT_SECS, set_as_default=False)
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
            files = {path: Path(path).read_bytes() for path in _paths(order.job)}
            weights = {path: _weights_of(path) for path in files}
        except OSError as error:
            ours.set_exception(_of_the_cell(error))
            return ours
        try:
            theirs = self._client.submit(_run_shipped, _Parcel(order, files, weights), pure=False)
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

    def __init__(
        self, order: Order, files: dict[str, bytes], weights: dict[str, dict[str, bytes]]
    ) -> None:
        self.order, self.files, self.weights = order, files, weights


def _of_the_cell(error: BaseException) -> BaseException:
    vars(error).update(board=None, attempts=0)
    return error


def _paths(job: ModelJob) -> list[str]:
    inputs = job.inputs.values() if isinstance(job.inputs, Mapping) else job.inputs
    return [str(path) for path in (job.model, *inputs, *(path for path, _ in job.beside))]


def _weights_of(path: str) -> dict[str, bytes]:
    """The other files of a model, by their paths from its folder. An older client sends none."""
    return {name: (Path(path).parent / name).read_bytes() for name in parts_of(path)[1]}


def _run_shipped(parcel: _Parcel) -> JobResult:
    order, job = parcel.order, parcel.order.job
    assert isinstance(job, ModelJob)
    if credentials := _credentials.find(None):
        order.source.use_credentials(credentials)
    with tempfile.TemporaryDirectory(prefix="packcall-") as folder:
        copies = []
        for number, path in enumerate(_paths(job)):
            copies.append(copy := Path(folder, str(number), os.path.basename(path)))
            copy.parent.mkdir()
            copy.write_bytes(parcel.files[path])
            for name, content in vars(parcel).get("weights", {}).get(path, {}).items():
                (copy.parent / name).parent.mkdir(parents=True, exist_ok=True)
                (copy.parent / name).write_bytes(content)
        model, *files = copies
        beside = [(files.pop(len(job.inputs)), rate) for _, rate in job.beside]
        inputs = dict(zip(job.inputs, files)) if isinstance(job.inputs, Mapping) else files
        job = dataclasses.replace(job, model=model, inputs=inputs, beside=beside)
        return run_job(order._replace(job=job))
