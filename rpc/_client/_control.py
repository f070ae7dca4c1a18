"""The client's end of the control connection: heartbeats, and how the session ends.

A session ends once. Its first cause is kept and raised by every later call, and ending shuts down
every socket of the session, so no thread goes on waiting. Nothing here refers strongly to the
session's proxies, so a session that is no longer reachable can be collected and closed.
"""

from __future__ import annotations

import copy
import errno
import itertools
import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from packcall.rpc._calls._channel import Channel
from packcall.rpc._calls._exceptions import located
from packcall.rpc._calls._handles import RemoteFunction, drain
from packcall.rpc._client._dialer import Dialer
from packcall.rpc._client._recovery import StallDetector, abandon, abandoned
from packcall.rpc._errors import (
    BoardBusyError,
    ConnectionLostError,
    ProtocolError,
    RPCError,
    SessionTimeoutError,
    WorkerCrashedError,
)
from packcall.rpc._text import last_lines, printable
from packcall.rpc._wire._codec import CONTROL, MAX_RELEASED_IN_BEAT, Role
from packcall.rpc._wire._link import TimedLink
from packcall.rpc._wire._messages import (
    Beat,
    Close,
    ControlMessage,
    Ended,
    Hello,
    WantCallbackConnection,
    Welcome,
)
from packcall.rpc._wire._sockets import is_disconnection, keep_from_children, shut_down
from packcall.runtime._machine import explain_crash

_TIMEOUT = 10.0  # The supervisor's report of the cause may never come, so the wait has a limit.


class Listener(NamedTuple):
    """What the thread that watches the control connection calls."""

    callback_wanted: Callable[[], None]
    released: Callable[[list[int]], None]
    ended: Callable[[], None]


class Control:
    def __init__(self, dialer: Dialer, hello: Hello) -> None:
        self.name = dialer.address
        self.released: deque[int] = deque()
        self.causes: list[RPCError] = []  # Appending is atomic, so the first needs no lock.
        self._dialer = dialer
        self._timeout = hello.heartbeat_timeout
        self._ended = threading.Event()
        self._sockets: list[weakref.ref[socket.socket]] = []
        self._channels: dict[int, weakref.ref[Channel]] = {}
        self._numbers = itertools.count()
        self._opening: set[int] = set()  # These connections are still in their handshake.
        self._stalls = StallDetector(self._timeout)
        self._server_knows = False  # This is set if the server need not be told of the end.
        self._socket = dialer.open_control()
        self._link = TimedLink(self._socket, CONTROL, self._timeout)
        try:
            self._link.send(replace(hello, abandoned=abandoned(dialer.address)))
            self.welcome = self._receive_welcome()
        except BaseException:
            self._socket.close()
            raise
        self.name = dialer.describe(printable(self.welcome.board))
        _open.add(self)

    def watch(self, listener: Listener) -> None:
        threading.Thread(target=self._watch, args=(listener,), name="packcall", daemon=True).start()

    def check(self) -> None:
        """Raise the cause of the session's end, if it has ended."""
        if self.causes:
            raise copy.copy(self.causes[0]) from None

    def open_channel(self, role: Role) -> Channel:
        self.check()
        number, channels = next(self._numbers), self._channels
        self._opening.add(number)
        try:
            channel = Channel(self._dialer.open_call(role, number, self.welcome, self._track))
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                raise located(
                    error, "this machine", f"connecting a thread to {self.name}"
                ) from None
            self.fail(error)
            raise
        finally:
            self._opening.remove(number)
        channels[number] = weakref.ref(channel, lambda _: channels.pop(number))
        return channel

    def fail(self, error: BaseException) -> None:
        """End the session, as `error` cut an exchange short. Raise the cause, if it is another."""
        if is_disconnection(error):
            if not self.causes:  # The supervisor usually knows why.
                self._ended.wait(min(self._timeout or _TIMEOUT, _TIMEOUT))
            cause: RPCError = self._lost(f"a call's connection failed ({error})")
        elif isinstance(error, RPCError):
            cause = copy.copy(error)
        else:
            cause = RPCError(
                f"the session with {self.name} ended when {type(error).__name__} interrupted it"
                f"{self._activity()}. The board is free. Connect again."
            )
            if not (self.causes and isinstance(error, Exception)):
                self.abort(cause)
                return
        self.abort(cause)
        self.check()

    def abort(self, cause: RPCError) -> None:
        """End the session without waiting. The supervisor sees the connection close."""
        self.causes.append(cause)
        for sock in self._socket, *_alive(self._sockets):
            shut_down(sock)

    def drop(self) -> None:
        """End a session that nothing refers to. Its connections are taken to be sound."""
        self._server_knows = self._server_knows or not self.causes
        self.abort(RPCError(f"the session with {self.name} is closed"))

    def close(self) -> None:
        """End the session, and wait until the board is free or known to be unreachable."""
        self.causes.append(RPCError(f"the session with {self.name} is closed"))
        if not self._ended.is_set():
            try:
                self._link.send(Close())
                self._ended.wait(self._timeout or _TIMEOUT)
            finally:
                self.abort(self.causes[0])

    def _track(self, sock: socket.socket) -> None:
        self._sockets.append(weakref.ref(keep_from_children(sock), self._sockets.remove))
        if self.causes:
            shut_down(sock)

    def _receive_welcome(self) -> Welcome:
        while isinstance(message := self._receive(), Beat):
            pass
        if not isinstance(message, Welcome):
            raise ProtocolError(f"{self.name} sent {type(message).__name__} in place of Welcome")
        return message

    def _watch(self, listener: Listener) -> None:
        try:
            while True:
                message = self._receive()
                if isinstance(message, Beat):
                    self._answer(message)
                    listener.released(message.released)
                elif isinstance(message, WantCallbackConnection):
                    listener.callback_wanted()
                else:
                    raise ProtocolError(f"{self.name} sent an unexpected {type(message).__name__}")
        except RPCError as cause:
            if self._dialer.is_tcp and not self._server_knows:
                abandon(self._dialer, self.welcome.ticket)
            self.abort(copy.copy(cause))
        finally:
            self.abort(RPCError(f"the session with {self.name} has ended"))
            self._socket.close()
            listener.ended()
            self._ended.set()

    def _answer(self, beat: Beat) -> None:
        if beat.waits:  # This is the worker's answer to probes.
            if self._stalls.is_stalled(self._waits(), beat.waits):
                raise self._lost(
                    f"a call's connection carried nothing for {self._timeout:g} s "
                    "(heartbeat_timeout) while both ends waited on it, though heartbeats went on"
                )
            return
        probes = self._stalls.probes(self._waits()) if self._timeout else []
        for _ in range(1 + len(self.released) // MAX_RELEASED_IN_BEAT):
            self._link.send(Beat(drain(self.released, MAX_RELEASED_IN_BEAT), probes))

    def _waits(self) -> dict[int, int]:
        opened = ((number, reference()) for number, reference in self._channels.copy().items())
        waits = {number: channel.waits for number, channel in opened if channel}
        return {**dict.fromkeys(self._opening.copy(), 1), **waits}

    def _receive(self) -> ControlMessage:
        """Return the next message. The end of the session is raised."""
        try:
            message = CONTROL.read(self._link.stream)
        except (EOFError, OSError) as error:
            raise self._lost(str(error)) from None
        if isinstance(message, Ended):
            self._server_knows = True
            raise explain(message, self.name, self._activity())
        return message

    def _lost(self, reason: str) -> ConnectionLostError:
        return ConnectionLostError(
            f"lost {self.name}{self._activity()}: {reason}. "
            "Check the board and the network, then connect again."
        )

    def _activity(self) -> str:
        return activity(_alive([*self._channels.copy().values()]))

    def _end_in_child(self) -> None:
        """End the session in a forked child, leaving the parent's as it is."""
        self.causes.append(
            RPCError(f"the session with {self.name} belongs to the parent process. Connect again.")
        )
        self._ended = threading.Event()
        self._ended.set()


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [each for reference in references.copy() if (each := reference()) is not None]


_open: weakref.WeakSet[Control] = weakref.WeakSet()


def _end_all_in_child() -> None:
    for control in _open:
        control._end_in_child()


os.register_at_fork(after_in_child=_end_all_in_child)


_WHO_SET_IT = {
    "timeout": "This client set it: raise session_timeout, or pass 0 for none.",
    "limit": "The server set it: start that with a larger session_limit (--session-limit).",
}
_KINDS = {"garbled": ProtocolError, "silent": ConnectionLostError, "stopped": ConnectionLostError}


def explain(ended: Ended, board: str, during: str) -> RPCError:
    detail = printable(ended.detail)
    if ended.cause == "busy":
        return BoardBusyError(f"{board} is busy: {detail}. Try again when it is free.")
    if ended.cause == "crashed":
        state = "is still clearing up after it" if ended.clearing else "is free again"
        message = f"the worker on {board} {detail}{during}. The board {state}."
        if cause := explain_crash(ended.output, ended.signal):
            message += f" {cause}"
        if output := last_lines(ended.output):
            message += f" Last output: {output}"
        return WorkerCrashedError(message, ended.signal, ended.output)
    if ended.cause in _WHO_SET_IT:
        advice = _WHO_SET_IT[ended.cause]
        if ended.clearing:
            advice += " Its worker has yet to die, and the board is busy until then."
        return SessionTimeoutError(f"the session with {board} {detail}{during}. {advice}")
    message = f"{board} ended the session{during}: {detail}."
    if ended.cause == "silent":
        message += " Start the server with a larger client_timeout (--client-timeout)."
    return _KINDS.get(ended.cause, RPCError)(message)


def activity(channels: Iterable[Channel]) -> str:
    """Name the calls in flight, as in ' in "invoke" after 0.4 s'."""
    calls = [call for channel in channels for call in list(channel.calls)[-1:]]
    if not calls:
        return ""
    names = sorted({_label(name, args) for name, args, _ in calls})
    elapsed = time.monotonic() - min(started for _, _, started in calls)
    return f" in {' or '.join(names)} after {elapsed:.1f} s"


def _label(name: str, args: Sequence[Any]) -> str:
    """When one remote function is handed another, as the timer is, name the one at work."""
    if args and isinstance(args[0], RemoteFunction):
        return f'"{args[0].name}" (under "{name}")'
    return f'"{name}"'
