"""Frames, whole and in pieces, sound and not. Bad ones end in ProtocolError, and nothing else."""

import contextlib
import random
import socket
import threading
import tracemalloc
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packcall import rpc
from packcall.ffi._local import LOCAL
from packcall.rpc._calls._channel import Channel, Failure
from packcall.rpc._calls._peer import Peer
from packcall.rpc._wire import _messages as wire
from packcall.rpc._wire._codec import CALLS, CONTROL, HEADER
from packcall.rpc._wire._sockets import TLS_RECORD
from support.values import DTYPES, same, values


class Offline(Peer):
    """One end of a session, whose connection brings `data` and then ends."""

    talks_to_board, board = False, LOCAL
    channel = fail = None

    def __init__(self, data=b"", piece=1 << 20):
        super().__init__("the peer", deque())
        self.services = {"count": lambda *args: len(args)}
        self.exports.add(self.services["count"])
        near, self.far = socket.socketpair()
        self.near = Channel(near)
        weakref.finalize(self, self.far.close)
        if len(data) <= min(piece, 4096):
            arrive(self.far, data, piece)
        else:
            threading.Thread(target=arrive, args=(self.far, data, piece), daemon=True).start()

    def receive(self):
        message, size = self.near.read_message()
        if isinstance(message, wire.Call):
            return self.near.answer(self, message, size)
        return self.near.read_outcome(self, message, size, "f", None)


def arrive(sock, data, piece):
    with contextlib.suppress(OSError), memoryview(data) as view:
        for start in range(0, len(data), piece):
            sock.sendall(view[start : start + piece])
        sock.shutdown(socket.SHUT_WR)


def frame_of(outcome):
    sender = Offline()
    with ThreadPoolExecutor(1) as pool, sender.far.makefile("rb") as stream:
        sent = pool.submit(stream.read)
        with contextlib.closing(sender.near):
            sender.near.reply(sender, outcome, None, False)
        return sent.result()


def frame(message, payload=b""):
    return CALLS.encode(message, len(payload)) + payload


def feed(data):
    with contextlib.suppress(rpc.ProtocolError, EOFError):
        Offline(data).receive()


def test_the_example_in_the_protocols_description():
    call = CALLS.encode(wire.Call([], 7, [1, "a"], 0))
    assert call.hex(" ") == "09 00 00 00 00 00 00 00 00 00 00 00 95 00 90 07 92 01 a1 61 00"


@pytest.mark.slow
@pytest.mark.parametrize("piece", [1 << 20, 1])
@given(values)
def test_a_frame_is_read_exactly_whole_or_byte_by_byte(piece, value):
    receiver = Offline(frame_of(value) + b"trailing", piece)
    assert same(receiver.receive(), value)
    assert receiver.near.read(8) == b"trailing"


def test_a_header_may_lie_across_the_end_of_the_buffer():
    for short in range(HEADER.size + 2):
        first = frame(result("x" * (TLS_RECORD - short - HEADER.size - 8)))
        assert len(first) == TLS_RECORD - short
        receiver = Offline(first + frame(result(short)))
        receiver.receive()
        assert receiver.receive() == short


def test_a_frame_cut_anywhere_is_a_closed_connection():
    whole = frame_of([b"bytes", np.arange(3), {"é": None}])
    for size in range(len(whole)):
        with pytest.raises(EOFError):
            Offline(whole[:size]).receive()


def result(*tokens, changed=()):
    return wire.Return([], list(changed), list(tokens))


UNSOUND = {
    "limits are 16,777,216": HEADER.pack(2**24 + 1, 0),
    "and 17,179,869,184": HEADER.pack(1, 2**34 + 1),
    "malformed": HEADER.pack(100_000, 0) + b"\x91" * 100_000,
    "only 2 to fill": frame(result(wire.Blob(2**40, False)), b"ab"),
    "only 0 to fill": frame(result(wire.Array("int8", (2**31, 2**31), True))),
    "unknown dtype 'O'": frame(result(wire.Array("O", (1,), True)), bytes(8)),
    "items missing": frame(result(wire.Container("list", 2**62))),
    "more than 64 deep": frame(result(*[wire.Container("list", 1)] * 1000)),
    "longer than its values": frame(result(None), b"extra"),
    "2 results": frame(result(1, 2)),
    "array that it was not sent": frame(result(None, changed=[0]), b"a"),
    "only a service": frame(wire.Call([], 1, [], wire.STREAMED)),
    "unknown service 'later'": frame(wire.Call([], "later", [], 0)),
    f"handle {id(print)}, which": frame(wire.Call([], id(print), [], 0)),
    "handle -1, which": frame(result(wire.YourHandle(-1))),
    "handle 1, which": frame(wire.Call([1, 1], "count", [], 0)),
}


@pytest.mark.parametrize("words", UNSOUND, ids=range(len(UNSOUND)))
def test_an_unsound_frame_is_refused_before_anything_is_allocated(words):
    tracemalloc.start()
    try:
        with pytest.raises(rpc.ProtocolError, match=words):
            Offline(UNSOUND[words]).receive()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["SystemExit", "eval", "os.system", "RemoteTraceback"])
def test_only_known_exception_types_are_rebuilt(name):
    client = Offline(frame(wire.Raise([], [], [None, "1"], name, "summary", "")))
    client.talks_to_board = True
    outcome = client.receive()
    assert (type(outcome.error), str(outcome.error)) == (rpc.RemoteError, "summary")


# ---- Fuzzing -------------------------------------------------------------------------------------

numbers = st.integers(0, 4) | st.sampled_from([2**31, 2**62, 2**63 - 1, 2**64 - 1])
dtypes = st.sampled_from([*DTYPES, "", "O"])
shapes = st.lists(numbers, max_size=3).map(tuple) | st.just((1,) * 64)
devices = st.builds(wire.BoardDevice, st.sampled_from(["cpu", "abacus"]), numbers)
tokens = st.lists(
    st.one_of(
        st.none(),
        numbers,
        st.text(max_size=2),
        devices,
        st.builds(wire.Container, st.sampled_from(["list", "tuple", "dict"]), numbers),
        st.builds(wire.Blob, numbers, st.booleans()),
        st.builds(wire.Array, dtypes, shapes, st.booleans()),
        st.builds(wire.TypeName, dtypes),
        *(
            st.builds(kind, numbers)
            for kind in (wire.Address, wire.FunctionHandle, wire.YourHandle)
        ),
        *(st.builds(kind, numbers, st.just("")) for kind in (wire.ModuleHandle, wire.ObjectHandle)),
        st.builds(wire.TensorHandle, numbers, dtypes, shapes, devices),
    ),
    max_size=6,
)
few = st.just([]) | st.lists(numbers, max_size=2)
kinds = st.sampled_from(["OSError", "SyntaxError", "UnicodeDecodeError", "WorkerCrashedError"])
messages = st.one_of(
    st.builds(wire.Call, few, st.sampled_from(["count", 1]), tokens, st.integers(0, 7)),
    st.builds(wire.Return, few, few, tokens),
    st.builds(wire.Raise, few, few, tokens, kinds, st.just(""), st.just("")),
)


@pytest.mark.slow
@settings(max_examples=500)
@given(messages, st.binary(max_size=8))
def test_any_sequence_of_tokens_is_read_or_refused(message, payload):
    feed(frame(message, payload))


def mutations(seeds, count):
    rng = random.Random(0)
    for _ in range(count):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 2])] = rng.randbytes(rng.choice([0, 1, 1, 1, 2]))
        yield bytes(data)


RICH = [np.eye(2), {"a": (1.5, b"bytes", "é")}, print, object(), np.dtype("int8")]
CALL = [wire.Container("dict", 1), 1, wire.Array("int16", (2, 1), True), wire.YourHandle(1)]


@pytest.mark.slow
def test_a_damaged_call_or_reply_is_read_or_refused():
    seeds = [frame_of(RICH), frame_of(Failure(OSError(2, "no", "name")))]
    seeds.append(frame(wire.Call([], "count", CALL, 0), bytes(4)))
    for data in mutations(seeds, 30_000):
        feed(data)


def test_a_damaged_control_message_is_read_or_refused():
    capabilities = wire.Capabilities("1", "cython", [("cpu", 0, "aarch64", None)])
    seeds = [wire.Hello("me", 0, 10.0), wire.Beat([1, 2]), wire.Ended("crashed", "", 11)]
    seeds.append(wire.Welcome("board", bytes(16), bytes(16), 0, capabilities))
    for data in mutations(list(map(msgspec.msgpack.encode, seeds)), 30_000):
        with contextlib.suppress(rpc.ProtocolError):
            CONTROL.decode_envelope(data)


@pytest.mark.parametrize("words", ["limits are 16,777,216", "handle 1, which", "more than 64 deep"])
def test_a_worker_that_is_sent_an_unsound_frame_ends_the_session_and_says_why(remote, words):
    nested = wire.Call([], "listdir", [wire.Container("list", 1)] * 100, 0)
    stale = wire.Call([], 1, [], 0)
    data = {"more than 64 deep": frame(nested), "handle 1, which": frame(stale)}
    remote.listdir()
    remote._peer.thread.channel.socket.sendall(data.get(words, UNSOUND[words]))
    with pytest.raises(rpc.ProtocolError, match=words):
        remote.listdir()
