"""Calls that are sent before the earlier ones are answered, to hide the round trip.

They use the calling thread's channel, because a model's state belongs to the thread. Whoever uses
it next collects their outcomes first, so the consumer may make other calls, or stop at any point.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from packcall.ffi._errors import raise_as_it_is
from packcall.rpc._calls._handles import RemoteFunction
from packcall.rpc._calls._peer import CallChannel, Failure, Peer
from packcall.rpc._wire._channel import Buffer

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

    _channel: CallChannel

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
            head, payload = self._peer.pack_pipelined(function._handle, args, function._flags)
            with self._peer.exchange(channel):
                channel.send(head, payload, self._write)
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
                self._peer.collect(self._channel)

    def _write(self, data: Buffer) -> None:
        self._channel.write_listening(data, self._listen)

    def _listen(self) -> None:
        if not self._channel.pipelined:
            raise EOFError("the connection closed")
        self._peer.collect(self._channel)
