"""Sockets that a forked child must not hold, since their closing is how the other end finds out."""

from __future__ import annotations

import os
import socket
import weakref

_kept: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_children(sock: socket.socket) -> socket.socket:
    _kept.add(sock)
    return sock


def _let_go() -> None:
    if sockets := [sock for sock in _kept if sock.fileno() >= 0]:
        # Streams and OpenSSL remember each number, so it must not be freed for another file's use.
        with open(os.devnull, "r+b", buffering=0) as nothing:
            for sock in sockets:
                os.dup2(nothing.fileno(), sock.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_let_go)
