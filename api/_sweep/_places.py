"""Where cells run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Union

from packcall.rpc import _credentials
from packcall.rpc._client._lab import TrackerSession
from packcall.rpc._client._ssh import Destination
from packcall.rpc._errors import NoBoardError
from packcall.rpc._runner._direct import DirectSource
from packcall.rpc._runner._source import Source, TrackerSource
from packcall.rpc._text import join_address, listed
from packcall.rpc._wire._lab_messages import NATIVE

Where = Union[Destination, tuple[str, int], str, None]


class Place(NamedTuple):
    """A machine over ssh, a server, a key and perhaps one of its boards, or a private worker."""

    where: Where
    board: str | None = None

    @property
    def on(self) -> str:
        if isinstance(self.where, Destination):
            return f"ssh://{self.where}"
        return join_address(*self.where) if isinstance(self.where, tuple) else self.where or ""

    @property
    def is_key(self) -> bool:
        return isinstance(self.where, str)

    @property
    def machine(self) -> object:
        """Equal for two logins to one machine, whose private servers know nothing of each other."""
        if isinstance(self.where, Destination):
            return "ssh", self.where.host.lower(), self.where.port or 22
        return self


class Access(NamedTuple):
    """How boards are asked for. There is a `tracker` if any place is a key."""

    tracker: TrackerSession | None
    credentials: str | None
    priority: int
    max_wait: float | None
    wait_for_key: bool

    def source(self, place: Place) -> Source:
        if isinstance(place.where, str):
            asked = place.board, self.priority, self.max_wait, self.wait_for_key
            return TrackerSource(self.tracker, place.where, *asked)
        credentials = _credentials.find(self.credentials)
        return DirectSource(place.on, place.where, credentials, self.max_wait)

    def boards(self) -> dict[str, list[str]]:
        """The names of the tracker's boards, by key."""
        by_key: dict[str, list[str]] = {}
        for board in self.tracker.summary().boards if self.tracker else ():
            if NATIVE in board.facts.protocols:
                by_key.setdefault(board.key, []).append(board.name)
        return by_key

    def places(self, on: Iterable[Where], names: Sequence[str], each_board: bool) -> list[Place]:
        """A key is one place, unless some or all of its boards are asked for by name."""
        places = list(dict.fromkeys(map(Place, on))) or [Place(None)]
        if not (names or each_board):
            return places
        keys = [place.on for place in places if place.is_key]
        if each_board or len(keys) > 1:
            named = list(self._named(keys, names))
        else:
            named = [Place(keys[0], name) for name in dict.fromkeys(names)]
        return [*named, *(place for place in places if not place.is_key)]

    def _named(self, keys: Sequence[str], names: Sequence[str]) -> Iterator[Place]:
        by_key = self.boards()
        for key in keys:
            if key not in by_key:
                known = f"Its keys are {listed(sorted(by_key))}." if by_key else "It has none."
                raise NoBoardError(f"the tracker has no board with the key {key!r}. {known}")
        present = sorted(name for key in keys for name in by_key[key])
        if absent := [name for name in names if name not in present]:
            raise NoBoardError(
                f"those keys have no board named {listed(absent)}. They have {listed(present)}."
            )
        for key in keys:
            chosen = [name for name in sorted(by_key[key]) if not names or name in names]
            yield from [Place(key, name) for name in chosen] or [Place(key)]
