"""Calls that are sent before the earlier ones are answered, to hide the round trip.

They use the calling thread's line, because a model's state belongs to the thread. Whoever uses that
line next collects their outcomes first, so the consumer may make other calls, or stop at any point.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from packcall.ffi._errors import raise_as_it_is
from packcall.rpc._calls._line import Failure, Line
from packcall.rpc._calls._peer import Peer
from packcall.rpc._calls._proxies import RemoteFunction
from packcall.rpc._wire._channel import Buffer

MAX_IN_FLIGHT = 8


def pipeline(function: RemoteFunction, calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
    """Yield each call's result. An error is raised in its turn, even one from `calls` itself."""
    flight = _Flight(function)
    source = iter(calls)
    while True:
        try:
            flight.send(next(source))
        except Exception as error:
            while flight.size:
                yield flight.take()
            if isinstance(error, StopIteration):
                return
            raise
        # Results that are here go out first: the next frame may be a camera's, and a while coming.
        while flight.size == MAX_IN_FLIGHT or flight.has_result():
            yield flight.take()


class _Flight:
    """The calls that have been sent and whose results have not been taken."""

    _line: Line

    def __init__(self, function: RemoteFunction) -> None:
        self.size = 0
        self._function = function
        self._peer: Peer = function._peer
        self._outcomes: deque[Any] = deque()

    def send(self, args: Sequence[Any]) -> None:
        function = self._function
        with self._peer.line() as line:
            while self.size > len(self._outcomes) and line is not self._line:
                self._collect()  # The iterator has moved to another thread.
            self._line = line
            head, payload = self._peer.pack_pipelined(function._handle, args, function._flags)
            with self._exchange():
                line.send(head, payload, self._write)
                # The function is kept along with its arguments, until the worker has used them.
                line.calls.append((function.name, (*args, function), monotonic()))
                line.pipelined.append(self._outcomes)
        self.size += 1

    def has_result(self) -> bool:
        return bool(self._outcomes or (self.size and self._line.has_input()))

    def take(self) -> Any:
        while not self._outcomes:
            self._collect()
        self.size -= 1
        if type(self._outcomes[0]) is Failure:
            raise_as_it_is(self._outcomes.popleft().error)
        return self._outcomes.popleft()

    def _collect(self) -> None:
        with self._exchange():
            if self._line.pipelined:
                self._peer.collect(self._line)

    def _write(self, data: Buffer) -> None:
        self._line.write_listening(data, self._listen)

    def _listen(self) -> None:
        if not self._line.pipelined:
            raise EOFError("the connection closed")
        self._peer.collect(self._line)

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        line = self._line
        with line.lock:
            try:
                line.busy = True
                yield
                line.busy = False
            except BaseException as error:
                self._peer.fail(line, error)
