"""Where work runs. Each way to reach a board is a `Place`, and `Board` is their public face.

A place is a frozen dataclass, and its fields are the options of `Reach` that it takes. To add a
way, write its class and list it in `_KINDS`.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from packcall import rpc
from packcall._arguments import Notice, Progress, StrPath, UsageError, flag, quiet, usage
from packcall._options import Reach
from packcall._options._declaring import changed, parse
from packcall.results._document import Builds
from packcall.rpc import _credentials
from packcall.rpc._arguments import check_key, split_address, tracker_in_environment
from packcall.rpc._client._adb import SCHEME, Phone
from packcall.rpc._client._lab import check_wait, make_request
from packcall.rpc._client._ssh import Destination
from packcall.rpc._runner._source import Source, TrackerSource
from packcall.rpc._server._tunnel import adb_session, ssh_session
from packcall.rpc._text import join_address
from packcall.rpc._wire._lab_messages import NATIVE, BoardSummary
from packcall.runtime._system import build, versions

_PAUSE_SECS = 0.2
_RESTART_SECS = 10.0  # A board that has served is given this long to come back.

Versions = Mapping[str, str]


@dataclass(frozen=True)
class Place(abc.ABC):
    on: str = ""  # The text of --on, as results record it.

    example: ClassVar[str] = ""  # Such a place, for a message about an option that needs one.

    @staticmethod
    def recognises(on: str) -> bool:
        """Return whether the text of --on names a place of this kind."""
        return False

    @abc.abstractmethod
    def open(self, session_timeout: float = 0, progress: Progress = quiet) -> rpc.Session:
        """Wait for the board, and return a session that may last `session_timeout` seconds."""

    @contextlib.contextmanager
    def session(self, progress: Progress = quiet) -> Iterator[rpc.Session]:
        """Hold the board for the block."""
        with self.open(0, progress) as session:
            progress("Loading", 0, None)
            yield session

    def source(self) -> Source:
        """Return what gives this place's boards to a runner."""
        return _DirectSource(self)

    @property
    def board_name(self) -> str | None:
        """The one board of several that was asked for, if any."""
        return None

    @property
    def machine(self) -> Hashable:
        """What is equal for places that are one machine, and so cannot both run at once."""
        return self

    def pinned(self, board_name: str) -> Place:
        """Return the place that always gives the board that this one gave."""
        return self

    def library(self, name: str) -> str:
        """Return the name by which the board finds a delegate's library."""
        return name

    def check(self) -> None:
        """Raise if no board of this place can be reached. One that is busy can."""
        with contextlib.suppress(rpc.BoardBusyError):
            dataclasses.replace(self, max_wait=0).open().close()  # type: ignore[call-arg]

    def software(self, progress: Progress) -> Callable[[str], Versions | None]:
        """Ask the place what it has installed, and return what gives that for a board's name."""
        source = self.source()

        def on_wait(*_: object) -> None:
            progress(source.waiting, 0, None)

        session = source.lease(0, (), on_wait)
        try:
            found: Versions = dict(session.get_function("packcall.board_facts")()["versions"])
        finally:
            source.release(session)
        return lambda name: found


@dataclass(frozen=True)
class Local(Place):
    """A private worker on this machine."""

    @staticmethod
    def recognises(on: str) -> bool:
        return not on

    def open(self, session_timeout: float = 0, progress: Progress = quiet) -> rpc.Session:
        return rpc.local_session(session_timeout)

    def check(self) -> None:
        """This machine is always in reach."""

    def software(self, progress: Progress) -> Callable[[str], Versions | None]:
        return lambda name: versions()

    def library(self, name: str) -> str:
        """The worker has a folder of its own. A bare name may be one for the loader to find."""
        return os.path.abspath(name) if os.sep in name or os.path.isfile(name) else name


@dataclass(frozen=True)
class Ssh(Place):
    """A machine on which a server is started for each session, in turn with its other servers."""

    max_wait: float | None = None

    example = "a board: give --on BOARD"

    @staticmethod
    def recognises(on: str) -> bool:
        return on.startswith("ssh://")

    def __post_init__(self) -> None:
        vars(self).update(on=f"ssh://{Destination.parse(self.on)}")
        check_wait(self.max_wait, "--max-wait")

    def open(self, session_timeout: float = 0, progress: Progress = quiet) -> rpc.Session:
        progress("", 0, None)  # ssh may want the terminal, to ask for a password.
        login, on_wait = Destination.parse(self.on), _QueueProgress(progress)
        return ssh_session(login, session_timeout, max_wait=self.max_wait, on_wait=on_wait)

    @property
    def machine(self) -> Hashable:
        login = Destination.parse(self.on)
        return "ssh", login.host.lower(), login.port or 22


@dataclass(frozen=True)
class Adb(Place):
    """An Android phone, on which a server is started for each session, as through ssh."""

    max_wait: float | None = None

    @staticmethod
    def recognises(on: str) -> bool:
        return on.startswith(SCHEME)

    def __post_init__(self) -> None:
        vars(self).update(on=str(Phone.parse(self.on)))
        check_wait(self.max_wait, "--max-wait")

    def open(self, session_timeout: float = 0, progress: Progress = quiet) -> rpc.Session:
        phone, on_wait = Phone.parse(self.on), _QueueProgress(progress)
        return adb_session(phone, session_timeout, max_wait=self.max_wait, on_wait=on_wait)

    def software(self, progress: Progress) -> Callable[[str], Versions | None]:
        """Another phone may be on the cable by now, and must not be given this one's results."""
        versions_of, model = super().software(progress), Phone.parse(self.on).find().model()
        return lambda name: versions_of(name) if name == model else None


@dataclass(frozen=True)
class Server(Place):
    """A running `packcall server`. One that is busy is waited for only up to `max_wait`."""

    credentials: Path | None = None
    max_wait: float | None = None

    example = "a server: give --on HOST:PORT"

    @staticmethod
    def recognises(on: str) -> bool:
        return ":" in on

    def __post_init__(self) -> None:
        if "@" in self.on:
            raise ValueError(f"{self.on!r} is not HOST:PORT.{_ssh_hint(self.on)}")
        vars(self).update(on=join_address(*split_address(self.on)))

    def open(self, session_timeout: float = 0, progress: Progress = quiet) -> rpc.Session:
        deadline = time.monotonic() + (self.max_wait or 0)
        while True:
            try:
                address = split_address(self.on)
                return rpc.connect(*address, session_timeout, credentials=self.credentials)
            except rpc.BoardBusyError as error:
                if time.monotonic() >= deadline:
                    raise
                progress(f"Waiting for {self.on}: {error}", 0, None)
                time.sleep(_PAUSE_SECS)

    def source(self) -> Source:
        """A job waits for a busy server, and may go to a machine with another environment."""
        found = _credentials.find(self.credentials)
        max_wait = math.inf if self.max_wait is None else self.max_wait
        return _DirectSource(Server(self.on, Path(found) if found else None, max_wait))


@dataclass(frozen=True)
class Key(Place):
    """The boards that a tracker has under one key."""

    tracker: Any = None
    board: str | None = None
    priority: int = 1
    max_wait: float | None = None
    wait_for_key: bool = False
    credentials: Path | None = None

    example = "a key: give --on KEY"

    @staticmethod
    def recognises(on: str) -> bool:
        return True

    def __post_init__(self) -> None:
        make_request(check_key(self.on), self.priority, self.board)
        check_wait(self.max_wait, "--max-wait")
        tracker = self.tracker
        if not (tracker is None or isinstance(tracker, (str, tuple))):
            raise TypeError(f'tracker is "HOST:PORT" or (host, port), not {tracker!r}')
        with usage("--tracker"):
            text = join_address(*tracker) if isinstance(tracker, tuple) else tracker
            address = split_address(text) if text else None
        if not (address := address or tracker_in_environment()):
            raise UsageError(
                f"--on {self.on!r} is not HOST:PORT, ssh://HOST or adb://. If it is a key, give "
                f"--tracker HOST:PORT or set PACKCALL_TRACKER.{_ssh_hint(self.on)}"
            )
        vars(self).update(tracker=join_address(*address))

    def open(self, session_timeout: float = 0, progress: Progress = quiet) -> rpc.Session:
        try:
            return self._tracker().request(
                self.on,
                self.priority,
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

    def source(self) -> Source:
        asked = self.board, self.priority, self.max_wait, self.wait_for_key
        return TrackerSource(self._tracker(), self.on, *asked)

    @property
    def board_name(self) -> str | None:
        return self.board

    def pinned(self, board_name: str) -> Place:
        return dataclasses.replace(self, board=board_name, wait_for_key=True)

    def check(self) -> None:
        """The tracker's own refusal names the keys, and allows for boards yet to register."""
        boards = self.boards()
        if not (self.wait_for_key or (self.board in boards if self.board else boards)):
            self.open().close()

    def software(self, progress: Progress) -> Callable[[str], Versions | None]:
        """The tracker knows each board's versions, so no board is waited for."""
        return {name: each.facts.versions for name, each in self.boards().items()}.get

    def boards(self) -> dict[str, BoardSummary]:
        """Return the key's boards that are registered now, by name."""
        everything = sorted(self._tracker().summary().boards, key=lambda each: each.name)
        return {x.name: x for x in everything if x.key == self.on and NATIVE in x.facts.protocols}

    def _tracker(self) -> rpc.TrackerSession:
        """Unlike `connect_tracker`, this leaves the first contact inside `max_wait`."""
        return rpc.TrackerSession(*split_address(self.tracker), credentials=self.credentials)


@dataclass(frozen=True)
class OpenSession(Place):
    """The caller's own session, which serves every job and stays open."""

    held: Any = None

    def open(self, session_timeout: float = 0, progress: Progress = quiet) -> rpc.Session:
        session: rpc.Session = self.held
        return session

    @contextlib.contextmanager
    def session(self, progress: Progress = quiet) -> Iterator[rpc.Session]:
        progress("Loading", 0, None)
        yield self.held

    def source(self) -> Source:
        return _OpenSource(self)

    def check(self) -> None:
        """The session has reached its board."""


# The first that recognises a text has it.
_KINDS: tuple[type[Place], ...] = Local, Ssh, Adb, Server, Key


@dataclass(frozen=True, init=False, repr=False)
class Board:
    """Says which board to run on. Making one checks its arguments, but does not connect.

    Args:
        on: A server's "HOST:PORT", a key to ask a tracker for, "ssh://[USER@]HOST[:PORT]", or a
            phone's "adb://[SERIAL]". The last two start a private server for each session. The
            default is a private worker on this machine.
        tracker: For a key, the tracker's "HOST:PORT". By default, $PACKCALL_TRACKER, or
            $TVM_TRACKER_HOST and $TVM_TRACKER_PORT.
        board: For a key, the name of the only board to accept.
        priority: For a key, higher goes first in the queue. By default, 1.
        max_wait: The most seconds to wait for a busy board. 0 takes only a free board.
        wait_for_key: For a key that no board has yet, wait rather than fail.
        credentials: For a server or a key, the file from `packcall keygen`. By default,
            $PACKCALL_CREDENTIALS.
    """

    __module__ = "packcall"

    _place: Place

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
        keywords = dict(locals())
        if not (on is None or isinstance(on, str)):
            raise TypeError(f"on is the text of --on, not {on!r}")
        vars(self).update(_place=place_of(keywords))

    def open(self, session_timeout: float = 0, *, progress: Progress | None = None) -> rpc.Session:
        """Wait for the board, and return a session that may last `session_timeout` seconds."""
        return self._place.open(session_timeout, progress or quiet)

    def __getattr__(self, name: str) -> Any:
        """Each argument is an attribute too."""
        if name not in vars(defaults := Reach()):
            raise AttributeError(f"'Board' object has no attribute {name!r}")
        return getattr(self._place, name, getattr(defaults, name))

    def __repr__(self) -> str:
        fields = dataclasses.fields(self._place)
        given = {x.name: value for x in fields if (value := getattr(self, x.name)) != x.default}
        texts = [repr(given.pop("on"))] if "on" in given else []
        texts += (f"{name}={str(x) if isinstance(x, Path) else x!r}" for name, x in given.items())
        return f"Board({', '.join(texts)})"


def place_of(keywords: Mapping[str, Any]) -> Place:
    """Return the one place that a verb's keywords name."""
    (only,) = places_of([keywords.get("on")], keywords)
    return only


def places_of(ons: Sequence[Any], keywords: Mapping[str, Any]) -> list[Place]:
    """Give each place those of the keywords that it takes. One that none takes is refused."""
    options = changed(parse(Reach, {**keywords, "on": None}))
    for name in options.keys() - taken_by(ons):
        able = next(each for each in _KINDS if each.example and name in _fields(each))
        raise UsageError(f"{flag(name)} applies only to {able.example}")
    return [_place(on, options) for on in ons]


def taken_by(ons: Sequence[Any]) -> set[str]:
    """Return the options that any of these values of `on` takes."""
    return {name for on in ons for name in _fields(_kind(on))}


def builds_of(session: rpc.Session) -> Builds:
    return Builds(build(), session._peer.control.welcome.capabilities.version)


def _fields(kind: type[Place]) -> set[str]:
    return {each.name for each in dataclasses.fields(kind)}


def _kind(on: Any) -> type[Place]:
    if isinstance(on, Board):
        return type(on._place)
    if isinstance(on, rpc.Session):
        return OpenSession
    if not (on is None or isinstance(on, str)):
        raise TypeError(f"on is a Board, its text or an open session, not {on!r}")
    if on == "":
        raise UsageError("--on is empty. To run on this machine, leave it out.")
    return next(each for each in _KINDS if each.recognises(on or ""))


def _place(on: Any, options: Mapping[str, Any]) -> Place:
    kind = _kind(on)
    taken = {name: value for name, value in options.items() if name in _fields(kind)}
    with usage():
        if isinstance(on, Board):
            return dataclasses.replace(on._place, **taken)
        if isinstance(on, rpc.Session):
            return OpenSession(on.board_name, on)
        return kind(on or "", **taken)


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


class _DirectSource(Source):
    """Gives a runner the one board of a place, so it must have one job at a time."""

    def __init__(self, place: Place) -> None:
        super().__init__(place.on)
        self._place = place

    def lease(
        self, session_timeout: float, avoid: Sequence[str], on_wait: Callable[..., None]
    ) -> rpc.Session:
        """Wait as the place does, and also while a board that has served is restarting."""

        def hear(reason: str, *_: object) -> None:
            self.waiting = str(reason)
            on_wait()

        max_wait = getattr(self._place, "max_wait", None)
        grace = _RESTART_SECS if max_wait in (None, math.inf) else max_wait
        deadline = time.monotonic() + (grace if self._proven or avoid else 0)
        while True:
            try:
                session = self._place.open(session_timeout, hear)
            except rpc.ConnectionLostError as error:
                if time.monotonic() >= deadline:
                    raise
                hear(f"Waiting for {self.key}: {error}")
                time.sleep(_PAUSE_SECS)
            else:
                self._held.add(id(session))
                return session
            finally:
                self.waiting = ""  # Any pause has passed by now.

    def learn(self, error: BaseException | None) -> None:
        super().learn(error)
        if isinstance(error, rpc.ConnectionLostError):
            self._proven = False

    def use_credentials(self, path: str) -> None:
        if isinstance(self._place, Server):
            self._place = dataclasses.replace(self._place, credentials=Path(path))


class _OpenSource(_DirectSource):
    def release(self, session: rpc.Session) -> None:
        """The session is the caller's to close."""
