"""Boards and waiters that are only a socket to a tracker, and say what a test tells them to."""

import os
import socket

from packcall.rpc._wire._codec import FROM_TRACKER, PREAMBLE, TO_TRACKER, Role
from packcall.rpc._wire._handshake import opening
from packcall.rpc._wire._lab_messages import Accepted, Facts, Register, Request, Reserve, Status
from packcall.rpc._wire._messages import Beat

OPENING = opening(Role.TRACKER, secure=False).pack()
FREE = Status("free")


def entry(name, key="coral", *, status=FREE, host="127.0.0.1", port=9, instance=None, facts=None):
    """Nothing listens at its address, so its grants are only to be looked at."""
    return Register(key, name, host, port, instance or os.urandom(16), facts or Facts(), status)


def agreement(token, holder=""):
    return Status("reserved", holder, 0, token, kept=True)


class Peer:
    def __init__(self, port, first=None):
        self.sock = socket.create_connection(("127.0.0.1", port), timeout=20)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = self.sock.makefile("rb")
        self.sock.sendall(OPENING)
        assert self._stream.read(PREAMBLE.size) == OPENING
        if first:
            self.send(first)

    def send(self, message):
        self.sock.sendall(TO_TRACKER.encode(message))

    def read(self):
        return FROM_TRACKER.read(self._stream)

    def expect(self, kind, passing=()):
        """Return the next message that is not a beat, which is answered, or one of `passing`."""
        while isinstance(message := self.read(), (Beat, *passing)) and type(message) is not kind:
            if isinstance(message, Beat):
                self.send(Beat())
        assert isinstance(message, kind), message
        return message

    def agree(self):
        reserve = self.expect(Reserve)
        self.send(agreement(reserve.token, reserve.holder))
        return reserve

    def await_hang_up(self):
        try:
            while self._stream.read1(1 << 16):
                pass
        except ConnectionResetError:
            pass

    def close(self):
        self._stream.close()
        self.sock.close()


class Peers:
    """Opens connections to the tracker at `port`, and closes them all at the end."""

    def __init__(self, port):
        self.port = port
        self._all = []

    def open(self, first=None):
        self._all.append(Peer(self.port, first))
        return self._all[-1]

    def board(self, *args, **options):
        return self._accepted(entry(*args, **options))

    def waiter(self, holder="ann", key="coral", **options):
        return self._accepted(Request(key, holder, **options))

    def _accepted(self, first):
        peer = self.open(first)
        peer.accepted = peer.expect(Accepted)
        return peer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for peer in self._all:
            peer.close()
