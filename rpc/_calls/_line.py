"""A call connection, and where its conversation stands."""

from __future__ import annotations

import socket
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from packcall.rpc._wire._channel import Channel

#: A call's name, its arguments, and when it was sent.
Activity = tuple[str, Sequence[Any], float]


class Failure:
    """The outcome of a call that raised. Any other outcome is the call's result."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Line(Channel):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        #: The unanswered calls, either nested or pipelined. The outermost or oldest is first.
        self.calls: deque[Activity] = deque()
        #: For each unanswered pipelined call, the queue that its outcome goes to.
        self.pipelined: deque[deque[Any]] = deque()
        #: Whether a message is part-way across, or awaited, rather than a function running.
        self.busy = False
        #: Proxies named by the last replies. Dropped sooner, their release could overtake those.
        self.lent: list[Any] = []
        #: A pipeline's results may be collected by another thread than the line's own.
        self.lock = threading.RLock()
