"""What must hold of the channel whether or not it is compiled. test_wire.py has its frames."""

import _thread
import functools
import operator
import os
import signal
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import packcall
from packcall.rpc._calls import _channel
from support.boards import eventually, within

MANY = 1 << 20  # No pair of sockets can hold so many bytes.


@pytest.fixture
def ends():
    """A channel, and the socket at its other end. A wait for either fails after 5 s."""
    near, far = socket.socketpair()
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        near.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 5, 0))
    far.settimeout(5)
    with near, far:
        yield _channel.Channel(near), far


def test_it_is_compiled_only_with_the_cython_binding():
    assert _channel.__file__.endswith(".so" if packcall.backend == "cython" else ".py")


@pytest.mark.parametrize(
    ("method", "args"),
    [("read_message", []), ("readinto", [bytearray(1)]), ("write", [b"head", bytes(MANY)])],
)
def test_ctrl_c_is_heeded_if_it_came_just_before_a_wait(ends, method, args):
    steps = _thread.interrupt_main, functools.partial(getattr(ends[0], method), *args)
    with within(3), pytest.raises(KeyboardInterrupt):
        list(map(operator.methodcaller("__call__"), steps))  # No bytecode runs between the two.


@pytest.fixture
def disturb(ends):
    """Return what interrupts the channel's wait, with a signal whose handler does not raise."""
    handled = threading.Event()
    before = signal.signal(signal.SIGUSR1, lambda *_: handled.set())

    def interrupt():
        eventually(lambda: ends[0].waits % 2)
        for _ in range(3):
            handled.clear()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            handled.wait(0.05)  # One that lands just before the system call does not end it.

    yield interrupt
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("sizes", [(MANY, 0), (10, MANY), (MANY, MANY)], ids=str)
def test_a_signal_loses_no_byte_of_a_write(ends, disturb, sizes):
    (channel, far), parts = ends, [*map(os.urandom, sizes)]
    with ThreadPoolExecutor(1) as pool, far.makefile("rb") as stream:
        received = pool.submit(lambda: disturb() or stream.read())
        channel.write(*parts)
        channel.close()
        assert received.result() == b"".join(parts)


def test_a_signal_does_not_fail_a_read(ends, disturb):
    channel, far = ends
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: disturb() or far.sendall(b"late"))
        assert channel.read(4) == b"late"


def test_a_closed_channel_does_not_use_the_file_that_took_its_number(ends):
    channel, number = ends[0], ends[0].socket.fileno()
    channel.close()
    os.dup2(ends[1].fileno(), number)
    try:
        for use in channel.read_message, lambda: channel.write(b"data"):
            with pytest.raises(OSError, match="Bad file descriptor"):
                use()
    finally:
        os.close(number)
