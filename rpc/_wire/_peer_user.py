"""Which user of this machine holds the other end of a TCP connection.

TCP carries no identity, but on loopback both ends are in one kernel, and Linux says who made each
socket. Like `ss`, this asks through netlink's sock_diag, whose cost does not grow with the number
of sockets. Kernels that were built without it, and qemu-user, have the same facts in /proc/net.

The kernel gives a socket that its process has closed the user 0 and the inode 0. That must never
pass for root, so only a socket that has an inode counts.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import sys
from typing import NamedTuple

Address = tuple[str, int]

_AF_NETLINK = getattr(socket, "AF_NETLINK", 0)  # Only Linux has it.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF  # This means every state, or no cookie.
_TCP_LISTEN = 10
# These are nlmsghdr followed by inet_diag_req_v2, and by inet_diag_msg. See sock_diag(7).
_REQUEST = struct.Struct("=IHH8x BB2xI 36s4xII")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xII")
_ENDS = struct.Struct("!HH16s16s")
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class _Entry(NamedTuple):
    state: int
    user: int
    inode: int


def peer_user(sock: socket.socket) -> int | None:
    """Return the id of the peer's user, or None if no process here is known to hold that end."""
    if sys.platform != "linux":
        return None
    ends = sock.family, sock.getpeername()[:2], sock.getsockname()[:2]
    entry = _ask_netlink(*ends) or _search_proc(*ends)
    # If no connection matches, netlink answers with any listener that has the port.
    return entry.user if entry and entry.inode and entry.state != _TCP_LISTEN else None


def can_tell_users(family: int, host: str) -> bool:
    """Try `peer_user` on a connection that this process makes to itself."""
    with (
        socket.create_server((host, 0), family=family) as listener,
        socket.create_connection(listener.getsockname()[:2]),
        listener.accept()[0] as accepted,
    ):
        return peer_user(accepted) is not None


def _ask_netlink(family: int, local: Address, remote: Address) -> _Entry | None:
    hosts = (socket.inet_pton(family, host) for host, _ in (local, remote))
    ends = _ENDS.pack(local[1], remote[1], *hosts)
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    request = _REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ANY, ends, _ANY, _ANY)
    with (
        contextlib.suppress(OSError, struct.error),
        socket.socket(_AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.sendto(request, (0, 0))
        kind, *entry = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
        if kind == _SOCK_DIAG_BY_FAMILY:
            return _Entry(*entry)
    return None


def _search_proc(family: int, local: Address, remote: Address) -> _Entry | None:
    tables = {"tcp6": b""} if family == socket.AF_INET6 else {"tcp": b"", "tcp6": _MAPPED_IPV4}
    for table, prefix in tables.items():
        ends = [_as_in_proc(prefix + socket.inet_pton(family, h), p) for h, p in (local, remote)]
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),
            open(f"/proc/net/{table}") as rows,
        ):
            for row in map(str.split, rows):
                if row[1:3] == ends:
                    return _Entry(int(row[3], 16), int(row[7]), int(row[9]))
    return None


def _as_in_proc(host: bytes, port: int) -> str:
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", host))
    return f"{words}:{port:04X}"
