"""Keeping every board busy, with few cells in hand.

Each place has a runner. It is given only the jobs that it can soon start, and a result is let go
once it is in the journal, so memory does not grow with the grid. Only this thread writes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import queue
import re
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import msgspec

from packcall._arguments import Notice, Progress
from packcall._places import Key, Local, Place
from packcall._sweep._grid import Grid, Task
from packcall._sweep._journal import Journal
from packcall._sweep._watch import ChangedError
from packcall._text import milliseconds
from packcall.results._benchmark import Benchmark, Cause, Failure, Row
from packcall.results._sweep import RowName
from packcall.rpc import JobResult, RPCError, Runner
from packcall.rpc._text import encodable

_TICK = 0.25
_AHEAD = 8  # Jobs for a key, beyond those that have a board.
_RECOUNT = 10.0
_QUIET_SECS = 1.0  # A shorter wait is only the gap between two cells.


class _Reporter:
    """Gives a notice for each cell that ends, and for each new reason to wait."""

    def __init__(self, progress: Progress, done: int, total: int) -> None:
        self._progress, self._done, self._total = progress, done, total
        self._last_row = time.monotonic()
        self._told: set[str] = set()
        progress("Sweeping", done, total)

    def on_row(self, row: Row) -> None:
        self._done += 1
        self._last_row = time.monotonic()
        outcome = row.error if isinstance(row, Failure) else milliseconds(row.latency_ms.median)
        self._tell(
            f"[{self._done}/{self._total}] {RowName.of(row)._replace(settings=())}: {outcome}"
        )

    def on_idle(self, waits: list[str]) -> None:
        if time.monotonic() - self._last_row > _QUIET_SECS:
            gists = {re.sub(r"[\d.]+ (s|min|h)\b", "", each): each for each in waits}
            for gist in gists.keys() - self._told:
                self._tell(gists[gist])
            self._told = set(gists)

    def _tell(self, text: str) -> None:
        self._progress(Notice(text), self._done, self._total)


class _Lane:
    """The places that are one machine, or else one place."""

    def __init__(self, places: list[Place], tasks: Iterator[Task]) -> None:
        self.places, self.tasks = places, tasks
        self.running = 0


class Dispatch:
    def __init__(self, grid: Grid, journal: Journal, retry_failed: bool) -> None:
        self._grid, self._journal, self._retry_failed = grid, journal, retry_failed
        self._sources = {place: place.source() for place in grid.places}
        self._runners: dict[Place, Runner] = {}
        self._finished: queue.SimpleQueue[tuple[_Lane, Task, Future[JobResult]]]
        self._finished = queue.SimpleQueue()
        self._counts: dict[Key, tuple[int, float]] = {}  # Of a key's boards, and when.
        self.to_do = sum(1 for _ in self._pending([]))
        self._scored = {  # For each group, a cell whose row has its accuracy.
            each.group: each.cell for each in grid.tasks() if journal.is_done(each.cell, True)
        }
        self._held: dict[Hashable, list[Task]] = {}  # Behind the cell that is evaluating for them.
        self._stamps: dict[str, list[Hashable]] = {}  # Of each running cell's files, as it began.

    def run(self, retries: int, executor: Executor | None, progress: Progress) -> None:
        """Time every cell that the journal lacks. However this ends, the boards are given back."""
        check_reach([each for each in self._sources if any(self._pending([each]))])
        reporter = _Reporter(progress, len(self._grid) - self.to_do, len(self._grid))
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
                    reporter.on_idle([each.waiting for each in idle if each.waiting])
                    continue
                lane.running -= 1
                self._journal.append(row := self._row(task, future))
                if not isinstance(row, Failure):
                    self._scored.setdefault(task.group, task.cell)
                if held := self._held.pop(task.group, None):
                    lane.tasks = itertools.chain(held, lane.tasks)
                reporter.on_row(row)

    def _pending(self, places: list[Place]) -> Iterator[Task]:
        tasks = self._grid.tasks(places)
        return (each for each in tasks if not self._journal.is_done(each.cell, self._retry_failed))

    def _fill(self, lane: _Lane, elsewhere: bool) -> int:
        """Start what the lane has room for, and return how many jobs it has."""
        width = self._width(lane.places[0], elsewhere)
        while lane.running < width and (task := next(lane.tasks, None)):
            if task.group in self._held:
                self._held[task.group].append(task)
                continue
            if evaluate := bool(task.work.job.scoring.data) and task.group not in self._scored:
                self._held[task.group] = []
            self._stamps[task.cell.id] = [each.verified_stamp() for each in task.watched]
            dataset = None if elsewhere else task.dataset  # Another machine reads it for itself.
            work = dataclasses.replace(task.work, evaluates=evaluate, dataset=dataset)
            future = self._runners[task.place].submit(work)
            future.add_done_callback(functools.partial(self._arrive, lane, task))
            lane.running += 1
        return lane.running

    def _arrive(self, lane: _Lane, task: Task, future: Future[JobResult]) -> None:
        self._finished.put((lane, task, future))

    def _width(self, place: Place, elsewhere: bool) -> int:
        if not isinstance(place, Key) or place.board:
            return 1
        if not elsewhere:
            return self._sources[place].boards_held + _AHEAD
        # A job that queued for a board would take up a worker that another place could use.
        boards, counted = self._counts.get(place, (1, -_RECOUNT))
        if time.monotonic() > counted + _RECOUNT:
            with contextlib.suppress(RPCError):
                boards = len(place.boards()) or 1
            self._counts[place] = boards, time.monotonic()
        return boards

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
        for each, stamp in zip(task.watched, self._stamps.pop(task.cell.id)):
            if each.stamp() != stamp:
                error = ChangedError(f"{each.path} changed during the sweep. Run the sweep again.")
        if error:
            return Failure(
                cell=task.cell,
                model=task.model,
                options=task.work.job.recorded_options(),
                error=Cause(type(error).__name__, encodable(str(error))),
                board_name=None if isinstance(task.place, Local) else vars(error).get("board"),
            )
        row = msgspec.convert(future.result().document, Benchmark)
        row.cell, row.model, row.digests = task.cell, task.model, task.digests()
        if task.work.job.scoring.data and task.group in self._scored:
            scored = self._journal.read(self._scored[task.group])
            assert isinstance(scored, Benchmark)
            row.accuracy, row.recipe = scored.accuracy, scored.recipe
        return row


def check_reach(places: Sequence[Place]) -> None:
    """Refuse once what would fail every cell: an unknown key, or having no board in reach.

    A board that is down among others fails only its own cells.
    """
    keys = [each for each in places if isinstance(each, Key)]
    for key in keys:
        key.check()
    errors = []
    for place in () if keys else places:
        try:
            return place.check()
        except RPCError as error:
            errors.append(error)
    if errors:
        raise errors[0]
