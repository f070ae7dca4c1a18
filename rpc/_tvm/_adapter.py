"""What the core asks of this adapter: to serve TVM's peers, to refuse them, or to name one."""

from __future__ import annotations

import socket
from collections.abc import Callable

from packcall.rpc._adapters import Adapter, HandshakeHandler
from packcall.rpc._log import log
from packcall.rpc._tvm import _codec
from packcall.rpc._tvm._gateway import Gateway, finish
from packcall.rpc._tvm._registration import TvmRegistration
from packcall.rpc._tvm._tracker_protocol import TvmTrackerProtocol
from packcall.rpc._tvm._tracker_wire import FAILURE, PROTOCOL, encode
from packcall.rpc._wire._codec import Role
from packcall.rpc._wire._handshake import OWNER_ONLY
from packcall.rpc._wire._sockets import receive_exactly

_TIMEOUT = 1.0


def no_sessions(reason: str) -> HandshakeHandler:
    """For `tvm.rpc.connect`, which raises the reason."""
    return _refusing(reason, b"".join([_codec.acceptance(""), *_codec.exception(reason)]))


def no_tracker(reason: str) -> HandshakeHandler:
    """A wrong magic makes TVM say "not RPC Tracker". After a mere hang-up, its server spins."""
    return _refusing(reason, bytes(len(_codec.TRACKER_MAGIC)))


def failed_requests(reason: str) -> HandshakeHandler:
    """For `tvm.rpc.connect_tracker`, whose first request or summary raises the reason."""
    return _refusing(reason, _codec.TRACKER_MAGIC + encode([FAILURE, reason]))


def _refusing(reason: str, last_message: bytes) -> HandshakeHandler:
    async def handshake(sock: socket.socket, origin: str) -> None:
        log.warning("refused a TVM server or client from %s: %s", origin, reason)
        await finish(sock, last_message)

    return handshake


_NO_KEY = b"client:packcall-asks-what-this-is"  # It matches no server's, so no session begins.
_KINDS = [
    (
        _codec.SESSION_MAGIC + len(_NO_KEY).to_bytes(4, "little") + _NO_KEY,
        _codec.KEY_MISMATCH,
        "an Apache TVM RPC server, which packcall's client cannot use. Run `packcall server` on "
        "that board, with --tvm-compat if TVM's clients need it too.",
    ),
    (
        _codec.TRACKER_MAGIC,
        _codec.TRACKER_MAGIC,
        "an Apache TVM RPC tracker, which packcall's client cannot use. Run `packcall tracker "
        "--tvm-compat` in its place, which serves TVM's servers and clients too.",
    ),
]


def recognise(dial: Callable[[], socket.socket]) -> str | None:
    """Say what the listener is and what to do, if it is TVM's."""
    for question, answer, description in _KINDS:
        try:
            with dial() as sock:
                sock.settimeout(_TIMEOUT)
                sock.sendall(question)
                if receive_exactly(sock, len(answer)) == answer:
                    return description
        except (EOFError, OSError):
            continue
    return None


_NEEDS_FLAG = "this packcall server was started without --tvm-compat, which TVM's clients need"
_NOT_A_SERVER = "this is a packcall tracker, not a server. Use tvm.rpc.connect_tracker."

ADAPTER = Adapter(
    protocol=PROTOCOL,
    worker_module="packcall.rpc._tvm._in_worker",
    recognise=recognise,
    refusals={
        Role.CONTROL: {
            _codec.SESSION_MAGIC: no_sessions(_NEEDS_FLAG),
            _codec.TRACKER_MAGIC: no_tracker("it wanted a tracker, and this is a server"),
        },
        Role.TRACKER: {
            _codec.SESSION_MAGIC: no_sessions(_NOT_A_SERVER),
            _codec.TRACKER_MAGIC: no_tracker("that needs --tvm-compat"),
        },
    },
    user_refusals={
        _codec.SESSION_MAGIC: no_sessions(f"this packcall server {OWNER_ONLY}"),
        _codec.TRACKER_MAGIC: failed_requests(f"this packcall tracker {OWNER_ONLY}"),
    },
    gateway=Gateway,
    tracker_protocol=TvmTrackerProtocol,
    registration=TvmRegistration,
)
