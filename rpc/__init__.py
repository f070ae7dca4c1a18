"""Run functions and models on another machine, or in a private worker on this one."""

import importlib as _importlib
import typing as _typing

from packcall.rpc._errors import (
    AuthenticationError,
    BoardBusyError,
    ConnectionLostError,
    NoBoardError,
    ProtocolError,
    RemoteError,
    RPCError,
    SessionTimeoutError,
    WorkerCrashedError,
)

__all__ = [
    "AuthenticationError",
    "BoardBusyError",
    "ConnectionLostError",
    "JobResult",
    "LibraryJob",
    "ModelJob",
    "NoBoardError",
    "ProtocolError",
    "QueueStatus",
    "RPCError",
    "RemoteError",
    "Runner",
    "Server",
    "Session",
    "SessionTimeoutError",
    "Tracker",
    "TrackerSession",
    "WorkerCrashedError",
    "connect",
    "connect_tracker",
    "keygen",
    "local_session",
    "request_remote",
]

# These are imported on first use, so a worker holds no server, and a server no tracker or runner.
# `ModelJob` is defined in the layer above, which knows models.
_LATE = {
    "JobResult": "rpc._runner._jobs",
    "LibraryJob": "rpc._runner._jobs",
    "ModelJob": "_bench",
    "QueueStatus": "rpc._client._waiter",
    "Runner": "rpc._runner._batch",
    "Server": "rpc._server._server",
    "Session": "rpc._client._session",
    "Tracker": "rpc._tracker._tracker",
    "TrackerSession": "rpc._client._lab",
    "connect": "rpc._client._session",
    "connect_tracker": "rpc._client._lab",
    "keygen": "rpc._credentials",
    "local_session": "rpc._server._server",
    "request_remote": "rpc._client._lab",
}

if _typing.TYPE_CHECKING:
    from packcall._bench import ModelJob
    from packcall.rpc._client._lab import TrackerSession, connect_tracker, request_remote
    from packcall.rpc._client._session import Session, connect
    from packcall.rpc._client._waiter import QueueStatus
    from packcall.rpc._credentials import keygen
    from packcall.rpc._runner._batch import Runner
    from packcall.rpc._runner._jobs import JobResult, LibraryJob
    from packcall.rpc._server._server import Server, local_session
    from packcall.rpc._tracker._tracker import Tracker
else:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'packcall.rpc' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"packcall.{_LATE[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE})
