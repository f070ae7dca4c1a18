"""One board that is reached without a tracker."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from packcall.rpc._client._session import Session, connect
from packcall.rpc._client._ssh import Destination
from packcall.rpc._errors import BoardBusyError, ConnectionLostError
from packcall.rpc._runner._source import Source
from packcall.rpc._server._server import local_session
from packcall.rpc._server._tunnel import ssh_session

_PAUSE = 0.2
_RESTART = 10.0  # How long a board that has served is given to come back.


class DirectSource(Source):
    """A machine over ssh, a server or, with None, a private worker.

    Only a server refuses a second session, so give this one job at a time.
    """

    def __init__(
        self,
        name: str,
        where: Destination | tuple[str, int] | None,
        credentials: str | None,
        wait_timeout: float | None,
    ) -> None:
        super().__init__(name)
        self._where, self._credentials, self._wait_timeout = where, credentials, wait_timeout

    def lease(
        self, session_timeout: float, avoid: Sequence[str], on_wait: Callable[..., None]
    ) -> Session:
        started = time.monotonic()
        while True:
            try:
                session = self._open(session_timeout)
            except (BoardBusyError, ConnectionLostError) as error:
                limit = self._wait_timeout
                if isinstance(error, ConnectionLostError):
                    limit = _RESTART if limit is None else limit
                    limit = limit if self._proven or avoid else 0
                if limit is not None and time.monotonic() - started >= limit:
                    self.waiting = ""
                    raise
                self.waiting = f"Waiting for {self.key}: {error}"
                on_wait()
                time.sleep(_PAUSE)
            else:
                self.waiting = ""
                self._held.add(id(session))
                return session

    def learn(self, error: BaseException | None) -> None:
        super().learn(error)
        if isinstance(error, ConnectionLostError):
            self._proven = False

    def use_credentials(self, path: str) -> None:
        self._credentials = path

    def _open(self, session_timeout: float) -> Session:
        if self._where is None:
            return local_session(session_timeout)
        if isinstance(self._where, Destination):
            return ssh_session(self._where, session_timeout)
        return connect(*self._where, session_timeout, credentials=self._credentials)
