"""Objects that cross by reference: this end's exports, and its proxies for the other end's.

A handle is a number that is never used again. A proxy keeps its session open. Dropping one only
adds its handle to a queue, which the next message or heartbeat carries.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from packcall.ffi import DataType, Device, Function, Module, Tensor
from packcall.ffi._binding import binding
from packcall.ffi._host import Host
from packcall.rpc._errors import ProtocolError, RPCError
from packcall.rpc._wire._messages import FETCH
from packcall.rpc._wire._payload import Outflow, Progress

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Exports(dict[int, Any]):
    """The objects that the other end holds, by handle.

    Each `add` is undone by one `release`. While an object is held, its handle stays the same.
    """

    def __init__(self) -> None:
        self._handles: dict[Hashable, int] = {}
        self._references: Counter[int] = Counter()
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()  # A finaliser may make a call at any point.

    def __missing__(self, handle: int) -> NoReturn:
        raise ProtocolError(f"the peer used handle {handle}, which it does not hold")

    def holds(self, value: object) -> bool:
        return _identity(value) in self._handles

    def add(self, value: object) -> int:
        with self._lock:
            handle = self._handles.setdefault(_identity(value), next(self._numbers))
            self._references[handle] += 1
            self.setdefault(handle, value)
            return handle

    def release(self, handles: Iterable[int]) -> None:
        for handle in handles:
            with self._lock:
                value = self[handle]
                self._references[handle] -= 1
                if not self._references[handle]:
                    del self[handle], self._references[handle], self._handles[_identity(value)]
            del value  # This is outside the lock, since a destructor may be slow.

    def clear(self) -> None:
        with self._lock:
            dropped = [*self.values()]
            super().clear()
            self._handles, self._references = {}, Counter()
        del dropped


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


class Endpoint(abc.ABC):
    """The other end of a session, as far as its channels, proxies and values need to know."""

    #: This is true if the other end is the board, so that this one is the client.
    talks_to_board: bool
    services: Mapping[str, Callable[..., Any]] = {}
    progress: Progress | None = None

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

    @abc.abstractmethod
    def call_each(self, function: RemoteFunction, calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """Do what `Function.map` says."""

    @abc.abstractmethod
    def fail(self, channel: Any, error: BaseException) -> NoReturn:
        """Give up a channel on which an exchange was cut short, and raise the reason."""

    def ask(self, service: str, *args: Any) -> Any:
        return self.call(service, service, args)

    def report(self, done: int, total: int) -> None:
        """Tell the progress function, if there is one, how far a transfer has come."""
        try:
            if progress := self.progress:
                progress(done, total)
        except Exception as error:  # It must not be taken for the connection's, or a value's.
            raise RPCError(
                f"the session with {self.name} ended, as its progress function raised "
                f"{type(error).__name__} part-way through a transfer: {error}"
            ) from None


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

    def map(self, calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
        return self._peer.call_each(self, calls)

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
        self._peer.call("write_tensor", "copyfrom", (self._handle, Outflow.of_array(array)))
