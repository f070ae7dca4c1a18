"""Keeping every board busy, with few cells in hand.

Each place has a runner. It is given only the jobs that it can soon start, and a result is let go
once it is in the journal, so memory does not grow with the grid. Only this thread writes.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from packcall._result import Benchmark
from packcall._results_file import Cause, Failure, Row
from packcall._sweep._grid import Grid, Task
from packcall._sweep._journal import Journal
from packcall._sweep._places import Access, Place
from packcall.rpc._errors import RPCError
from packcall.rpc._runner._batch import Runner
from packcall.rpc._runner._jobs import JobResult
from packcall.rpc._text import encodable

_TICK = 0.25
_AHEAD = 8  # Jobs for a key, beyond those that have a board.
_RECOUNT = 10.0


class Watcher(NamedTuple):
    on_row: Callable[[Row], None]
    on_idle: Callable[[list[str]], None]  # Takes what the places that have no board wait for.


class _Lane:
    """The places that are one machine, or else one place."""

    def __init__(self, places: list[Place], tasks: Iterator[Task]) -> None:
        self.places, self.tasks = places, tasks
        self.running = 0


class Dispatch:
    def __init__(self, grid: Grid, journal: Journal, access: Access, retry_failed: bool) -> None:
        self._grid, self._journal, self._access = grid, journal, access
        self._retry_failed = retry_failed
        self._sources = {place: access.source(place) for place in grid.places}
        self._runners: dict[Place, Runner] = {}
        self._finished: queue.SimpleQueue[tuple[_Lane, Task, Future[JobResult]]]
        self._finished = queue.SimpleQueue()
        self._boards: dict[str, list[str]] = {}
        self._counted = 0.0
        self.to_do = sum(1 for _ in self._pending([]))

    def run(self, retries: int, executor: Executor | None, watcher: Watcher) -> None:
        """Time every cell that the journal lacks. However this ends, the boards are given back."""
        self._count_boards()  # A tracker that is not there is no fault of the cells.
        machines: dict[object, list[Place]] = {}
        for place, source in self._sources.items():
            machines.setdefault(place.machine, []).append(place)
            self._runners[place] = Runner._on(source, retries, executor)
        lanes = [_Lane(places, self._pending(places)) for places in machines.values()]
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._close_runners)
            cleanup.callback(self._keep_late_results)
            for runner in self._runners.values():
                cleanup.callback(runner._cancel)  # All stop before any is waited for.
            while sum(self._fill(lane, executor is not None) for lane in lanes):
                try:
                    lane, task, future = self._finished.get(timeout=_TICK)
                except queue.Empty:
                    idle = (each for each in self._sources.values() if not each.boards_held)
                    watcher.on_idle([each.waiting for each in idle if each.waiting])
                    continue
                lane.running -= 1
                self._journal.append(row := self._row(task, future))
                watcher.on_row(row)

    def _pending(self, places: list[Place]) -> Iterator[Task]:
        tasks = self._grid.tasks(places)
        return (each for each in tasks if not self._journal.is_done(each.cell, self._retry_failed))

    def _fill(self, lane: _Lane, elsewhere: bool) -> int:
        """Start what the lane has room for, and return how many jobs it has."""
        width = self._width(lane.places[0], elsewhere)
        while lane.running < width and (task := next(lane.tasks, None)):
            future = self._runners[task.place].submit(task.job())
            future.add_done_callback(functools.partial(self._arrive, lane, task))
            lane.running += 1
        return lane.running

    def _arrive(self, lane: _Lane, task: Task, future: Future[JobResult]) -> None:
        self._finished.put((lane, task, future))

    def _width(self, place: Place, elsewhere: bool) -> int:
        if not place.is_key or place.board:
            return 1
        if not elsewhere:
            return self._sources[place].boards_held + _AHEAD
        # A job that queued for a board would take up a worker that another place could use.
        if time.monotonic() > self._counted + _RECOUNT:
            with contextlib.suppress(RPCError):
                self._count_boards()
        return len(self._boards.get(place.on, ())) or 1

    def _count_boards(self) -> None:
        try:
            self._boards = self._access.boards()
        finally:
            self._counted = time.monotonic()

    def _close_runners(self) -> None:
        """All at once, as each may wait some seconds for its jobs."""
        with ThreadPoolExecutor(len(self._runners)) as pool:
            pool.map(Runner.close, self._runners.values())

    def _keep_late_results(self) -> None:
        """Failures are not kept: Ctrl-C reaches ssh too, and may be their cause."""
        while not self._finished.empty():
            _, task, future = self._finished.get()
            if not (future.cancelled() or future.exception()):
                self._journal.append(self._row(task, future))

    def _row(self, task: Task, future: Future[JobResult]) -> Row:
        error = future.exception()
        if error and "attempts" not in vars(error):  # The executor broke, and not the cell.
            raise error
        for file in task.model, *self._grid.inputs:
            if file.has_changed():
                error = ValueError(f"{file.path} changed during the sweep. Run the sweep again.")
        if error:
            cause = Cause(type(error).__name__, encodable(str(error)))
            board = vars(error).get("board") if task.place.where else None
            return Failure(cell=task.cell, model=task.model.facts, error=cause, board_name=board)
        result = future.result()
        row = msgspec.convert(result.document, Benchmark)
        row.cell = task.cell
        if task.place.where is not None:
            row.board.name = result.board
        return row
