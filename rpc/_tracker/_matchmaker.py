"""Who gets which board. There are no sockets or timers here.

A grant has two steps: a free board is asked to keep itself for the first waiter that it suits, and
only when it agrees is the waiter told. Between any two calls:

- A board is paired with at most one waiter, and a waiter with at most one board.
- No available board suits an unpaired waiter.
- A waiter keeps its rank until it is told the outcome, whatever becomes of the boards.
- A board that has been asked is not asked again before it answers.

A grant touches only its own board and waiter. Nobody is told that the queue has moved: an agent
asks for a waiter's `changed_standing` as often as it cares to.
"""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Callable

from packcall.rpc._tracker._pool import (
    Board,
    BoardAgent,
    BoardRequest,
    Pool,
    Waiter,
    WaiterAgent,
    full_name,
)
from packcall.rpc._wire._codec import TOKEN_SIZE
from packcall.rpc._wire._lab_messages import (
    NATIVE,
    BoardSummary,
    Grant,
    Holding,
    NoBoard,
    Register,
    Request,
    Status,
    Summary,
    WaiterSummary,
    Waiting,
)

MAX_HOLDINGS = 8  # A waiter is told of this many of its boards' holders.


class Matchmaker:
    """It starts in a grace, in which a request that no board matches waits instead of failing."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._pools: dict[str, Pool] = {}
        self._instances: dict[bytes, Board] = {}
        self._serials = itertools.count()
        self._in_grace = True
        # These wait only because of the grace.
        self._unmatched: dict[tuple[str, BoardRequest], set[Waiter]] = {}

    def begin_grace(self) -> None:
        self._in_grace = True

    def end_grace(self) -> None:
        self._in_grace = False
        for waiter in [waiter for waiters in self._unmatched.values() for waiter in waiters]:
            self.remove_waiter(waiter)
            waiter.agent.conclude(self._no_board(waiter))

    # Boards

    def add_board(self, agent: BoardAgent, entry: Register, origin: str) -> Board:
        """It replaces an entry from the same server, or from one that had its name and address."""
        board = Board(agent, entry, entry.host or origin, self._clock())
        pool = self._pools.setdefault(entry.key, Pool())
        stale = set(self._same_place(entry, origin))
        if entry.instance in self._instances:
            stale.add(self._instances[entry.instance])
        pool.boards.add(
            board
        )  # This is first, as a gap would send waiters to boards that they avoid.
        for each in stale:
            self.remove_board(each)
            each.agent.replace()
        if entry.instance:
            self._instances[entry.instance] = board
        for wanted in board.satisfies:
            self._unmatched.pop((entry.key, wanted), None)
        self._place_board(board)
        return board

    def rival(self, entry: Register, origin: str) -> BoardAgent | None:
        """Return the agent of another server whose entry `add_board` would replace."""
        others = (
            each
            for each in self._same_place(entry, origin)
            if each.entry.instance != entry.instance
        )
        return next((each.agent for each in others), None)

    def _same_place(self, entry: Register, origin: str) -> list[Board]:
        name, pool = full_name(entry, origin), self._pools.get(entry.key)
        return [each for each in pool.boards[name] if each.full_name == name] if pool else []

    def has_key(self, key: str) -> bool:
        return key in self._pools and bool(self._pools[key].boards[None])

    def report(self, board: Board, status: Status) -> None:
        if not board.listed:
            return
        board.status, board.status_time = status, self._clock()
        refused = None
        if status.token == board.token:  # Any other was sent before the board heard the question.
            board.token = None
            if (waiter := board.waiter) and status.state == "reserved" and status.kept:
                self._grant(board, waiter, status.token)
            else:
                refused = self._unpair(board)
        if refused:
            self._place_waiter(refused)
        self._place_board(board)

    def set_stalled(self, board: Board, stalled: bool) -> None:
        """A board that is slow to answer gets no waiters, and does not hold up the one it has."""
        if board.listed and board.stalled != stalled:
            board.stalled = stalled
            self._place_board(board)
            if waiter := self._withdraw(board):
                self._place_waiter(waiter)

    def remove_board(self, board: Board) -> None:
        """Those who wait for it go on waiting, even if it was the last of its key."""
        if not board.listed:
            return
        board.listed = False
        self._instances.pop(board.entry.instance, None)
        pool = self._pools[board.entry.key]
        pool.boards.discard(board)
        pool.free.discard(board)
        if waiter := self._unpair(board):
            pool.add_unpaired(waiter)
        if pool.free[None]:  # Some may now have no choice but a board that they avoid.
            for waiter in pool.unpaired_for(board):
                if other := pool.board_for(waiter):
                    pool.remove_unpaired(waiter)
                    self._pair(pool, other, waiter)
        self._prune(board.entry.key)

    # Waiters

    def add_waiter(self, agent: WaiterAgent, request: Request, protocol: str = NATIVE) -> Waiter:
        waiter = Waiter(agent, request, protocol, self._clock(), next(self._serials))
        pool = self._pools.get(waiter.key)
        if not (request.wait_for_key or (pool and pool.boards[waiter.wanted])):
            if not self._in_grace:
                agent.conclude(self._no_board(waiter))
                return waiter
            self._unmatched.setdefault((waiter.key, waiter.wanted), set()).add(waiter)
        if not pool:
            pool = self._pools[waiter.key] = Pool()
        pool.queue.add(waiter)
        waiter.queued = True
        self._place_waiter(waiter)
        return waiter

    def remove_waiter(self, waiter: Waiter) -> None:
        if not waiter.queued:
            return
        waiter.queued = False
        pool = self._pools[waiter.key]
        pool.queue.remove(waiter)
        if waiter.board:
            self._withdraw(waiter.board)
        else:
            pool.remove_unpaired(waiter)
        if alike := self._unmatched.get((waiter.key, waiter.wanted)):
            alike.discard(waiter)
            if not alike:
                del self._unmatched[waiter.key, waiter.wanted]
        self._prune(waiter.key)

    # Questions

    def standing(self, waiter: Waiter) -> Waiting:
        """Of a waiter that is still queued. Its place is among all who wait for its key."""
        pool, now = self._pools[waiter.key], self._clock()
        boards = pool.boards[waiter.wanted]
        holdings = [
            Holding(pool.label(board), board.status.holder, board.held_secs(now))
            for board in itertools.islice(boards, MAX_HOLDINGS)
            if board.status.state != "free"
        ]
        return Waiting(pool.queue.ahead_of(waiter) + 1, len(boards), holdings)

    def changed_standing(self, waiter: Waiter) -> Waiting | None:
        """Its standing, unless only time has passed since it was last given here."""
        pool = self._pools[waiter.key]
        boards = pool.boards[waiter.wanted]
        statuses = [board.status for board in itertools.islice(boards, MAX_HOLDINGS)]
        essentials = pool.queue.ahead_of(waiter), len(boards), statuses
        if essentials == waiter.reported:
            return None
        waiter.reported = essentials
        return self.standing(waiter)

    def summary(self) -> Summary:
        summary, now = Summary([], []), self._clock()
        for key, pool in sorted(self._pools.items()):
            summary.boards += [
                BoardSummary(
                    pool.label(board),
                    key,
                    board.host,
                    board.entry.port,
                    board.status.state,
                    board.status.holder,
                    board.held_secs(now),
                    board.entry.facts,
                )
                for board in sorted(pool.boards[None], key=pool.label)
            ]
            summary.waiters += [
                WaiterSummary(key, waiter.holder, waiter.priority, waiter.name, now - waiter.since)
                for waiter in pool.queue
            ]
        return summary

    def _no_board(self, waiter: Waiter) -> NoBoard:
        keys = sorted(key for key, pool in self._pools.items() if pool.boards[None])
        pool = self._pools.get(waiter.key) or Pool()
        with_key, foreign = pool.boards[None], pool.boards[waiter.name]
        return NoBoard(keys, sorted(map(pool.label, with_key)), sorted(map(pool.label, foreign)))

    # Pairing

    def _place_board(self, board: Board) -> None:
        pool = self._pools[board.entry.key]
        if not board.available:
            pool.free.discard(board)
        elif waiter := pool.waiter_for(board):
            pool.remove_unpaired(waiter)
            self._pair(pool, board, waiter)
        else:
            pool.free.add(board)

    def _place_waiter(self, waiter: Waiter) -> None:
        pool = self._pools[waiter.key]
        if board := pool.board_for(waiter):
            self._pair(pool, board, waiter)
        else:
            pool.add_unpaired(waiter)

    def _pair(self, pool: Pool, board: Board, waiter: Waiter) -> None:
        pool.free.discard(board)
        board.waiter, waiter.board = waiter, board
        board.token = secrets.token_bytes(TOKEN_SIZE)
        board.agent.reserve(board.token, waiter.holder)

    def _unpair(self, board: Board) -> Waiter | None:
        waiter, board.waiter = board.waiter, None
        if waiter:
            waiter.board = None
        return waiter

    def _withdraw(self, board: Board) -> Waiter | None:
        if board.waiter and board.token:
            board.agent.unreserve(board.token)
        return self._unpair(board)

    def _grant(self, board: Board, waiter: Waiter, token: bytes) -> None:
        pool = self._pools[waiter.key]
        self._unpair(board)
        pool.queue.remove(waiter)
        waiter.queued = False
        waiter.agent.conclude(Grant(pool.label(board), board.host, board.entry.port, token))

    def _prune(self, key: str) -> None:
        pool = self._pools[key]
        if not (pool.queue or pool.boards[None]):
            del self._pools[key]
