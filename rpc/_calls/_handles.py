"""Objects that cross by reference: this end's exports, and its proxies for the other end's.

A handle is a number that is never used again. A proxy keeps its session open. Dropping one only
adds its handle to a queue, which the next message or heartbeat carries.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from packcall.ffi import DataType, Device, Function, Module, Tensor
from packcall.ffi._binding import binding
from packcall.ffi._host import Host
from packcall.rpc._errors import ProtocolError
from packcall.rpc._wire._messages import FETCH
from packcall.rpc._wire._payload import Outflow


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
            del entry  # This is outside the lock, since a destructor may be slow.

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


if TYPE_CHECKING:
    from numpy.typing import NDArray


class Endpoint(abc.ABC):
    """The other end of a session, as far as its proxies and the values sent to it need to know."""

    #: This is true if the other end is the board, so that this one is the client.
    talks_to_board: bool

    def __init__(self, name: str, released: deque[int]) -> None:
        self.name = name
        self.exports: Exports = Exports()
        #: This end has dropped these handles of the other's, and has yet to say so.
        self.released = released

    @property
    @abc.abstractmethod
    def board(self) -> Host:
        """Whose devices the session's are."""

    @abc.abstractmethod
    def call(self, target: int | str, name: str, args: Sequence[Any], flags: int = 0) -> Any:
        """Call a function by its handle, or a service by its name."""

    def ask(self, service: str, *args: Any) -> Any:
        return self.call(service, service, args)


class Proxy:
    __slots__ = ("__weakref__", "_handle", "_peer")

    def __init__(self, peer: Endpoint, handle: int) -> None:
        self._peer = peer
        self._handle = handle

    def __del__(self) -> None:
        if self._handle:
            self._peer.released.append(self._handle)

    def _detach(self) -> int:
        """Give up the handle without releasing it."""
        handle, self._handle = self._handle, 0
        return handle

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Proxy):
            return NotImplemented
        return self._peer is other._peer and self._handle == other._handle

    def __hash__(self) -> int:
        return hash(self._handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} belongs to a session, so it cannot be pickled or copied")


class RemoteObject(Proxy):
    """A Python object that the calling convention has no type for. It can only be passed back."""

    __slots__ = ("_type_name",)

    def __init__(self, peer: Endpoint, handle: int, type_name: str) -> None:
        super().__init__(peer, handle)
        self._type_name = type_name

    def __repr__(self) -> str:
        return f"<opaque {self._type_name} on {self._peer.name}>"


class RemoteFunction(Proxy, Function):
    __slots__ = ("_flags", "name")

    def __init__(self, peer: Endpoint, handle: int) -> None:
        super().__init__(peer, handle)
        self.name = "a function"  # Whoever looked it up knows better.
        self._flags = 0

    def __call__(self, *args: Any) -> Any:
        return self._peer.call(self._handle, self.name, args, self._flags)

    def __repr__(self) -> str:
        return f"<packcall.Function {self.name!r} on {self._peer.name}>"


class BorrowedFunction(RemoteFunction):
    """Uses a handle that `owner` releases, or that lasts as long as the session."""

    __slots__ = ("_owner",)

    def __init__(self, peer: Endpoint, handle: int, name: str, flags: int, owner: object) -> None:
        super().__init__(peer, handle)
        self.name, self._flags, self._owner = name, flags, owner

    def __del__(self) -> None:
        pass


class RemoteModule(Proxy, Module):
    __slots__ = ("_host", "_name")

    def __init__(self, peer: Endpoint, handle: int, name: str) -> None:
        super().__init__(peer, handle)
        self._host = peer.board
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def _find(self, name: str) -> Function | None:
        function: RemoteFunction | None = self._peer.ask("find", self, name)
        if function is not None:
            function.name = name
        return function


class RemoteTensor(Proxy, Tensor):
    __slots__ = ("_device", "_dtype", "_shape")

    def __init__(
        self, peer: Endpoint, handle: int, shape: tuple[int, ...], dtype: DataType, device: Device
    ) -> None:
        super().__init__(peer, handle)
        self._shape, self._dtype, self._device = shape, dtype, device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DataType:
        return self._dtype

    @property
    def device(self) -> Device:
        return self._device

    def numpy(self) -> NDArray[Any]:
        array: NDArray[Any] = self._peer.call("read_tensor", "numpy", (self,), FETCH)
        return array

    def _assign(self, array: NDArray[Any]) -> None:
        self._peer.call("write_tensor", "copyfrom", (self, Outflow.of_array(array)))
