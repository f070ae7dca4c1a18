"""Where a sweep's cells run, as sources of boards for its runners."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from packcall import rpc
from packcall._board import Board, Place, kind_of
from packcall.rpc import BoardBusyError, ConnectionLostError, NoBoardError, _credentials
from packcall.rpc._client._ssh import Destination
from packcall.rpc._runner._source import Source, TrackerSource
from packcall.rpc._text import listed
from packcall.rpc._wire._lab_messages import NATIVE

_PAUSE = 0.2
_RESTART = 10.0  # A board that has served is given this long to come back.


def name_of(place: Place) -> tuple[str, str | None]:
    """The `on` and `board` of a place's cells."""
    return (place.on, place.board) if isinstance(place, Board) else (place.board_name, None)


def is_key(place: Place) -> bool:
    return isinstance(place, Board) and place._kind == "key"


def machine_of(place: Place) -> object:
    """Two logins to one machine are one, as their private servers know nothing of each other."""
    if isinstance(place, Board) and place._kind == "ssh":
        login = Destination.parse(place.on)
        return "ssh", login.host.lower(), login.port or 22
    return place


def source_of(place: Place, max_wait: float | None) -> Source:
    """`max_wait` is for a server that is busy. A key has its own."""
    if not isinstance(place, Board):
        return _OpenSource(place)
    if place._kind != "key":
        return DirectSource(place.on, _credentials.find(place.credentials), max_wait)
    asked = place.board, place._priority, place.max_wait, place.wait_for_key
    return TrackerSource(place._tracker(), place.on, *asked)


def boards_with_key(key: Board) -> list[str]:
    boards = key._tracker().summary().boards
    return sorted(x.name for x in boards if x.key == key.on and NATIVE in x.facts.protocols)


def by_name(places: Sequence[Place], names: Sequence[str], each_board: bool) -> list[Place]:
    """A key is one place, unless some or all of its boards are asked for by name."""
    keys = [each for each in places if isinstance(each, Board) and is_key(each)]
    if not (names or each_board):
        return list(places)
    if each_board or len(keys) > 1:
        named = list(_named(keys, names))
    else:
        named = [keys[0]._with(board=name) for name in dict.fromkeys(names)]
    return [*named, *(each for each in places if not is_key(each))]


def _named(keys: Sequence[Board], names: Sequence[str]) -> Iterator[Board]:
    for key in keys:
        _check_key(key._with(wait_for_key=False))
    by_key = {key: boards_with_key(key) for key in keys}
    present = sorted(name for found in by_key.values() for name in found)
    if absent := [name for name in names if name not in present]:
        raise NoBoardError(
            f"those keys have no board named {listed(absent)}. They have {listed(present)}."
        )
    for key, found in by_key.items():
        chosen = [name for name in found if not names or name in names]
        yield from [key._with(board=name) for name in chosen] or [key]


def check_reach(places: Sequence[Place]) -> None:
    """Refuse once what would fail every cell: an unknown key, or having no board in reach.

    A board that is down among others fails only its own cells.
    """
    boards = [each for each in places if isinstance(each, Board)]
    for key in filter(is_key, boards):
        _check_key(key)
    errors = []
    if all(isinstance(each, Board) and each._kind in ("server", "ssh") for each in places):
        for board in boards:
            try:
                with contextlib.suppress(BoardBusyError):
                    board.open().close()
                return
            except rpc.RPCError as error:
                errors.append(error)
    if errors:
        raise errors[0]


def _check_key(key: Board) -> None:
    """The tracker's own refusal names the keys, and allows for boards that are yet to register."""
    names = boards_with_key(key)
    if not (key.wait_for_key or (key.board in names if key.board else names)):
        key.open().close()


class _OpenSource(Source):
    """The caller's own session, which serves every cell and stays open."""

    def __init__(self, session: rpc.Session) -> None:
        super().__init__(session.board_name)
        self._session = session

    def lease(
        self, session_timeout: float, avoid: Sequence[str], on_wait: Callable[..., None]
    ) -> rpc.Session:
        return self._session

    def release(self, session: rpc.Session) -> None:
        """The session is the caller's to close."""

    def use_credentials(self, path: str) -> None:
        """An open session needs none."""


class DirectSource(Source):
    """A machine over ssh, a server or a private worker, whose `key` is the text of --on.

    Only a server refuses a second session, so give this one job at a time.
    """

    def __init__(self, on: str, credentials: str | None, wait_timeout: float | None) -> None:
        super().__init__(on)
        self._credentials, self._wait_timeout = credentials, wait_timeout

    def lease(
        self, session_timeout: float, avoid: Sequence[str], on_wait: Callable[..., None]
    ) -> rpc.Session:
        started = time.monotonic()
        while True:
            try:
                session = self._open(session_timeout)
            except (BoardBusyError, ConnectionLostError) as error:
                limit = self._wait_timeout
                if isinstance(error, ConnectionLostError):
                    limit = _RESTART if limit is None else limit
                    limit = limit if self._proven or avoid else 0
                if limit is not None and time.monotonic() - started >= limit:
                    self.waiting = ""
                    raise
                self.waiting = f"Waiting for {self.key}: {error}"
                on_wait()
                time.sleep(_PAUSE)
            else:
                self.waiting = ""
                self._held.add(id(session))
                return session

    def learn(self, error: BaseException | None) -> None:
        super().learn(error)
        if isinstance(error, ConnectionLostError):
            self._proven = False

    def use_credentials(self, path: str) -> None:
        self._credentials = path

    def _open(self, session_timeout: float) -> rpc.Session:
        credentials = self._credentials if kind_of(self.key) == "server" else None
        return Board(self.key or None, credentials=credentials).open(session_timeout)
