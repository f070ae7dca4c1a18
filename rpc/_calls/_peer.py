"""The other end of a session. A client and a worker each have one, and call and answer alike.

A thread that is waiting for a reply serves the calls that arrive on its channel meanwhile. So calls
nest as they would in one process, and each thread at one end has one partner at the other.

An outcome, even an exception, leaves a channel ready for the next message. Anything else raised
during an exchange, such as KeyboardInterrupt, leaves it at an unknown point, and goes to `fail`.
"""

from __future__ import annotations

import abc
import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from packcall.ffi._errors import raise_as_it_is
from packcall.rpc._calls import _exceptions
from packcall.rpc._calls._exceptions import located
from packcall.rpc._calls._handles import Endpoint, drain
from packcall.rpc._calls._values import PLAIN, Packer, Unpacker
from packcall.rpc._errors import ProtocolError, RPCError
from packcall.rpc._wire._channel import Buffer, Channel
from packcall.rpc._wire._codec import CALLS
from packcall.rpc._wire._messages import FETCH, PIPELINED, Call, CallMessage, Raise, Return
from packcall.rpc._wire._payload import PIECE, Inflow, Outflow, Progress, reporting

if TYPE_CHECKING:
    from numpy.typing import NDArray

#: This holds a call's name, its arguments, and when it was sent.
Activity = tuple[str, Sequence[Any], float]


class Failure:
    """The outcome of a call that raised. Any other outcome is the call's result."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error


class CallChannel(Channel):
    """A call connection, and where its exchange stands."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        #: These calls, nested or pipelined, are unanswered. The outermost or oldest is first.
        self.calls: deque[Activity] = deque()
        #: Each unanswered pipelined call has here the queue that its outcome goes to.
        self.pipelined: deque[deque[Any]] = deque()
        #: This is true while a message is awaited or part-way across, but not while code runs.
        self.busy = False
        #: The last replies named these proxies, whose release must not overtake them.
        self.lent: list[Any] = []
        #: A pipeline's results may be collected by another thread than the channel's own.
        self.lock = threading.RLock()
        #: If the worker could not afford the connection, this is its answer to every call on it.
        self.refusal: Raise | None = None


MAX_NESTING = 64
_MAX_RELEASED = 100_000
_NONE: list[Any] = []

_all_plain = PLAIN.issuperset
_encode, _read = CALLS.encode, CALLS.read


class ThreadState(threading.local):
    channel: CallChannel | None = None


class Peer(Endpoint):
    services: Mapping[str, Callable[..., Any]] = {}
    progress: Progress | None = None

    def __init__(self, name: str, released: deque[int]) -> None:
        super().__init__(name, released)
        self.thread = ThreadState()

    @abc.abstractmethod
    def channel(self) -> AbstractContextManager[CallChannel]:
        """Give this thread a channel that is not busy, at least for the length of a block."""

    @abc.abstractmethod
    def fail(self, channel: CallChannel, error: BaseException) -> NoReturn:
        """Give up a channel on which an exchange was cut short, and raise the reason."""

    # ---- Calling ---------------------------------------------------------------------------------

    def call(self, target: int | str, name: str, args: Sequence[Any], flags: int = 0) -> Any:
        channel = self.thread.channel
        if channel is None or channel.busy or channel.refusal:
            with self.channel():
                return self.call(target, name, args, flags)
        if channel.pipelined:
            self._collect_all(channel)
            return self.call(target, name, args, flags)
        if len(channel.calls) >= MAX_NESTING:
            raise RecursionError(f"remote calls and callbacks are nested {MAX_NESTING} deep")
        head, packer = self._pack(Call(_NONE, target, args, flags))  # type: ignore[arg-type]
        with channel.lock:
            try:
                channel.busy = True
                channel.calls.append((name, args, monotonic()))
                if packer is None:
                    channel.write(head)
                else:
                    channel.send(head, self._payload(packer))
                message, size = _read(channel)
                while type(message) is Call:
                    self.answer(channel, message, size)
                    message, size = _read(channel)
                outcome = self._read_outcome(channel, message, size, name, packer)
                channel.calls.pop()
                channel.busy = False
            except BaseException as error:
                self.fail(channel, error)
        if type(outcome) is not Failure:
            return outcome
        if channel.refusal:
            channel.close()
        try:
            raise_as_it_is(outcome.error)
        finally:
            del outcome  # The error and this frame would otherwise keep each other alive.

    def pack_pipelined(
        self, target: int, args: Sequence[Any], flags: int
    ) -> tuple[bytes, Iterable[Buffer]]:
        head, packer = self._pack(Call(_NONE, target, list(args), flags | PIPELINED))
        return head, () if packer is None else packer.payload()

    def collect(self, channel: CallChannel) -> None:
        """Receive the outcome of the oldest pipelined call."""
        message, size = (channel.refusal, 0) if channel.refusal else _read(channel)
        name, _, _ = channel.calls[-len(channel.pipelined)]
        channel.pipelined[0].append(self._read_outcome(channel, message, size, name, None))
        del channel.calls[-len(channel.pipelined)]
        channel.pipelined.popleft()

    @contextlib.contextmanager
    def exchange(self, channel: CallChannel) -> Iterator[None]:
        """Hold `channel` while pipelined calls are sent or collected."""
        with channel.lock:
            try:
                channel.busy = True
                yield
                channel.busy = False
            except BaseException as error:
                self.fail(channel, error)

    def _collect_all(self, channel: CallChannel) -> None:
        with self.exchange(channel):
            while channel.pipelined:
                self.collect(channel)

    def _read_outcome(
        self, channel: CallChannel, reply: CallMessage, size: int, name: str, call: Packer | None
    ) -> Any:
        if isinstance(reply, Call):
            raise ProtocolError("the peer made a call where a reply was due")
        if channel.lent:
            channel.lent = []
        if reply.released:
            self.exports.release(reply.released)
        values: list[Any] = reply.values
        if size or len(values) != 1 or type(values[0]) not in PLAIN:
            payload = Inflow(channel, size, self._report if size > PIECE else None)
            for position in reply.changed:
                if call is None or position >= len(call.writable):
                    raise ProtocolError("the peer changed an array that it was not sent")
                payload.read_into(call.writable[position])
            unpacker = Unpacker(self, payload)
            values = unpacker.read(values)
            if unpacker.error:
                side = "this machine" if self.talks_to_board else "the board"
                doing = f'receiving {size:,} bytes from "{name}" on {self.name}'
                return Failure(located(unpacker.error, side, doing))
        if type(reply) is Raise:
            if reply.closing:
                channel.refusal = reply
            return Failure(_exceptions.rebuild(reply, values, self, name))
        if len(values) != 1:
            raise ProtocolError(f"the peer sent {len(values)} results for one call")
        return values[0]

    # ---- Answering -------------------------------------------------------------------------------

    def serve(self, channel: CallChannel) -> NoReturn:
        """Answer calls on this thread until the channel fails."""
        self.thread.channel = channel
        while True:
            message, size = _read(channel)
            self.answer(channel, message, size)

    def answer(self, channel: CallChannel, call: CallMessage, size: int) -> None:
        """`channel` must be this thread's, so that the function's own calls nest on it."""
        if type(call) is not Call:
            raise ProtocolError("the peer sent a reply to no call")
        channel.busy = True
        pipelined = call.flags & PIPELINED
        if channel.lent and not pipelined:
            channel.lent = []
        if call.released:
            self.exports.release(call.released)
        target = call.target
        function = self._service(target) if isinstance(target, str) else self.exports[target]
        args: list[Any] = call.values
        unpacker = None
        if size or not _all_plain(map(type, args)):
            unpacker = Unpacker(self, Inflow(channel, size), call)
            args = unpacker.read(args)
            if unpacker.error:
                if isinstance(unpacker.error, MemoryError):
                    unpacker.error = MemoryError(f"it was sent {size:,} bytes")
                self._reply(channel, Failure(unpacker.error), {}, 0)
                return
        channel.busy = bool(pipelined) or isinstance(target, str)  # More input may be on its way.
        try:
            outcome = function(*args)
        except BaseException as error:
            if channel.closed:
                raise
            outcome = Failure(error)
        channel.busy = True
        del function, args  # This reply can then release the handles among them.
        while channel.pipelined:
            self.collect(channel)
        try:
            self._reply(channel, outcome, unpacker.finish() if unpacker else None, call.flags)
        finally:
            del outcome

    def _service(self, name: str) -> Callable[..., Any]:
        if name not in self.services:
            raise ProtocolError(f"the peer called the unknown service {name[:40]!r}")
        return self.services[name]

    def _reply(
        self,
        channel: CallChannel,
        outcome: Any,
        changed: dict[int, NDArray[Any]] | None,
        flags: int,
    ) -> None:
        if type(outcome) is Failure:
            message, values = _exceptions.describe(outcome.error, self)
            message.values = values
            head, packer = self._pack(message, changed)
        else:
            try:
                head, packer = self._pack(Return(_NONE, _NONE, [outcome]), changed, flags & FETCH)
            except Exception as error:
                return self._reply(channel, Failure(error), changed, flags)
        if packer is None:
            channel.write(head)
        else:
            channel.lent += packer.borrowed
            channel.send(head, packer.payload())

    # ---- Packing ---------------------------------------------------------------------------------

    def _pack(
        self, message: CallMessage, changed: dict[int, NDArray[Any]] | None = None, fetch: int = 0
    ) -> tuple[bytes, Packer | None]:
        """Encode `message`, with its values as tokens. If this raises, nothing is lost."""
        if not (changed or self.released) and _all_plain(map(type, message.values)):
            try:
                return _encode(message), None
            except (OverflowError, ValueError):
                pass  # A huge int, a long string or a lone surrogate needs the packer.
        packer = Packer(self, message, bool(fetch))
        try:
            if changed:
                assert not isinstance(message, Call)
                message.changed = list(changed)
                for array in changed.values():
                    packer.add_payload(Outflow.of_array(array))
            packer.add(message.values)
            message.values = packer.tokens
            if self.released:
                message.released = drain(self.released, _MAX_RELEASED)
            return _encode(message, packer.size), packer
        except BaseException:
            packer.abandon()
            self.released.extend(message.released)
            raise

    def _payload(self, packer: Packer) -> Iterable[Buffer]:
        if self.progress and packer.size > PIECE:
            return reporting(packer.payload(), packer.size, self._report)
        return packer.payload()

    def _report(self, done: int, total: int) -> None:
        try:
            if report := self.progress:
                report(done, total)
        except Exception as error:  # It must not be taken for the connection's, or a value's.
            raise RPCError(
                f"the session with {self.name} ended, as its progress function raised "
                f"{type(error).__name__} part-way through a transfer: {error}"
            ) from None
