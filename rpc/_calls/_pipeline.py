"""Calls that are sent before the earlier ones are answered, to hide the round trip.

They use the calling thread's channel, because a model's state belongs to the thread. Whoever uses
it next collects their outcomes first, so the consumer may make other calls, or stop at any point.
"""

from __future__ import annotations

import select
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from packcall.ffi._errors import raise_as_it_is
from packcall.rpc._calls._channel import Channel, Failure, pack, writes
from packcall.rpc._calls._handles import RemoteFunction
from packcall.rpc._calls._peer import Peer
from packcall.rpc._wire._codec import CLOSED
from packcall.rpc._wire._messages import PIPELINED, Call
from packcall.rpc._wire._sockets import Buffer, wait_for, would_block

MAX_IN_FLIGHT = 8


def pipeline(
    peer: Peer, function: RemoteFunction, calls: Iterable[Sequence[Any]], ready: Callable[[], bool]
) -> Iterator[Any]:
    """Yield each call's result. An error is raised in its turn, even one from `calls` itself.

    Unless `ready()`, the next call is not taken from `calls` while a result is outstanding.
    """
    pending = _PendingCalls(peer, function)
    source = iter(calls)
    while True:
        try:
            pending.send(next(source))
        except Exception as error:
            while pending.size:
                yield pending.take()
            if isinstance(error, StopIteration):
                return
            raise
        while (
            pending.size == MAX_IN_FLIGHT or pending.has_result() or (pending.size and not ready())
        ):
            yield pending.take()


class _PendingCalls:
    """The calls that have been sent and whose results have not been taken."""

    _channel: Channel

    def __init__(self, peer: Peer, function: RemoteFunction) -> None:
        self.size = 0
        self._function = function
        self._peer = peer
        self._outcomes: deque[Any] = deque()

    def send(self, args: Sequence[Any]) -> None:
        function = self._function
        with self._peer.channel() as channel:
            while self.size > len(self._outcomes) and channel is not self._channel:
                self._collect()  # The iterator has moved to another thread.
            self._channel = channel
            call = Call([], function._handle, list(args), function._flags | PIPELINED)
            head, packer = pack(self._peer, call, None, False, None)
            with self._peer.exchange(channel):
                for data, more in writes(head, packer.payload().parts if packer else ()):
                    self._write(data)
                    self._write(more)
                # The function is kept along with its arguments, until the worker has used them.
                channel.calls.append((function.name, (*args, function), monotonic()))
                channel.pipelined.append(self._outcomes)
        self.size += 1

    def has_result(self) -> bool:
        return bool(self._outcomes or (self.size and self._channel.has_input()))

    def take(self) -> Any:
        while not self._outcomes:
            self._collect()
        self.size -= 1
        if type(self._outcomes[0]) is Failure:
            if self._channel.refusal:
                self._channel.close()
            raise_as_it_is(self._outcomes.popleft().error)
        return self._outcomes.popleft()

    def _collect(self) -> None:
        with self._peer.exchange(self._channel):
            if self._channel.pipelined:
                self._channel.collect(self._peer)

    def _write(self, data: Buffer) -> None:
        """Write, but collect whenever the worker is trying to write too, so neither is stuck."""
        channel, sock = self._channel, self._channel.socket
        rest = memoryview(data)
        while rest:
            sock.setblocking(False)
            try:
                rest = rest[sock.send(rest) :]
                continue
            except OSError as error:
                if not would_block(error):
                    raise
            finally:
                sock.setblocking(True)
            channel.waits += 1
            events = wait_for(sock, select.POLLIN | select.POLLOUT, None)
            channel.waits += 1
            if events != select.POLLOUT:
                if not channel.pipelined:
                    raise EOFError(CLOSED)
                channel.collect(self._peer)
