"""`Runner`: futures for jobs, and their cancellation.

The future that a user holds is not the executor's. It stays pending while its job waits or runs, so
that `cancel()` works until the end. It is settled by whoever takes it out of `_unsettled`.
"""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future

from packcall.rpc._client._lab import TrackerSession
from packcall.rpc._runner._jobs import Job, JobResult
from packcall.rpc._runner._run import Order, Stop, run_job
from packcall.rpc._runner._source import OneAtATime, Source, TrackerSource

MAX_RETRIES = 100
_CLOSE_SECS = 3.0  # `close` waits this long for stopped jobs to give up boards and places.
_STOP_SECS = 1.5  # A job sees within this time that it is stopped. A queued one looks each second.
# How many jobs may seek a board at once. With one, a grant of a frozen board would idle the rest.
# With many, other users would queue behind the whole batch.
_SEEKERS = 4


class Runner:
    """Run jobs on the boards that have `key`, all at once.

    Leaving a `with` block waits for every job, unless an exception such as Ctrl-C ends the block or
    the wait. Then, as at `close()`, the jobs that remain are cancelled.

    Args:
        tracker: From `connect_tracker`. By default, what that gives without arguments.
        board, priority, wait_for_key: As for `TrackerSession.request`.
        wait_timeout: How long a job may wait in the tracker's queue, each time, while no other
            job of this runner has a board. None is no limit.
        retries: How many times a job is tried again after losing its board.
        executor: An executor to run the jobs, with one task for each. You must shut it down
            yourself. The default is a thread for each board.
    """

    def __init__(
        self,
        key: str,
        tracker: TrackerSession | None = None,
        *,
        board: str | None = None,
        priority: int = 1,
        wait_for_key: bool = False,
        wait_timeout: float | None = None,
        retries: int = 2,
        executor: Executor | None = None,
    ) -> None:
        if isinstance(retries, bool) or not isinstance(retries, int):
            raise TypeError(f"retries must be an int, not {retries!r}")
        if not 0 <= retries <= MAX_RETRIES:
            raise ValueError(f"retries must be from 0 to {MAX_RETRIES}, not {retries}")
        if not (executor is None or isinstance(executor, Executor)):
            raise TypeError(f"executor is a concurrent.futures.Executor, not {executor!r}")
        source = TrackerSource(tracker, key, board, priority, wait_timeout, wait_for_key)
        self._begin(source, retries, executor)

    @classmethod
    def _on(cls, source: Source, retries: int, executor: Executor | None) -> Runner:
        """A runner for boards that need not be a tracker's."""
        # Logging in and starting a server for each job would outweigh most jobs.
        if executor is None and not isinstance(source, (TrackerSource, OneAtATime)):
            source = OneAtATime(source)
        runner = cls.__new__(cls)
        runner._begin(source, retries, executor)
        return runner

    def _begin(self, source: Source, retries: int, executor: Executor | None) -> None:
        self._source = source
        self._retries = retries
        self._start: Callable[[Order], Future[JobResult]] = (
            _Threads().submit if executor is None else lambda order: executor.submit(run_job, order)
        )
        # Before Python 3.12, a process pool that breaks, as at Ctrl-C, hangs over a cancelled task.
        # Its tasks are left to start, and find that they are stopped.
        self._cancels_tasks = not isinstance(executor, concurrent.futures.ProcessPoolExecutor)
        self._changed = threading.Condition()
        self._unfinished = 0  # A job counts until its future's callbacks have run.
        self._closed = False
        self._unsettled: dict[Future[JobResult], Stop] = {}
        self._tasks: dict[Future[JobResult], Future[JobResult]] = {}  # The executor's, by ours.
        self._lingering: list[Stop] = []

    def submit(self, job: Job) -> Future[JobResult]:
        """Return a future of the job's result or error. Cancelling it stops the job."""
        order = Order(_check_job(job), self._source, self._retries, Stop())
        future: Future[JobResult] = Future()
        future.add_done_callback(self._stop_if_cancelled)
        with self._changed:
            if self._closed:
                raise RuntimeError("this runner is closed, so it takes no more jobs")
            self._unsettled[future] = order.stop
            self._unfinished += 1
        try:
            task = self._start(order)
        except BaseException as error:
            if not isinstance(error, Exception):
                future.cancel()
                raise
            task = Future()  # The executor is broken or shut down. The batch keeps its futures.
            task.set_exception(error)
        self._tasks[future] = task
        task.add_done_callback(functools.partial(self._finish, future, order.stop))
        return future

    def submit_all(self, jobs: Iterable[Job]) -> list[Future[JobResult]]:
        """Return a future for each job, in order."""
        return [self.submit(job) for job in list(map(_check_job, jobs))]

    def close(self) -> None:
        """Cancel every job that has not finished, and free its board. This never raises."""
        self._cancel()
        running = [task for task in list(self._tasks.values()) if task.running()]
        try:
            concurrent.futures.wait(running, _CLOSE_SECS)
            if self._lingering:
                time.sleep(_STOP_SECS)
        finally:
            self._source.close()
            lingering, self._lingering = self._lingering, []
            for stop in lingering:
                stop.clear_up()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            with self._changed:
                self._changed.wait_for(lambda: kind or not self._unfinished)
        finally:
            self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{self._unfinished} unfinished"
        return f"<packcall.rpc.Runner for {self._source.key!r}, {state}>"

    def _cancel(self) -> None:
        with self._changed:
            self._closed = True
            unsettled = list(self._unsettled)
        for future in reversed(unsettled):  # Or each that stops would let the next one start.
            future.cancel()

    def _stop_if_cancelled(self, future: Future[JobResult]) -> None:
        if future.cancelled() and (stop := self._unsettled.pop(future, None)):
            stop.set()
            if self._cancels_tasks and (task := self._tasks.get(future)):
                task.cancel()
            self._settle(future, None)

    def _finish(self, future: Future[JobResult], stop: Stop, task: Future[JobResult]) -> None:
        del self._tasks[future]
        if task.cancelled() and stop.has_copies:
            self._lingering.append(stop)  # Dask cancels a task's future, and lets the task run on.
        else:
            stop.clear_up()
        if task.cancelled():
            future.cancel()
        elif self._unsettled.pop(future, None):
            self._source.learn(task.exception())
            self._settle(future, task)

    def _settle(self, future: Future[JobResult], task: Future[JobResult] | None) -> None:
        try:
            # Only this call tells `wait` and `as_completed` of a cancellation.
            if future.set_running_or_notify_cancel() and task:
                if (error := task.exception()) is None:
                    future.set_result(task.result())
                else:
                    future.set_exception(error)
        finally:
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()


def _check_job(job: Job) -> Job:
    if not isinstance(job, Job):
        raise TypeError(f"a job is an rpc.ModelJob or an rpc.LibraryJob, not {type(job).__name__}")
    return job


class _Threads:
    """The default way to run jobs: a thread for each that has a board, and a few that seek one.

    A job that gets a board lets the next ask for one, so nothing needs to count the boards. The
    threads are daemons, so a program that ends without closing its runner does end.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[Order, Future[JobResult]]] = deque()
        self._seeking: set[Future[JobResult]] = set()

    def submit(self, order: Order) -> Future[JobResult]:
        future: Future[JobResult] = Future()
        self._queue.append((order, future))
        self._advance()
        return future

    def _advance(self, no_longer_seeking: Future[JobResult] | None = None) -> None:
        with self._lock:
            self._seeking -= {no_longer_seeking}
        while turn := self._next():
            try:
                threading.Thread(
                    target=self._run, args=turn, name="packcall-job", daemon=True
                ).start()
            except RuntimeError as error:
                with self._lock:
                    self._seeking.remove(turn[1])
                turn[1].set_exception(error)

    def _next(self) -> tuple[Order, Future[JobResult]] | None:
        with self._lock:
            while self._queue and len(self._seeking) < _SEEKERS:
                order, future = self._queue.popleft()
                if future.set_running_or_notify_cancel():
                    self._seeking.add(future)
                    return order, future
        return None

    def _run(self, order: Order, future: Future[JobResult]) -> None:
        try:
            result = run_job(order, lambda: self._advance(future))
        except BaseException as error:
            self._advance(future)
            future.set_exception(error)
        else:
            future.set_result(result)
