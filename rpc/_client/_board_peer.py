"""The board, as a client's calls see it. It is the host of every remote device."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from packcall.ffi import Function
from packcall.ffi._host import DeviceInfo, Host
from packcall.ffi._mapped import sha256
from packcall.ffi._registry import check_name
from packcall.rpc._calls._channel import Channel
from packcall.rpc._calls._handles import BorrowedFunction, RemoteFunction
from packcall.rpc._calls._peer import Peer, ThreadState
from packcall.rpc._calls._pipeline import pipeline
from packcall.rpc._client._control import Control, Listener
from packcall.rpc._errors import RPCError
from packcall.rpc._wire._codec import Role
from packcall.rpc._wire._messages import FETCH

_OWN = "packcall."


class BoardPeer(Peer, Host):
    talks_to_board = True

    def __init__(self, control: Control, on_end: Callable[[], None]) -> None:
        super().__init__(control.name, control.released)
        self.control = control
        self.cache_size = control.welcome.cache_size
        self._own_functions: dict[str, int] = {}
        weakref.finalize(self, control.drop)
        this = weakref.ref(self)

        def forget() -> None:
            if peer := this():
                peer.thread = ThreadState()  # This closes the idle channels.
                peer.exports.clear()
            on_end()

        def release(handles: list[int]) -> None:
            if peer := this():
                peer.exports.release(handles)

        control.watch(Listener(lambda: _start_serving(control, this), release, forget))

    @property
    def board(self) -> Host:
        return self

    def devices(self) -> Iterable[DeviceInfo]:
        return map(DeviceInfo._make, self.control.welcome.capabilities.devices)

    def get_function(self, name: str) -> Function:
        if not check_name(name).startswith(_OWN):
            return self._look_up(name)
        # packcall looks up its own functions at each use, so their handles are kept.
        self.control.check()
        if not self._own_functions:
            found = self.ask("get_functions", _OWN)
            self._own_functions = {key: each._detach() for key, each in found.items()}
        if name not in self._own_functions:
            self._own_functions[name] = self._look_up(name)._detach()
        return BorrowedFunction(self, self._own_functions[name], name, 0, None)

    def fetching(self, function: Function) -> Function:
        assert isinstance(function, RemoteFunction)
        return BorrowedFunction(self, function._handle, function.name, FETCH, function)

    def map(
        self, function: Function, calls: Iterable[Sequence[Any]], ready: Callable[[], bool]
    ) -> Iterator[Any]:
        assert isinstance(function, RemoteFunction)
        return pipeline(self, function, calls, ready)

    def cached(self, data: bytes) -> object:
        if not 0 < len(data) <= self.cache_size:
            return data
        digest = sha256(data)
        return self.ask("recall", digest) or self.ask("remember", digest, data)

    @contextlib.contextmanager
    def channel(self) -> Iterator[Channel]:
        self.control.check()
        thread = self.thread
        own = None if thread.channel and thread.channel.refusal else thread.channel
        if own is None or own.busy:  # It is busy under a signal handler, or a finaliser.
            thread.channel = self.control.open_channel(Role.CALL)
        assert thread.channel
        try:
            yield thread.channel
        finally:
            thread.channel = own or thread.channel

    def fail(self, channel: Channel, error: BaseException) -> NoReturn:
        try:
            self.control.fail(error)
        finally:
            channel.close()
        raise error

    def _look_up(self, name: str) -> RemoteFunction:
        function: RemoteFunction = self.ask("get_function", name)
        function.name = name
        return function


def _start_serving(control: Control, peer: weakref.ref[BoardPeer]) -> None:
    try:
        threading.Thread(
            target=_serve_callbacks, args=(control, peer), name="packcall-callback", daemon=True
        ).start()
    except RuntimeError as error:
        _cannot_serve(control, error)


def _cannot_serve(control: Control, error: Exception) -> None:
    """End the session, or the board's thread would wait for its connection for good."""
    control.abort(
        RPCError(
            f"the session with {control.name} ended, as this process could not take a callback "
            f"from another of the board's threads: {error}. Raise its limit (ulimit)."
        )
    )


def _serve_callbacks(control: Control, reference: weakref.ref[BoardPeer]) -> None:
    """Run the callbacks of a thread that the worker started. Waiting does not hold the session."""
    with contextlib.suppress(RPCError):  # The session's other threads raise the cause.
        try:
            channel = control.open_channel(Role.CALLBACK)
        except OSError as error:
            _cannot_serve(control, error)
            return
        try:
            while True:
                request = channel.read_message()
                if getattr(request[0], "closing", False):  # The board's thread gets the error.
                    return
                if (peer := reference()) is None:
                    return
                peer.thread.channel = channel
                channel.answer(peer, *request)
                del peer
        except Exception as error:
            control.fail(error)
        finally:
            channel.close()
