"""A host is a process that has functions and devices: this one, or a worker on a board."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from packcall.ffi._function import Function


class DeviceInfo(NamedTuple):
    kind: str
    index: int  # type: ignore[assignment]  # It hides tuple.index, which nobody wants here.
    name: str
    driver_version: str | None


class Host(abc.ABC):
    name: str
    """What messages call it."""

    @abc.abstractmethod
    def get_function(self, name: str) -> Function:
        """Return a global function, or raise ValueError."""

    @abc.abstractmethod
    def devices(self) -> Iterable[DeviceInfo]: ...

    def fetching(self, function: Function) -> Function:
        """Return `function` in a form whose tensor results arrive in this process."""
        return function

    def map(
        self, function: Function, calls: Iterable[Sequence[Any]], ready: Callable[[], bool]
    ) -> Iterator[Any]:
        """Yield `function(*args)` for each of `calls`, in order.

        While `ready()`, a remote host may take the next call before the last result is yielded.
        """
        return itertools.starmap(function, calls)

    def cached(self, data: bytes) -> object:
        """Return an argument that arrives as `data`. It is sent only if the host lacks it."""
        return data
