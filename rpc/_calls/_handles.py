"""The objects that the other end has handles to. A handle is a number that is never used again."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from packcall.ffi._binding import binding
from packcall.rpc._errors import ProtocolError


@dataclass
class _Entry:
    value: Any
    references: int = 0


class Exports:
    """Each `add` is undone by one `release`. While an object is held, its handle stays the same."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._handles: dict[Hashable, int] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()  # A finaliser may make a call at any point.

    def __contains__(self, value: object) -> bool:
        return _identity(value) in self._handles

    def __getitem__(self, handle: int) -> Any:
        return (self._entries.get(handle) or self._entry(handle)).value

    def add(self, value: object) -> int:
        with self._lock:
            handle = self._handles.setdefault(_identity(value), next(self._numbers))
            self._entries.setdefault(handle, _Entry(value)).references += 1
            return handle

    def release(self, handles: Iterable[int]) -> None:
        for handle in handles:
            with self._lock:
                entry = self._entry(handle)
                entry.references -= 1
                if not entry.references:
                    del self._entries[handle], self._handles[_identity(entry.value)]
            del entry  # Outside the lock, since a destructor may be slow.

    def clear(self) -> None:
        with self._lock:
            dropped = self._entries, self._handles
            self._entries, self._handles = {}, {}
        del dropped

    def _entry(self, handle: int) -> _Entry:
        try:
            return self._entries[handle]
        except KeyError:
            raise ProtocolError(f"the peer used handle {handle}, which it does not hold") from None


def _identity(value: object) -> Hashable:
    """A native object may have many wrappers, which are equal."""
    return value if isinstance(value, binding.Object) else id(value)


def drain(released: deque[int], most: int) -> list[int]:
    """Take handles from a queue that other threads also take from."""
    taken: list[int] = []
    with contextlib.suppress(IndexError):
        while released and len(taken) < most:
            taken.append(released.popleft())
    return taken
