"""`Board`: the one way to say where work runs, and how to wait for it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Union

from packcall import rpc
from packcall._arguments import Notice, Progress, StrPath, UsageError, flag, quiet, take, usage
from packcall.rpc._arguments import check_key, split_address, tracker_in_environment
from packcall.rpc._client._lab import check_wait, make_request
from packcall.rpc._client._ssh import Destination
from packcall.rpc._server._tunnel import ssh_session
from packcall.rpc._text import join_address

Kind = Literal["private", "ssh", "server", "key"]

#: The kinds of board that have a use for each option.
_USES: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys(["tracker", "board", "priority", "max_wait", "wait_for_key"], ("key",)),
    "credentials": ("server", "key"),
}
KEYWORDS = "on", *_USES


@dataclasses.dataclass(frozen=True, init=False)
class Board:
    """Where to run. Making one checks its arguments, and reaches nothing.

    Args:
        on: A server's "HOST:PORT", "ssh://[USER@]HOST[:PORT]" to start one for each session, or
            the key to ask a tracker for. By default, a private worker on this machine.
        tracker: For a key, the tracker's "HOST:PORT". By default, $PACKCALL_TRACKER, or
            $TVM_TRACKER_HOST and $TVM_TRACKER_PORT.
        board: For a key, the name of the one board that will do.
        priority: For a key, higher goes first in the queue. By default, 1.
        max_wait: For a key, the most seconds to queue. 0 takes only a free board.
        wait_for_key: For a key that no board has yet, wait rather than fail.
        credentials: For a server or a key, the file from `packcall keygen`. By default,
            $PACKCALL_CREDENTIALS.
    """

    __module__ = "packcall"

    on: str
    tracker: str | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool
    credentials: StrPath | None

    def __init__(
        self,
        on: str | None = None,
        *,
        tracker: str | tuple[str, int] | None = None,
        board: str | None = None,
        priority: int | None = None,
        max_wait: float | None = None,
        wait_for_key: bool = False,
        credentials: StrPath | None = None,
    ) -> None:
        if not (tracker is None or isinstance(tracker, (str, tuple))):
            raise TypeError(f'tracker is "HOST:PORT" or (host, port), not {tracker!r}')
        with usage():
            vars(self).update(
                on="" if on is None else spelled(on),
                tracker=join_address(*tracker) if isinstance(tracker, tuple) else tracker,
                board=board,
                priority=priority,
                max_wait=check_wait(max_wait, "max_wait"),
                wait_for_key=bool(wait_for_key),
                credentials=credentials,
            )
            _refuse_unused(self._options, [self._kind])
            if self._kind == "key":
                make_request(self.on, self._priority, board)
                vars(self).update(tracker=join_address(*self._tracker_address()))

    def open(self, session_timeout: float = 0, *, progress: Progress | None = None) -> rpc.Session:
        """Wait for the board, and return a session that may last `session_timeout` seconds."""
        progress = progress or quiet
        if self._kind == "private":
            return rpc.local_session(session_timeout)
        if self._kind == "ssh":
            progress("", 0, None)  # ssh may want the terminal, to ask for a password.
            return ssh_session(Destination.parse(self.on), session_timeout)
        if self._kind == "server":
            host, port = split_address(self.on)
            return rpc.connect(host, port, session_timeout, credentials=self.credentials)
        try:
            return self._tracker().request(
                self.on,
                self._priority,
                session_timeout,
                self.max_wait,
                board=self.board,
                wait_for_key=self.wait_for_key,
                on_wait=_QueueProgress(progress),
            )
        except rpc.NoBoardError as error:
            if hint := _ssh_hint(self.on):
                raise rpc.NoBoardError(f"{error}{hint}") from None
            raise

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in self._options.items()]
        return f"Board({', '.join([repr(self.on)] * bool(self.on) + given)})"

    @property
    def _kind(self) -> Kind:
        return kind_of(self.on)

    @property
    def _options(self) -> dict[str, Any]:
        return _given({name: getattr(self, name) for name in _USES})

    @property
    def _priority(self) -> int:
        return 1 if self.priority is None else self.priority

    def _with(self, **options: Any) -> Board:
        return Board(self.on or None, **{**self._options, **options})

    def _tracker(self) -> rpc.TrackerSession:
        """Unlike `connect_tracker`, this leaves the first contact inside `max_wait`."""
        return rpc.TrackerSession(*self._tracker_address(), credentials=self.credentials)

    def _tracker_address(self) -> tuple[str, int]:
        if address := split_address(self.tracker) if self.tracker else tracker_in_environment():
            return address
        raise UsageError(
            f"--on {self.on!r} is not HOST:PORT or ssh://HOST. If it is a key, give --tracker "
            f"HOST:PORT or set PACKCALL_TRACKER.{_ssh_hint(self.on)}"
        )


#: A board to open for one job, or a session that stays open after it.
Place = Union[Board, rpc.Session]
On = Union[Place, str, None]


def spelled(on: str) -> str:
    """Check the text of --on, and return it as results record it."""
    if not isinstance(on, str):
        raise TypeError(f"on is a Board, its text or an open session, not {on!r}")
    if on.startswith("ssh://"):
        return f"ssh://{Destination.parse(on)}"
    if "@" in on and ":" in on:
        raise ValueError(f"{on!r} is not HOST:PORT.{_ssh_hint(on)}")
    return join_address(*split_address(on)) if ":" in on else check_key(on)


def kind_of(on: str) -> Kind:
    if on.startswith("ssh://"):
        return "ssh"
    return "server" if ":" in on else "key" if on else "private"


def place(options: dict[str, Any]) -> Place:
    """Take a verb's `on`, and the keywords that go with it, out of `options`."""
    (only,) = places([options.pop("on", None)], take(options, _USES))
    return only


def places(ons: Sequence[On], options: Mapping[str, Any]) -> list[Place]:
    """Give each board the options that it has a use for. One that none can use is refused."""
    options = _given(options)
    boards = [each for each in ons if not isinstance(each, rpc.Session)]
    with usage():
        texts = [
            on.on if isinstance(on, Board) else "" if on is None else spelled(on) for on in boards
        ]
    _refuse_unused(options, list(map(kind_of, texts)))
    made = []
    for on, text in zip(boards, texts):
        usable = {name: value for name, value in options.items() if kind_of(text) in _USES[name]}
        made.append(on._with(**usable) if isinstance(on, Board) else Board(on, **usable))
    return [each if isinstance(each, rpc.Session) else made.pop(0) for each in ons]


def is_private(where: Place) -> bool:
    return isinstance(where, Board) and not where.on


@contextlib.contextmanager
def session_on(where: Place, progress: Progress, timeout: float = 0) -> Iterator[rpc.Session]:
    """Open a board for the block. A session that the caller gave is left open."""
    with contextlib.ExitStack() as opened:
        if isinstance(where, Board):
            where = opened.enter_context(where.open(timeout, progress=progress))
        progress("Loading", 0, None)
        yield where


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not (value is None or value is False)}


def _refuse_unused(options: Mapping[str, Any], kinds: Sequence[Kind]) -> None:
    for name in options:
        if not set(kinds) & set(_USES[name]):
            what, how = ("a key", "KEY") if _USES[name] == ("key",) else ("a server", "HOST:PORT")
            raise UsageError(f"{flag(name)} applies only to {what}: give --on {how}")


def _ssh_hint(text: str) -> str:
    """A key may have an @ in it, but a login is likelier."""
    return f" To log in through ssh, give --on ssh://{text}" if "@" in text else ""


class _QueueProgress:
    """Reports each status of a wait, as a `Notice` if more than its clocks has changed."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._last: object = None

    def __call__(self, status: rpc.QueueStatus) -> None:
        holders = [(each.board, each.holder) for each in status.holdings]
        gist = status.tracker_away or (status.place, status.boards, holders, status.trouble)
        self._progress(str(status) if gist == self._last else Notice(status), 0, None)
        self._last = gist
