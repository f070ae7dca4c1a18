"""Run functions and models on another machine, or in a private worker on this one."""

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
from packcall.rpc._server import Server, local_session
from packcall.rpc._session import Session, connect

__all__ = [
    "AuthenticationError",
    "BoardBusyError",
    "ConnectionLostError",
    "NoBoardError",
    "ProtocolError",
    "RPCError",
    "RemoteError",
    "Server",
    "Session",
    "SessionTimeoutError",
    "WorkerCrashedError",
    "connect",
    "keygen",
    "local_session",
]
