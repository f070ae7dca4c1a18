"""Files to and from the session's folder. Neither end holds more than a piece that it need not."""

from __future__ import annotations

import hashlib
import io
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from packcall.rpc._board_peer import BoardPeer
from packcall.rpc._errors import RPCError
from packcall.rpc._wire._payload import PIECE, Outflow


def upload_file(peer: BoardPeer, name: str, file: BinaryIO) -> None:
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and status.st_size > PIECE:
        _upload(peer, name, file, status.st_size)
    else:  # Pipes, and the kernel's files, do not know their size.
        upload_bytes(peer, name, file.read())


def upload_bytes(peer: BoardPeer, name: str, data: bytes) -> None:
    _upload(peer, name, io.BytesIO(data), len(data))


def download(peer: BoardPeer, name: str) -> bytes:
    received = io.BytesIO()
    while True:
        piece, size = peer.ask("download", name, received.tell())
        received.write(piece)
        if peer.progress and size > PIECE:
            peer.progress(received.tell(), size)
        if len(piece) < PIECE or received.tell() >= size:
            return received.getvalue()


def _upload(peer: BoardPeer, name: str, file: BinaryIO, size: int) -> None:
    digest = None
    if 0 < size <= peer.cache_size:
        hasher = hashlib.sha256()
        for piece in _pieces(file, size, name):
            hasher.update(piece)
        digest = hasher.hexdigest()
        if peer.ask("restore", name, digest):
            return
    peer.ask("upload", name, digest, Outflow(size, _pieces(file, size, name)))


def _pieces(file: BinaryIO, size: int, name: str) -> Iterator[bytes]:
    file.seek(0)
    while size:
        try:
            piece = file.read(min(size, PIECE))
        except OSError as error:  # It must not be taken for the connection's.
            raise RPCError(f"cannot read the file to upload as {name!r}: {error}") from None
        if not piece:
            raise RPCError(f"the file to upload as {name!r} shrank while it was being read")
        size -= len(piece)
        yield piece
