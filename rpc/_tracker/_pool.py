"""Boards and waiters as the matchmaker knows them, indexed so that a partner needs no search.

Both are filed by request: a waiter under its own, and a board under each that it meets. Only
`avoid` makes a look-up step over anything.

An agent passes the matchmaker's decisions on. Its methods do not block or raise, and they do not
call the matchmaker: an answer, even one that needs no network, comes after they return.
"""

from __future__ import annotations

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Optional, Protocol, Union

from packcall.rpc._text import join_address
from packcall.rpc._wire._lab_messages import MAX_NAME, Grant, NoBoard, Register, Request

Name = Optional[str]  # This names a board, or is None for any.
# A waiter's request also says which protocol the board must speak.
BoardRequest = Union[Name, tuple[str, Name]]
Rank = tuple[int, float, int]  # The least is served first. No two are equal.

_MAX_AGE = 1e9  # A peer may claim any age, even an infinite one.


class BoardAgent(Protocol):
    def reserve(self, token: bytes, holder: str) -> None:
        """Ask the board to keep itself for `holder`. It answers with a status that has `token`."""

    def unreserve(self, token: bytes) -> None:
        """Nobody will come with `token`."""

    def replace(self) -> None:
        """The server has registered again, and this entry is gone."""


class WaiterAgent(Protocol):
    def conclude(self, outcome: Grant | NoBoard) -> None:
        """The wait is over. This is called at most once."""


def full_name(entry: Register, origin: str) -> str:
    return f"{entry.name}@{join_address(entry.host or origin, entry.port)}"[-MAX_NAME:]


class Board:
    """It answers to its name, which others may share, and to NAME@HOST:PORT, which is its own."""

    def __init__(self, agent: BoardAgent, entry: Register, host: str, now: float) -> None:
        self.agent = agent
        self.entry = entry
        self.host = host
        self.full_name = full_name(entry, host)
        self.names = None, entry.name, self.full_name
        spoken = itertools.product(entry.facts.protocols, self.names)
        self.satisfies: tuple[BoardRequest, ...] = (
            *self.names,
            *spoken,
        )  # It meets these requests.
        self.status = entry.status
        self.status_time = now
        self.listed = True
        self.stalled = False
        self.token: bytes | None = None  # It has yet to answer this reservation.
        self.waiter: Waiter | None = None  # The reservation is for this waiter.

    @property
    def available(self) -> bool:
        idle = self.status.state == "free" and self.token is None
        return idle and self.listed and not self.stalled

    def held_secs(self, now: float) -> float:
        if self.status.state == "free":
            return 0.0
        return min(self.status.held_secs, _MAX_AGE) + now - self.status_time


class Waiter:
    def __init__(
        self, agent: WaiterAgent, request: Request, protocol: str, now: float, serial: int
    ) -> None:
        self.agent = agent
        self.key = request.key
        self.holder = request.holder
        self.priority = request.priority
        self.name: Name = request.board
        self.wanted: BoardRequest = protocol, request.board
        self.avoid = frozenset(request.avoid)
        self.since = now - min(request.waited_secs, _MAX_AGE)
        self.rank: Rank = (-request.priority, self.since, serial)
        self.queued = False
        self.reported: object = None  # This sums up the standing that it was last sent.
        self.board: Board | None = None  # This board has been asked to keep itself.

    def avoids(self, board: Board) -> bool:
        return not self.avoid.isdisjoint(board.names)


class WaiterQueue:
    """Waiters, in the order in which they are served."""

    def __init__(self) -> None:
        self._ranks: list[Rank] = []
        self._waiters: list[Waiter] = []

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._waiters)

    def __len__(self) -> int:
        return len(self._waiters)

    def ahead_of(self, waiter: Waiter) -> int:
        return bisect.bisect_left(self._ranks, waiter.rank)

    def add(self, waiter: Waiter) -> None:
        index = self.ahead_of(waiter)
        self._ranks.insert(index, waiter.rank)
        self._waiters.insert(index, waiter)

    def remove(self, waiter: Waiter) -> None:
        index = self.ahead_of(waiter)
        del self._ranks[index], self._waiters[index]


class BoardIndex:
    """Boards by request, in the order in which they were added."""

    def __init__(self) -> None:
        # A plain dict is slow to find its first item after many have been taken from the front.
        self._boards: dict[BoardRequest, OrderedDict[Board, None]] = {}

    def __getitem__(self, wanted: BoardRequest) -> Collection[Board]:
        return self._boards.get(wanted, ())

    def add(self, board: Board) -> None:
        for wanted in board.satisfies:
            self._boards.setdefault(wanted, OrderedDict())[board] = None

    def discard(self, board: Board) -> None:
        for wanted in board.satisfies:
            if boards := self._boards.get(wanted):
                boards.pop(board, None)
                if not boards:
                    del self._boards[wanted]


class Pool:
    def __init__(self) -> None:
        self.boards = BoardIndex()
        self.free = BoardIndex()  # These are available. The longest idle is first.
        self.queue = WaiterQueue()
        self._unpaired: dict[BoardRequest, WaiterQueue] = {}  # No board is being asked for these.

    def label(self, board: Board) -> str:
        """The shortest name that means this board alone."""
        name = board.entry.name
        return name if len(self.boards[name]) == 1 else board.full_name

    def add_unpaired(self, waiter: Waiter) -> None:
        self._unpaired.setdefault(waiter.wanted, WaiterQueue()).add(waiter)

    def remove_unpaired(self, waiter: Waiter) -> None:
        queue = self._unpaired[waiter.wanted]
        queue.remove(waiter)
        if not queue:
            del self._unpaired[waiter.wanted]

    def board_for(self, waiter: Waiter) -> Board | None:
        for board in self.free[waiter.wanted]:
            if self._suits(board, waiter):
                return board
        return None

    def waiter_for(self, board: Board) -> Waiter | None:
        first = None
        for wanted in board.satisfies:
            for waiter in self._unpaired.get(wanted, ()):
                if first and first.rank < waiter.rank:
                    break
                if self._suits(board, waiter):
                    first = waiter
                    break
        return first

    def unpaired_for(self, board: Board) -> list[Waiter]:
        """Those whose request it meets, in order."""
        queues = (self._unpaired.get(wanted, ()) for wanted in set(board.satisfies))
        return sorted((waiter for queue in queues for waiter in queue), key=lambda each: each.rank)

    def _suits(self, board: Board, waiter: Waiter) -> bool:
        return not waiter.avoids(board) or all(map(waiter.avoids, self.boards[waiter.wanted]))
