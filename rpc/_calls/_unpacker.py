"""Tokens and a payload into values. Nothing is allocated that the payload could not fill."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from packcall.ffi import Device, Pointer
from packcall.ffi._abi import MAX_DEPTH
from packcall.rpc._calls import _arrays
from packcall.rpc._calls._packer import through_ffi
from packcall.rpc._calls._proxies import RemoteFunction, RemoteModule, RemoteObject, RemoteTensor
from packcall.rpc._errors import ProtocolError
from packcall.rpc._wire import _messages as wire
from packcall.rpc._wire._payload import Inflow

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.rpc._calls._peer import Peer

#: Values of these types are their own tokens.
PLAIN = frozenset((type(None), bool, int, float, str))


class Unpacker:
    """Reads one message.

    A ProtocolError ends the session. What a sound message can cause, such as a MemoryError, is kept
    in `error` instead, and the rest of the payload is skipped so that the connection stays usable.
    """

    def __init__(self, peer: Peer, payload: Inflow, request: wire.Call | None = None) -> None:
        self.error: Exception | None = None
        self._peer = peer
        self._payload = payload
        self._request = request
        self._depth = 0
        self._streaming = False
        self._writable: list[tuple[NDArray[Any], bytes]] = []

    def read(self, tokens: list[wire.Token]) -> list[Any]:
        self._tokens = iter(tokens)
        try:
            values = [self._value(token) for token in self._tokens]
        except (MemoryError, ImportError, TypeError, ValueError) as error:
            self.error = error
            self._payload.skip_rest()
            return []
        if self._payload.remaining and not self._streaming:
            raise ProtocolError("the peer sent a payload that is longer than its values")
        return values

    def finish(self) -> dict[int, NDArray[Any]]:
        """After the call: skip what it left unread, and return the arrays that it changed."""
        if self._streaming:
            self._payload.skip_rest()
        if not self._writable:
            return {}
        return {
            position: array
            for position, (array, before) in enumerate(self._writable)
            if _arrays.fingerprint(array) != before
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
            return dict(zip(items[::2], items[1::2]))
        return items if token.kind == "list" else tuple(items)

    def _blob(self, token: wire.Blob) -> bytes | str:
        data = self._payload.read(token.size)
        return data.decode(errors="surrogatepass") if token.is_text else data

    def _array(self, token: wire.Array) -> Any:
        array = _arrays.receive(self._payload, _arrays.numpy_dtype(token.dtype), token.shape)
        if not token.writable:
            array.flags.writeable = False
        if self._request is None:
            return array
        if token.writable:
            self._writable.append((array, _arrays.fingerprint(array)))
        # A client's callbacks are called directly, so it falls to us to give them tensors.
        return through_ffi(array) if self._peer.is_board else array

    def _stream(self, _: wire.Stream) -> Inflow:
        if self._request is None or not isinstance(self._request.target, str):
            raise ProtocolError("the peer sent a stream, which only a service can read")
        self._streaming = True
        return self._payload

    def _device(self, token: wire.BoardDevice) -> Device:
        return Device(token.kind, token.index, _host=self._peer.board)

    def _tensor(self, token: wire.TensorHandle) -> RemoteTensor:
        dtype, device = _arrays.checked_dtype(token.dtype), self._device(token.device)
        return RemoteTensor(self._peer, token.handle, token.shape, dtype, device)


_UNPACK: dict[type, Callable[[Unpacker, Any], Any]] = {
    wire.Container: Unpacker._container,
    wire.Blob: Unpacker._blob,
    wire.Array: Unpacker._array,
    wire.Stream: Unpacker._stream,
    wire.BoardDevice: Unpacker._device,
    wire.TensorHandle: Unpacker._tensor,
    wire.TypeName: lambda _, token: _arrays.checked_dtype(token.name),
    wire.Address: lambda _, token: Pointer(token.value),
    wire.FunctionHandle: lambda self, token: RemoteFunction(self._peer, token.handle),
    wire.ModuleHandle: lambda self, token: RemoteModule(self._peer, token.handle, token.name),
    wire.ObjectHandle: lambda self, token: RemoteObject(self._peer, token.handle, token.type_name),
    wire.YourHandle: lambda self, token: self._peer.exports[token.handle],
}
