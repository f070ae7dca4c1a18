"""The client, as a worker's calls see it."""

from __future__ import annotations

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from packcall.ffi._host import Host
from packcall.ffi._local import LOCAL
from packcall.rpc._calls._line import Line
from packcall.rpc._calls._peer import Peer
from packcall.rpc._errors import ConnectionLostError
from packcall.rpc._wire._channel import is_disconnection
from packcall.rpc._wire._messages import ControlMessage, Ended, WantCallbackConnection


class ClientPeer(Peer):
    is_board = False

    def __init__(
        self, services: Mapping[str, Callable[..., Any]], tell: Callable[[ControlMessage], None]
    ) -> None:
        super().__init__("the client", deque())
        self.services = services
        #: Lines that the client has opened for callbacks from threads that serve none.
        self.arrivals: queue.SimpleQueue[Line] = queue.SimpleQueue()
        self._idle: list[Line] = []
        self._tell = tell

    @property
    def board(self) -> Host:
        return LOCAL

    @contextlib.contextmanager
    def line(self) -> Iterator[Line]:
        try:
            line = self._idle.pop()
        except IndexError:
            self._tell(WantCallbackConnection())
            line = self.arrivals.get()
        own, self.thread.line = self.thread.line, line
        try:
            yield line
        finally:
            self.thread.line = own
            if not line.busy:
                self._idle.append(line)

    def fail(self, line: Line, error: BaseException) -> NoReturn:
        self.give_up(line, error)
        raise ConnectionLostError(
            f"a callback lost its connection to the client: {error}"
        ) from None

    def give_up(self, line: Line, error: BaseException) -> None:
        """A line closes when its client thread ends. Any other fault ends the session."""
        if not (line.closed or is_disconnection(error)):
            self._tell(Ended("garbled", f"{type(error).__name__}: {error}"[:1024]))
        line.close()
