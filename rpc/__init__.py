"""Run functions and models on another machine, or in a private worker on this one."""

from typing import Any

from packcall.rpc._client._lab import TrackerSession, connect_tracker, request_remote
from packcall.rpc._client._session import Session, connect
from packcall.rpc._client._waiter import QueueStatus
from packcall.rpc._credentials import keygen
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
from packcall.rpc._runner._batch import Runner
from packcall.rpc._runner._jobs import JobResult, LibraryJob
from packcall.rpc._server._server import Server, local_session
from packcall.rpc._tracker._tracker import Tracker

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


def __getattr__(name: str) -> Any:
    """`ModelJob` was released under this name, and is defined above, where models are known."""
    if name != "ModelJob":
        raise AttributeError(f"module 'packcall.rpc' has no attribute {name!r}")
    from packcall._bench import ModelJob

    return ModelJob
