"""Stand-ins for the other end's objects. Each keeps its session open.

Dropping one only adds its handle to a queue, which the next message or heartbeat carries.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from packcall.ffi import DataType, Device, Function, Module, Tensor
from packcall.rpc._wire._messages import FETCH
from packcall.rpc._wire._payload import Outflow

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.rpc._calls._peer import Peer


class Proxy:
    __slots__ = ("__weakref__", "_handle", "_peer")

    def __init__(self, peer: Peer, handle: int) -> None:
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

    def __init__(self, peer: Peer, handle: int, type_name: str) -> None:
        super().__init__(peer, handle)
        self._type_name = type_name

    def __repr__(self) -> str:
        return f"<opaque {self._type_name} on {self._peer.name}>"


class RemoteFunction(Proxy, Function):
    __slots__ = ("_flags", "name")

    def __init__(self, peer: Peer, handle: int) -> None:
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

    def __init__(self, peer: Peer, handle: int, name: str, flags: int, owner: object) -> None:
        super().__init__(peer, handle)
        self.name, self._flags, self._owner = name, flags, owner

    def __del__(self) -> None:
        pass


class RemoteModule(Proxy, Module):
    __slots__ = ("_host", "_name")

    def __init__(self, peer: Peer, handle: int, name: str) -> None:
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
        self, peer: Peer, handle: int, shape: tuple[int, ...], dtype: DataType, device: Device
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
