"""A call connection, and the loop that makes and answers calls on it.

A thread that is waiting for a reply serves the calls that arrive on its channel meanwhile. So calls
nest as they would in one process, and each thread at one end has one partner at the other.

An outcome, even an exception, leaves a channel ready for the next message. Anything else raised
during an exchange, such as KeyboardInterrupt, leaves it at an unknown point, and goes to `fail`.

Cython compiles this file, with the types in _channel.pxd. With the ctypes binding it runs as it is.
"""

# ruff: noqa: F403, F405

from __future__ import annotations

import io
import select
import socket
import ssl
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any, NoReturn

from packcall.ffi._errors import raise_as_it_is
from packcall.rpc._calls._exceptions import describe, located, rebuild
from packcall.rpc._calls._handles import Endpoint, drain
from packcall.rpc._calls._primitives import *  # Only this form lets the C ones take their place.
from packcall.rpc._calls._values import PLAIN, Packer, Unpacker
from packcall.rpc._errors import ProtocolError
from packcall.rpc._wire._codec import CALLS, CLOSED, HEADER, MALFORMED, encode_envelope
from packcall.rpc._wire._messages import (
    FETCH,
    PIPELINED,
    STREAMED,
    Call,
    CallMessage,
    Raise,
    Return,
)
from packcall.rpc._wire._payload import PIECE, Inflow, Outflow, reporting
from packcall.rpc._wire._sockets import TLS_RECORD, Buffer, send_tls, wait_for

MAX_NESTING = 64

_MAX_RELEASED = 100_000
_JOIN_BELOW = 64 * 1024  # A smaller part of a frame is cheaper to copy than to send on its own.
_NONE: list[Any] = []

# Every message needs these, so they are looked up once.
_HEADER_SIZE, _MAX_ENVELOPE, _MAX_PAYLOAD = HEADER.size, CALLS.max_envelope, CALLS.max_payload
_decode = CALLS.decode


class Failure:
    """The outcome of a call that raised. Any other outcome is the call's result."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Channel:
    """One thread uses it at a time. Any thread may shut it down, or look at `waits` and `calls`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(True)
        self.closed = False
        #: This goes up as each read or write of the socket begins and ends, so it is odd in one.
        self.waits = 0
        #: Each unanswered call has here its name, its arguments, and when it was sent. The calls
        #: are nested or pipelined, and the outermost or oldest is first.
        self.calls: list[tuple[str, Sequence[Any], float]] = []
        #: Each unanswered pipelined call has here the queue that its outcome goes to.
        self.pipelined: list[deque[Any]] = []
        #: This is true while a message is awaited or part-way across, but not while code runs.
        self.busy = False
        #: A pipeline's results may be collected by another thread than the channel's own.
        self.lock = threading.RLock()
        #: If the worker could not afford the connection, this is its answer to every call on it.
        self.refusal: Raise | None = None
        # The last replies named these proxies, whose release must not overtake them.
        self._lent: list[Any] = []
        # The buffer's bytes from `_start` to `_end` have been received, and not yet read.
        self._buffer = bytearray(TLS_RECORD)
        self._view = memoryview(self._buffer)
        self._start = self._end = 0
        self._is_tls = isinstance(sock, ssl.SSLSocket)

    def close(self) -> None:
        self.closed = True
        self._start = self._end = 0
        self.socket.close()

    def __del__(self) -> None:
        self.socket.close()  # A thread's channel thus closes when the thread ends.

    # ---- Bytes and frames ------------------------------------------------------------------------

    def has_input(self) -> bool:
        """Return whether a read would not wait. On a closed channel it fails, and so says why."""
        return self.closed or self._start < self._end or wait_for(self.socket, select.POLLIN, 0) > 0

    def read(self, size: int) -> bytes:
        """Return exactly `size` bytes, or raise EOFError."""
        data = io.BytesIO(bytes(size))  # Unlike a bytearray, it gives bytes with no copy.
        with data.getbuffer() as view:
            self.readinto(view)
        return data.getvalue()

    def readinto(self, target: Buffer) -> None:
        """Fill `target`, or raise EOFError."""
        size = len(target)
        filled = min(size, self._end - self._start)
        if filled:
            target[:filled] = self._view[self._start : self._start + filled]
            self._start += filled
        while filled < size:
            filled += self._receive(target[filled : filled + PIECE])

    def read_message(self) -> tuple[Any, int]:
        """Read a frame up to its payload. Return the message and the payload's size."""
        self._fill(_HEADER_SIZE)
        envelope_size, payload_size = unpack_header(self._buffer, self._start)
        if envelope_size > _MAX_ENVELOPE or payload_size > _MAX_PAYLOAD:
            CALLS.decode_header(self.read(_HEADER_SIZE))  # It raises, with the reason.
        self._start += _HEADER_SIZE
        envelope: Buffer
        if envelope_size <= self._end - self._start:
            envelope = self._buffer[self._start : self._start + envelope_size]
            self._start += envelope_size
        else:
            envelope = self.read(envelope_size)
        try:
            return _decode(envelope), payload_size
        except MALFORMED:
            return CALLS.decode_envelope(envelope), payload_size  # It raises, with the reason.

    def _fill(self, size: int) -> None:
        """Wait until the buffer has at least `size` unread bytes."""
        while self._end - self._start < size:
            kept = self._end - self._start
            if kept:
                self._view[:kept] = self._view[self._start : self._end]
            self._start, self._end = 0, kept
            self._end += self._receive(self._view[kept:] if kept else self._buffer)

    def _receive(self, target: Buffer) -> int:
        """Receive once. Each arrival ends a wait, so a slow link does not look like a stall."""
        self.waits += 1
        count = self.socket.recv_into(target) if self._is_tls else receive_some(self.socket, target)
        self.waits += 1
        if not count:
            raise EOFError(CLOSED)
        return count

    def write(self, data: Buffer, more: Buffer = b"") -> None:
        """Send `data`, and any `more`. One system call for both wakes the peer only once."""
        self.waits += 1
        if self._is_tls:
            send_tls(self.socket, data, more)
        else:
            sent = send_some(self.socket, data, more)
            while sent < len(data) + len(more):
                data, more = data[sent:], more[max(0, sent - len(data)) :]
                sent = send_some(self.socket, data, more)
        self.waits += 1

    def _send(self, head: bytes, payload: Iterable[Buffer]) -> None:
        for data, more in writes(head, payload):
            self.write(data, more)

    # ---- Calling ---------------------------------------------------------------------------------

    def call(self, peer: Endpoint, target: int | str, name: str, args: Any, flags: int) -> Any:
        """Make a call, and return its result. No pipelined call may be unanswered."""
        if len(self.calls) >= MAX_NESTING:
            raise RecursionError(f"remote calls and callbacks are nested {MAX_NESTING} deep")
        values, stream = args, None
        if args and type(args[-1]) is Outflow:
            values, stream, flags = args[:-1], args[-1], flags | STREAMED
        head, packer = pack(peer, Call(_NONE, target, values, flags), None, False, stream)
        with self.lock:
            try:
                self.busy = True
                self.calls.append((name, args, monotonic()))
                flow = stream if packer is None else packer.payload()
                if flow is None:
                    self.write(head)
                elif flow.size > PIECE and peer.progress:
                    self._send(head, reporting(flow, peer.report))
                else:
                    self._send(head, flow.parts)
                message, size = self.read_message()
                while type(message) is Call:
                    self.answer(peer, message, size)
                    message, size = self.read_message()
                outcome = self.read_outcome(peer, message, size, name, packer)
                self.calls.pop()
                self.busy = False
            except BaseException as error:
                peer.fail(self, error)
        if type(outcome) is not Failure:
            return outcome
        if self.refusal:
            self.close()
        try:
            raise_as_it_is(outcome.error)
        finally:
            del outcome  # The error and this frame would otherwise keep each other alive.

    def collect(self, peer: Endpoint) -> None:
        """Receive the outcome of the oldest pipelined call."""
        message, size = (self.refusal, 0) if self.refusal else self.read_message()
        oldest = len(self.calls) - len(self.pipelined)
        outcome = self.read_outcome(peer, message, size, self.calls[oldest][0], None)
        self.pipelined[0].append(outcome)
        del self.calls[oldest], self.pipelined[0]

    def read_outcome(
        self, peer: Endpoint, reply: CallMessage, size: int, name: str, call: Packer | None
    ) -> Any:
        """Return the result that a reply carries, or its `Failure`."""
        if type(reply) is Call:
            raise ProtocolError("the peer made a call where a reply was due")
        if self._lent:
            self._lent = []
        if reply.released:
            peer.exports.release(reply.released)
        values: list[Any] = reply.values
        if size or len(values) != 1 or type(values[0]) not in PLAIN:
            payload = Inflow(self, size, peer.report if size > PIECE else None)
            for position in reply.changed:
                if call is None or position >= len(call.writable):
                    raise ProtocolError("the peer changed an array that it was not sent")
                payload.read_into(call.writable[position])
            unpacker = Unpacker(peer, payload)
            values = unpacker.read(values)
            if unpacker.error:
                side = "this machine" if peer.talks_to_board else "the board"
                doing = f'receiving {size:,} bytes from "{name}" on {peer.name}'
                return Failure(located(unpacker.error, side, doing))
        if type(reply) is Raise:
            if reply.closing:
                self.refusal = reply
            return Failure(rebuild(reply, values, peer, name))
        if len(values) != 1:
            raise ProtocolError(f"the peer sent {len(values)} results for one call")
        return values[0]

    # ---- Answering -------------------------------------------------------------------------------

    def serve(self, peer: Endpoint) -> NoReturn:
        """Answer calls until the channel fails."""
        while True:
            message, size = self.read_message()
            self.answer(peer, message, size)

    def answer(self, peer: Endpoint, call: CallMessage, size: int) -> None:
        """Run a call, and reply. This must be the thread's channel, so that calls nest on it."""
        if type(call) is not Call:
            raise ProtocolError("the peer sent a reply to no call")
        self.busy = True
        target, flags = call.target, call.flags
        if self._lent and not flags & PIPELINED:
            self._lent = []
        if call.released:
            peer.exports.release(call.released)
        if isinstance(target, str):
            function = peer.services.get(target)
            if function is None:
                raise ProtocolError(f"the peer called the unknown service {target[:40]!r}")
        elif flags & STREAMED:
            raise ProtocolError("the peer sent a stream, which only a service can read")
        else:
            function = peer.exports[target]
        args: list[Any] = call.values
        payload = Inflow(self, size) if size or flags & STREAMED else None
        unpacker = None
        if (size and not flags & STREAMED) or not _are_plain(args):
            unpacker = Unpacker(peer, payload or Inflow(self, 0), call)
            args = unpacker.read(args)
            if unpacker.error:
                if isinstance(unpacker.error, MemoryError):
                    unpacker.error = MemoryError(f"it was sent {size:,} bytes")
                self.reply(peer, Failure(unpacker.error), None, False)
                return
        if flags & STREAMED:
            args.append(payload)
        self.busy = flags & (PIPELINED | STREAMED) != 0  # More input is then on its way.
        try:
            outcome = function(*args)
        except BaseException as error:
            if self.closed:
                raise
            outcome = Failure(error)
        self.busy = True
        del function, args  # This reply can then release the handles among them.
        if payload is not None and payload.remaining:
            payload.skip_rest()
        while self.pipelined:
            self.collect(peer)
        try:
            self.reply(peer, outcome, unpacker.changed() if unpacker else None, flags & FETCH != 0)
        finally:
            del outcome

    def reply(self, peer: Endpoint, outcome: Any, changed: Any, fetch: bool) -> None:
        if type(outcome) is Failure:
            head, packer = pack(peer, describe(outcome.error, peer), changed, False, None)
        else:
            try:
                head, packer = pack(peer, Return(_NONE, _NONE, [outcome]), changed, fetch, None)
            except Exception as error:
                self.reply(peer, Failure(error), changed, fetch)
                return
        if packer is None:
            self.write(head)
        else:
            self._lent += packer.borrowed
            self._send(head, packer.payload().parts)


def pack(
    peer: Endpoint, message: CallMessage, changed: Any, fetch: bool, stream: Outflow | None
) -> tuple[bytes, Packer | None]:
    """Encode `message`, with its values as tokens. If this raises, nothing is lost."""
    if not (changed or peer.released) and _are_plain(message.values):
        try:
            envelope = encode_envelope(message)
            size = 0 if stream is None else stream.size
            if len(envelope) <= _MAX_ENVELOPE and size <= _MAX_PAYLOAD:
                return with_header(envelope, size), None
        except (OverflowError, ValueError):
            pass  # A huge int or a lone surrogate needs the packer, as does a long string.
    packer = Packer(peer, message if type(message) is Call else None, fetch)
    try:
        if changed:
            assert not isinstance(message, Call)
            message.changed = list(changed)
            for array in changed.values():
                packer.add_payload(Outflow.of_array(array))
        packer.add(message.values)
        if stream is not None:
            packer.add_payload(stream)
        message.values = packer.tokens
        if peer.released:
            message.released = drain(peer.released, _MAX_RELEASED)
        return CALLS.encode(message, packer.size), packer
    except BaseException:
        packer.abandon()
        peer.released.extend(message.released)
        raise


def writes(head: bytes, payload: Iterable[Buffer]) -> Iterator[tuple[bytes, Buffer]]:
    """Yield a frame in pairs: its small parts joined, and the large part after them, if any."""
    small, size = [head], len(head)
    for part in payload:
        if size + len(part) < _JOIN_BELOW:
            small.append(part)
            size += len(part)
        else:
            yield b"".join(small), part
            small, size = [], 0
    if size:
        yield b"".join(small), b""


def _are_plain(values: Iterable[Any]) -> bool:
    for value in values:  # noqa: SIM110  A generator would cost more than the rest of the check.
        if type(value) not in PLAIN:
            return False
    return True
