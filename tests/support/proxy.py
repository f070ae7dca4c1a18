"""A network between a client and a loopback server: it counts, delays, freezes and cuts."""

import contextlib
import queue
import socket
import threading
import time


class Proxy:
    def __init__(self, port, round_trip=0.0):
        #: What has been carried, in order, as (whether it was going to the server, bytes).
        self.traffic = []
        self.recording = True
        self.bytes_per_second = None  # This limits each direction of each connection.
        self.stalls_new = False
        self._stalled = set()
        self.target = port
        self._delay = round_trip / 2
        self._flowing = threading.Event()
        self._flowing.set()
        self.connections = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        _start(self._accept)

    def sent(self):
        return sum(len(data) for upward, data in self.traffic if upward)

    def freeze(self):
        """Carry nothing more, and tell neither end, as when a cable is pulled."""
        self._flowing.clear()

    def stall(self, which=slice(None)):
        """Carry nothing more on these connections, for good, and tell neither end."""
        self._stalled.update(sock for pair in self.connections[which] for sock in pair)

    def cut(self, which=slice(None)):
        for pair in self.connections[which]:
            for sock in pair:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self._flowing.set()
        for pair in self.connections:
            for sock in pair:
                sock.close()

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            far = socket.create_connection(("127.0.0.1", self.target))
            self.connections.append((near, far))
            if self.stalls_new:
                self.stall(slice(-1, None))
            for source, sink in (near, far), (far, near):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                on_the_way = queue.SimpleQueue()
                _start(self._receive, source, on_the_way, source is near)
                _start(self._deliver, on_the_way, sink)

    def _receive(self, source, on_the_way, upward):
        try:
            while self._flowing.wait() and (data := source.recv(1 << 20)):
                if source in self._stalled:
                    return
                if self.recording:
                    self.traffic.append((upward, data))
                on_the_way.put((time.monotonic() + self._delay, data))
        finally:
            on_the_way.put(None)

    def _deliver(self, on_the_way, sink):
        for due, data in iter(on_the_way.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            self._flowing.wait()
            while self.bytes_per_second and len(data) > 1000:
                sink.sendall(data[:1000])
                time.sleep(1000 / self.bytes_per_second)
                data = data[1000:]
            sink.sendall(data)
        self._flowing.wait()
        if sink not in self._stalled:
            sink.shutdown(socket.SHUT_WR)


def _start(function, *args):
    def run():
        with contextlib.suppress(OSError):
            function(*args)

    threading.Thread(target=run, daemon=True).start()
