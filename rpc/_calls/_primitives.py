"""Four steps that every frame takes. _primitives.pxd has each in C, for the compiled channel."""

from __future__ import annotations

import socket

from packcall.rpc._wire._codec import HEADER
from packcall.rpc._wire._sockets import Buffer

unpack_header = HEADER.unpack_from
receive_some = socket.socket.recv_into


def with_header(envelope: bytes, payload_size: int) -> bytes:
    return HEADER.pack(len(envelope), payload_size) + envelope


def send_some(sock: socket.socket, data: Buffer, more: Buffer) -> int:
    """Send both, and return how many bytes went. A signal may cut that short."""
    return sock.sendmsg((data, more)) if more else sock.send(data)
