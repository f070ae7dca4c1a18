"""The least that Python can do: a request is two sizes and that many bytes, and so is its answer.

As a program, it serves one connection on loopback and prints its port. An argument is a file of
credentials, for TLS.
"""

import socket
import struct
import sys

import numpy as np

from packcall.rpc._credentials import tls_context

SIZES = struct.Struct("<II")


class End:
    def __init__(self, sock, credentials, *, server):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if credentials:
            sock = tls_context(credentials, server=server).wrap_socket(sock, server_side=server)
        self.socket = sock

    def fill(self, view):
        while view:
            if not (size := self.socket.recv_into(view)):
                raise EOFError
            view = view[size:]


class Client(End):
    def __init__(self, port, credentials):
        super().__init__(socket.create_connection(("127.0.0.1", port)), credentials, server=False)

    def call(self):
        self.socket.sendall(SIZES.pack(0, 0))
        self.socket.recv(1)

    def send(self, array):
        self.socket.sendall(SIZES.pack(array.nbytes, 0))
        self.socket.sendall(array)
        self.socket.recv(1)

    def fetch(self, size):
        self.socket.sendall(SIZES.pack(0, size))
        array = np.empty(size, "uint8")
        self.fill(array.data)
        return array


def serve(credentials=None):
    memory = np.ones(64 << 20, "uint8").data
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        end = End(listener.accept()[0], credentials, server=True)
    while header := end.socket.recv(SIZES.size):
        incoming, outgoing = SIZES.unpack(header)
        if incoming:
            end.fill(memory[:incoming])
        end.socket.sendall(memory[:outgoing] if outgoing else b"\0")


if __name__ == "__main__":
    serve(*sys.argv[1:])
