"""Values into tokens and a payload.

What a Python value is to a packed call is the FFI's decision. A value of any type that is not
listed here goes through a local call first, and what comes out is sent.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall.ffi import DataType, Device, Pointer
from packcall.ffi._abi import MAX_DEPTH
from packcall.ffi._binding import binding
from packcall.ffi._native import NativeFunction, NativeModule, NativeTensor, as_array
from packcall.rpc._calls._arrays import dtype_name, numpy_dtype
from packcall.rpc._calls._proxies import (
    BorrowedFunction,
    Proxy,
    RemoteFunction,
    RemoteModule,
    RemoteObject,
    RemoteTensor,
)
from packcall.rpc._text import encodable
from packcall.rpc._wire import _messages as wire
from packcall.rpc._wire._channel import Buffer
from packcall.rpc._wire._payload import Outflow

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.rpc._calls._peer import Peer

_LONG_TEXT = 4096

through_ffi: Callable[[Any], Any] = binding.callback(lambda value: value)


class Packer:
    """Collects one message.

    A client's tensors travel by value. A worker's stay where they are, unless they are in a result
    that is to be fetched, or are arguments for a callback that the client has no handle to.
    """

    def __init__(self, peer: Peer, message: wire.CallMessage, fetch: bool) -> None:
        self.tokens: list[wire.Token] = []
        self.size = 0
        #: The arrays that the receiver may change.
        self.writable: list[NDArray[Any]] = []
        #: The receiver's own objects, which must not be released before it has read the message.
        self.borrowed: list[Proxy] = []
        self._peer = peer
        self._fetch = fetch
        self._call = message if type(message) is wire.Call else None
        self._flows: list[Iterable[Buffer]] = []
        self._exported: list[int] = []
        self._ancestors: list[int] = []

    def add(self, values: Iterable[Any]) -> None:
        for value in values:
            _PACK.get(type(value), Packer._other)(self, value)

    def add_payload(self, flow: Outflow) -> None:
        self.size += flow.size
        self._flows.append(flow.parts)

    def payload(self) -> Iterable[Buffer]:
        return itertools.chain.from_iterable(self._flows)

    def abandon(self) -> None:
        """The message will not be sent."""
        self._peer.exports.release(self._exported)

    def _plain(self, value: bool | float | None) -> None:
        self.tokens.append(value)

    def _int(self, value: int) -> None:
        self.tokens.append(value if value.bit_length() < 64 else through_ffi(value))

    def _str(self, value: str) -> None:
        if len(value) < _LONG_TEXT and value.isascii():
            self.tokens.append(value)
        else:
            self._bytes(value.encode(errors="surrogatepass"), is_text=True)

    def _bytes(self, value: bytes, is_text: bool = False) -> None:
        self.tokens.append(wire.Blob(len(value), is_text))
        self.add_payload(Outflow.of_bytes(value))

    def _stream(self, value: Outflow) -> None:
        self.tokens.append(wire.Stream())
        self.add_payload(value)

    def _container(self, value: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> None:
        if id(value) in self._ancestors:
            raise ValueError(f"cannot pass a {type(value).__name__} that contains itself")
        if len(self._ancestors) == MAX_DEPTH:
            raise ValueError(f"containers are nested more than {MAX_DEPTH} deep")
        self._ancestors.append(id(value))
        if isinstance(value, dict):
            items = tuple(itertools.chain.from_iterable(value.items()))
            self.tokens.append(wire.Container("dict", len(items) // 2))
        else:
            items = tuple(value)  # Another thread may change a list's length.
            self.tokens.append(
                wire.Container("tuple" if isinstance(value, tuple) else "list", len(items))
            )
        self.add(items)
        self._ancestors.pop()

    def _array(self, array: NDArray[Any]) -> None:
        writable = self._fetch or array.flags.writeable
        if self._call and writable:
            writable = not self._call.flags & wire.PIPELINED  # By then it may hold another frame.
            self.writable.append(array)
        self.tokens.append(wire.Array(dtype_name(array.dtype), array.shape, writable))
        self.add_payload(Outflow.of_array(array))

    def _tensor(self, tensor: NativeTensor) -> None:
        _, _, device, dtype, shape, _ = tensor._layout()
        by_value = self._fetch or (self._call and tensor not in self._peer.exports)
        if self._peer.is_board or (by_value and device.kind == "cpu"):
            numpy_dtype(dtype)
            self._array(as_array(tensor))
        else:
            where = wire.BoardDevice(device.kind, device.index)
            self.tokens.append(wire.TensorHandle(self._export(tensor), str(dtype), shape, where))

    def _dtype(self, value: DataType) -> None:
        self.tokens.append(wire.TypeName(str(value)))

    def _pointer(self, value: Pointer) -> None:
        self.tokens.append(wire.Address(value.address))

    def _device(self, device: Device) -> None:
        if device._host is not self._peer.board:
            raise ValueError(
                f"cannot pass {device}, a device of {device._host.name}, to {self._peer.name}. "
                "Use one of the session's own, such as remote.cpu(0)."
            )
        self.tokens.append(wire.BoardDevice(device.kind, device.index))

    def _function(self, function: object) -> None:
        self.tokens.append(wire.FunctionHandle(self._export(function)))

    def _module(self, module: NativeModule) -> None:
        if self._peer.is_board:
            raise ValueError(
                f"cannot pass {module} to {self._peer.name}. "
                "Upload its file, and load that with the session's load_module."
            )
        self.tokens.append(wire.ModuleHandle(self._export(module), encodable(module.name)))

    def _proxy(self, proxy: Proxy) -> None:
        if proxy._peer is self._peer:
            self.borrowed.append(proxy)
            self.tokens.append(wire.YourHandle(proxy._handle))
        elif isinstance(proxy, RemoteFunction):
            self._function(proxy)
        else:
            advice = " Pass its numpy()." if isinstance(proxy, RemoteTensor) else ""
            raise ValueError(f"{proxy} belongs to another session.{advice}")

    def _other(self, value: object) -> None:
        if isinstance(value, (list, tuple, dict)):
            self._container(value)
            return
        converted = through_ffi(value)
        if type(converted) is NativeFunction:
            self._function(value)
        elif type(converted) in _PACK:
            self.add([converted])
        else:
            self.tokens.append(wire.ObjectHandle(self._export(value), type(value).__name__))

    def _export(self, value: object) -> int:
        self._exported.append(self._peer.exports.add(value))
        return self._exported[-1]


class Held:
    """Stays where it is, and is sent as a handle that stands for `value`."""

    def __init__(self, value: object) -> None:
        self.value = value


def _held(packer: Packer, held: Held) -> None:
    packer.tokens.append(wire.ObjectHandle(packer._export(held.value), type(held.value).__name__))


_PACK: dict[type, Callable[[Packer, Any], None]] = {
    **dict.fromkeys((type(None), bool, float), Packer._plain),
    int: Packer._int,
    str: Packer._str,
    bytes: Packer._bytes,
    **dict.fromkeys((list, tuple, dict), Packer._container),
    np.ndarray: Packer._array,
    NativeTensor: Packer._tensor,
    DataType: Packer._dtype,
    Pointer: Packer._pointer,
    Device: Packer._device,
    NativeFunction: Packer._function,
    NativeModule: Packer._module,
    **dict.fromkeys(
        (RemoteFunction, BorrowedFunction, RemoteModule, RemoteObject, RemoteTensor), Packer._proxy
    ),
    Outflow: Packer._stream,
    Held: _held,
}
