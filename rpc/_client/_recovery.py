"""Connections that freeze while others work, as behind a proxy, or when Wi-Fi roams.

A call's connection may stall while heartbeats go on: `StallDetector` tells that from a long call.
The control connection may freeze too, so that the server never hears that its client has gone:
`abandon` tells it on a new one.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import threading
import time
from collections.abc import Iterable, Mapping

from packcall.rpc._client._dialer import Dialer
from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._wire._codec import CONTROL, beat_interval
from packcall.rpc._wire._link import TimedLink
from packcall.rpc._wire._messages import Abandon

_MAX_PROBES = 1024  # So many fit in a beat.
_MAX_LISTED = 16  # A server has one session, so only the latest tickets can matter.
_ANSWER_TIMEOUT = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_GIVE_UP_AFTER = 3600.0
_EXIT_WAIT = 1.0


class StallDetector:
    """A connection has stalled if both of its ends wait on it for `timeout`, and no byte arrives.

    In a long call only the client waits. Each end has a `Channel.waits`, by connection number.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._longest_step = 2 * beat_interval(timeout)
        self._ours: Mapping[int, int] = {}
        # For each suspect, this has both ends' counts, when they were seen, and for how long.
        self._suspects: dict[int, tuple[tuple[int, int], float, float]] = {}

    def probes(self, ours: Mapping[int, int]) -> list[int]:
        """Return the connections to ask the worker about: those in one wait since the last beat."""
        before, self._ours = self._ours, ours
        stuck = [each for each, waits in ours.items() if waits % 2 and waits == before.get(each)]
        return stuck[:_MAX_PROBES]

    def is_stalled(self, ours: Mapping[int, int], theirs: Iterable[tuple[int, int]]) -> bool:
        """Take in the worker's answer. A gap between answers counts as two beats at most."""
        before, self._suspects, now = self._suspects, {}, time.monotonic()
        for number, waits in theirs:
            if waits % 2 and ours.get(number, 0) % 2:
                counts, stalled = (ours[number], waits), 0.0
                if number in before and before[number][0] == counts:
                    _, seen, stalled = before[number]
                    stalled += min(now - seen, self._longest_step)
                self._suspects[number] = counts, now, stalled
        return any(stalled >= self._timeout for _, _, stalled in self._suspects.values())


# These are the sessions that their servers may still hold: by ticket, the address and the thread.
_unconfirmed: dict[bytes, tuple[str, threading.Thread]] = {}


def abandon(dialer: Dialer, ticket: bytes) -> None:
    """Tell a server in the background that a session is over, trying until it answers."""
    thread = threading.Thread(
        target=_keep_telling, args=(dialer, ticket), name="packcall-abandon", daemon=True
    )
    _unconfirmed[ticket] = dialer.address, thread
    with contextlib.suppress(RuntimeError):  # With no thread, the next Hello still tells it.
        thread.start()


def abandoned(address: str) -> list[bytes]:
    """Return the tickets for a Hello to carry, since it may overtake the thread."""
    entries = _unconfirmed.copy().items()
    return [ticket for ticket, (where, _) in entries if where == address][-_MAX_LISTED:]


def _keep_telling(dialer: Dialer, ticket: bytes) -> None:
    deadline, pause = time.monotonic() + _GIVE_UP_AFTER, _FIRST_PAUSE
    while not _tell(dialer, ticket) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    del _unconfirmed[ticket]


def _tell(dialer: Dialer, ticket: bytes) -> bool:
    """Return whether the matter is settled: the server has answered, or it is no longer there."""
    try:
        with dialer.open_control() as sock:
            link = TimedLink(sock, CONTROL, _ANSWER_TIMEOUT)
            link.send(Abandon(ticket))
            CONTROL.read(link.stream)
    except (ConnectionLostError, EOFError, OSError) as error:
        return getattr(error.__context__, "errno", None) == errno.ECONNREFUSED
    except RPCError:
        pass
    return True


@atexit.register
def _finish_telling() -> None:
    """A command exits as soon as it fails, and its next run must find the board free."""
    deadline = time.monotonic() + _EXIT_WAIT
    for _, thread in _unconfirmed.copy().values():
        if thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=_unconfirmed.clear)
