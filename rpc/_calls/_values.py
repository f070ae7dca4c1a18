"""Values into tokens and a payload, and back. Nothing is allocated that the payload cannot fill.

What a Python value is to a packed call is the FFI's decision. A value of any type that is not
listed here goes through a local call first, and what comes out is sent.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from packcall.ffi import DataType, Device, Pointer
from packcall.ffi._abi import MAX_DEPTH
from packcall.ffi._binding import binding
from packcall.ffi._mapped import MappedBytes
from packcall.ffi._native import NativeFunction, NativeModule, NativeTensor, as_array
from packcall.ffi._scalars import DTYPES
from packcall.rpc._calls._handles import (
    BorrowedFunction,
    Endpoint,
    Proxy,
    RemoteFunction,
    RemoteModule,
    RemoteObject,
    RemoteTensor,
)
from packcall.rpc._errors import ProtocolError
from packcall.rpc._text import encodable
from packcall.rpc._wire import _messages as wire
from packcall.rpc._wire._payload import PIECE, Inflow, Outflow
from packcall.rpc._wire._sockets import Buffer

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ALIGNMENT = 64  # `packcall.empty` gives this, and compiled kernels assume it.


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return str(DataType(dtype))


@functools.cache
def checked_dtype(name: str) -> DataType:
    if name not in DTYPES:
        raise ProtocolError(f"the peer sent the unknown dtype {name[:40]!r}")
    return DataType(name)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if checked_dtype(name) == "bfloat16":
        import ml_dtypes  # noqa: F401  NumPy learns the name from it.
    return np.dtype(name)


def receive(payload: Inflow, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    payload.require(size)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _ALIGNMENT
    array: NDArray[Any] = np.ndarray(shape, dtype, memory, start)
    payload.read_into(array)
    return array


def fingerprint(array: NDArray[Any]) -> bytes:
    """Tells whether a call wrote to `array`, at a tenth of the cost of keeping a copy."""
    digest = xxhash.xxh3_128()
    for part in Outflow.of_array(array).parts:
        digest.update(part)
    return digest.digest()


_LONG_TEXT = 4096

through_ffi: Callable[[Any], Any] = binding.callback(lambda value: value)


class Packer:
    """Collects one message.

    A client's tensors travel by value. A worker's stay where they are, unless they are in a result
    that is to be fetched, or are arguments for a callback that the client has no handle to.
    """

    def __init__(self, peer: Endpoint, call: wire.Call | None = None, fetch: bool = False) -> None:
        self.tokens: list[wire.Token] = []
        self.size = 0
        #: The tensors that stay here, and are sent as handles, take this many bytes.
        self.size_of_handles = 0
        #: The receiver may change these arrays.
        self.writable: list[NDArray[Any]] = []
        #: These objects of the receiver's must not be released before it has read the message.
        self.borrowed: list[Proxy] = []
        self._peer = peer
        self._fetch = fetch
        self._call = call
        self._flows: list[Iterable[Buffer]] = []
        self._exported: list[int] = []
        self._ancestors: list[int] = []

    def add(self, values: Iterable[Any]) -> None:
        for value in values:
            _PACK.get(type(value), Packer._other)(self, value)

    def add_payload(self, flow: Outflow) -> None:
        self.size += flow.size
        self._flows.append(flow.parts)

    def payload(self) -> Outflow:
        return Outflow(self.size, itertools.chain.from_iterable(self._flows))

    def abandon(self) -> None:
        """The message will not be sent."""
        self._peer.exports.release(self._exported)

    @contextlib.contextmanager
    def trial(self) -> Iterator[Packer]:
        """Pack values only to learn their size, and whether they can be sent."""
        try:
            yield self
        finally:
            self.abandon()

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

    def _mapped(self, value: MappedBytes) -> None:
        self.tokens.append(wire.Blob(len(value), False))
        self.add_payload(Outflow(len(value), value.pieces(PIECE)))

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
        by_value = self._fetch or (self._call and not self._peer.exports.holds(tensor))
        if by_value or self._peer.talks_to_board:
            try:
                return self._array(as_array(tensor))
            except ValueError:  # Asking for its device first would cost more than the view does.
                if self._peer.talks_to_board or tensor.device.kind == "cpu":
                    raise
        _, _, device, dtype, shape, _ = tensor._layout()
        self.size_of_handles += math.prod(shape) * dtype.itemsize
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
        if self._peer.talks_to_board:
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
    MappedBytes: Packer._mapped,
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
    Held: _held,
}


#: Values of these types are their own tokens.
PLAIN = frozenset((type(None), bool, int, float, str))
_HANDLES = wire.FunctionHandle, wire.ModuleHandle, wire.ObjectHandle, wire.TensorHandle


class Unpacker:
    """Reads one message.

    A ProtocolError ends the session. What a sound message can cause, such as a MemoryError, is kept
    in `error` instead, and the rest is skipped and its handles released, so the session goes on.
    """

    def __init__(self, peer: Endpoint, payload: Inflow, request: wire.Call | None = None) -> None:
        self.error: Exception | None = None
        self._peer = peer
        self._payload = payload
        self._request = request
        self._depth = 0
        self._writable: list[tuple[NDArray[Any], bytes]] = []

    def read(self, tokens: list[wire.Token]) -> list[Any]:
        self._tokens = iter(tokens)
        try:
            values = [self._value(token) for token in self._tokens]
        except (MemoryError, ImportError, TypeError, ValueError) as error:
            self.error = error.with_traceback(None)  # Its frames hold the proxies made so far.
            self._peer.released.extend(
                token.handle for token in self._tokens if isinstance(token, _HANDLES)
            )
            self._payload.skip_rest()
            return []
        if self._payload.remaining and not (self._request and self._request.flags & wire.STREAMED):
            raise ProtocolError("the peer sent a payload that is longer than its values")
        return values

    def changed(self) -> dict[int, NDArray[Any]]:
        """Return the arrays that have been written to since they were read, by position."""
        return {
            position: array
            for position, (array, before) in enumerate(self._writable)
            if fingerprint(array) != before
        }

    def _value(self, token: Any) -> Any:
        return token if type(token) in PLAIN else _UNPACK[type(token)](self, token)

    def _container(self, token: wire.Container) -> Any:
        if self._depth == MAX_DEPTH:
            raise ProtocolError(f"the peer sent containers nested more than {MAX_DEPTH} deep")
        count = token.length * (2 if token.kind == "dict" else 1)
        self._depth += 1
        items = [self._value(item) for _, item in zip(range(count), self._tokens)]
        self._depth -= 1
        if len(items) != count:
            raise ProtocolError(f"the peer sent a {token.kind} with items missing")
        if token.kind == "dict":
            pairs = dict(zip(items[::2], items[1::2]))
            for key, item in pairs.items():
                if type(item) is RemoteFunction and type(key) is str and item._peer is self._peer:
                    item.name = key  # A crash in it is then reported by that name.
            return pairs
        return items if token.kind == "list" else tuple(items)

    def _blob(self, token: wire.Blob) -> bytes | str:
        data = self._payload.read(token.size)
        return data.decode(errors="surrogatepass") if token.is_text else data

    def _array(self, token: wire.Array) -> Any:
        array = receive(self._payload, numpy_dtype(token.dtype), token.shape)
        if not token.writable:
            array.flags.writeable = False
        if self._request is None:
            return array
        if token.writable:
            self._writable.append((array, fingerprint(array)))
        # A client's callbacks are called directly, so their tensors are made here.
        return through_ffi(array) if self._peer.talks_to_board else array

    def _device(self, token: wire.BoardDevice) -> Device:
        return Device(token.kind, token.index, _host=self._peer.board)

    def _tensor(self, token: wire.TensorHandle) -> RemoteTensor:
        try:
            dtype, device = checked_dtype(token.dtype), self._device(token.device)
        except ValueError:
            self._peer.released.append(token.handle)
            raise
        return RemoteTensor(self._peer, token.handle, token.shape, dtype, device)


_UNPACK: dict[type, Callable[[Unpacker, Any], Any]] = {
    wire.Container: Unpacker._container,
    wire.Blob: Unpacker._blob,
    wire.Array: Unpacker._array,
    wire.BoardDevice: Unpacker._device,
    wire.TensorHandle: Unpacker._tensor,
    wire.TypeName: lambda _, token: checked_dtype(token.name),
    wire.Address: lambda _, token: Pointer(token.value),
    wire.FunctionHandle: lambda self, token: RemoteFunction(self._peer, token.handle),
    wire.ModuleHandle: lambda self, token: RemoteModule(self._peer, token.handle, token.name),
    wire.ObjectHandle: lambda self, token: RemoteObject(self._peer, token.handle, token.type_name),
    wire.YourHandle: lambda self, token: self._peer.exports[token.handle],
}
