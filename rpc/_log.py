"""The log of servers and trackers. A reader that stops reading it cannot stop their heartbeats.

Handlers run on a thread of their own. Whoever logs waits a moment for them, so a record is normally
written by the time the call returns. While they are behind nobody waits, and past a limit records
are dropped and counted.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import select
import threading
from collections.abc import Iterator

log = logging.getLogger("packcall.rpc")

_WAIT = 0.05
_MAX_BACKLOG = 1 << 20  # This counts the characters of the messages.
_PIECE = 3000  # A pipe that has any room takes this much, and a prefix, without blocking.


class _BackgroundHandling(logging.Filter):
    """Takes every record from the logger, and gives it to the logger's handlers later."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._queue: queue.SimpleQueue[tuple[logging.LogRecord, str]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._backlog = self._dropped = 0
        self._started = False

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        with self._changed:
            if not self._started:
                try:
                    threading.Thread(target=self._run, name="packcall-log", daemon=True).start()
                except RuntimeError:
                    return True
                self._started = True
            if (behind := self._backlog) >= _MAX_BACKLOG:
                self._dropped += 1
                return False
            self._backlog += len(message)
            self._queue.put((record, message))
            if not behind:
                self._changed.wait_for(lambda: not self._backlog, _WAIT)
        return False

    def _run(self) -> None:
        while True:
            record, message = self._queue.get()
            _handle(record, message)
            with self._changed:
                self._backlog -= len(message)
                dropped = 0 if self._backlog else self._dropped
                self._dropped -= dropped
                self._changed.notify_all()
            if dropped:
                notice = log.makeRecord(log.name, logging.WARNING, __file__, 0, "", (), None)
                _handle(notice, f"dropped {dropped:,} messages while nothing read this log")


def _handle(record: logging.LogRecord, message: str) -> None:
    for piece in _pieces(message):
        _await_room()
        with contextlib.suppress(Exception):  # A faulty handler must not end the log.
            log.callHandlers(logging.makeLogRecord({**vars(record), "msg": piece, "args": ()}))


def _pieces(message: str) -> Iterator[str]:
    while len(message) > _PIECE:
        end = message.rfind("\n", 0, _PIECE) + 1 or _PIECE
        yield message[:end].removesuffix("\n")
        message = message[end:]
    yield message


def _await_room() -> None:
    """A handler that blocked would hold its stream's lock, which Python needs in order to exit."""
    inherited = logging.root.handlers if log.propagate else []
    for handler in [*log.handlers, *inherited] or filter(None, [logging.lastResort]):
        if isinstance(handler, logging.StreamHandler):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It has no descriptor.
                poll = select.poll()
                poll.register(handler.stream.fileno(), select.POLLOUT)
                poll.poll()


_background = _BackgroundHandling()
log.addFilter(_background)
os.register_at_fork(after_in_child=_background.reset)
