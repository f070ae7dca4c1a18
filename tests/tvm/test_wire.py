"""TVM's session protocol, from clients that TVM would not be. None of this needs TVM."""

import contextlib
import random
import socket
import struct

import pytest

from packcall import rpc
from packcall.rpc._tvm import _codec
from packcall.rpc._tvm._codec import Op
from packcall.rpc._tvm._gateway import MAX_CLIENTS
from support.boards import Board, eventually, peak_memory, reset_peak_memory, within

pytestmark = pytest.mark.one_binding

NONE = struct.pack("<i", 0)
CPU = struct.pack("<iii", 6, 1, 0)


def sized(data):
    return struct.pack("<Q", len(data)) + data


def frame(op, *parts):
    return sized(struct.pack("<i", op) + b"".join(parts))


def values(*items):
    return struct.pack("<i", len(items)) + b"".join(items)


def text(string):
    return struct.pack("<i", 8) + sized(string.encode())


def integer(value):
    return struct.pack("<iq", 1, value)


def pointer(handle):
    return struct.pack("<iQ", 4, handle)


def view(handle, *shape, offset=0):
    """Of uint8, on the CPU."""
    rank = len(shape)
    return struct.pack(f"<QiiiBBH{rank}qQ", handle, 1, 0, rank, 1, 8, 1, *shape, offset)


def tensor(*args, **options):
    return struct.pack("<i", 7) + view(*args, **options)


def call(handle, *args):
    return frame(Op.CALL, struct.pack("<Q", handle), values(*args))


def greeting(key=b"client:"):
    return _codec.SESSION_MAGIC + struct.pack("<i", len(key)) + key


INIT = frame(Op.INIT, sized(b"0.8.0"), values())


def samples(function, data):
    """A sound request of each shape."""
    dtype = struct.pack("<iBBH4x", 5, 1, 8, 1)
    blob = struct.pack("<iI", 12, 66) + sized(b"abc")
    reference = struct.pack("<iIQ", 115, 115, data)
    return [
        INIT,
        call(function, NONE, integer(1), text("a"), blob, dtype, CPU, tensor(data, 2), reference),
        frame(Op.READ, view(data, 8), struct.pack("<Q", 8)),
        frame(Op.WRITE, view(data, 2, 2, offset=4), sized(b"abcd")),
        frame(Op.GET_GLOBAL, values(text("board.ignore"))),
        frame(Op.GET_ATTRIBUTE, values(CPU, integer(5))),
        frame(Op.ALLOCATE_BYTES, values(CPU, integer(8), integer(8), dtype)),
        frame(Op.ALLOCATE, values(tensor(0, 2, 3), NONE)),
        frame(Op.COPY, values(tensor(data, 4), tensor(data, 4, offset=4), pointer(0))),
        frame(Op.SYNC, values(CPU, pointer(0))),
        frame(Op.CREATE_STREAM, values(CPU)),
    ]


def mutated(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        extreme = chance.choice([b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), b"\xff" * 8])
        new = chance.choice([b"", extreme, bytes([chance.randrange(128)]), chance.randbytes(1)])
        data[at : at + (len(new) if chance.random() < 0.8 else 1)] = new
    return bytes(data)


class Client(contextlib.AbstractContextManager):
    def __init__(self, board, opening=greeting() + INIT):  # noqa: B008
        self.socket = socket.create_connection(("127.0.0.1", board.port), 20)
        self.stream = self.socket.makefile("rb")
        self.socket.sendall(opening)
        assert self.stream.read(4) == _codec.SESSION_MAGIC
        self.stream.read(*struct.unpack("<i", self.stream.read(4)))
        self.welcome = self.receive()

    def receive(self):
        length, op = struct.unpack("<Qi", self.stream.read(12))
        return op, self.stream.read(length - 4)

    def ask(self, request):
        self.socket.sendall(request)
        return self.receive()

    def handle(self, request):
        op, body = self.ask(request)
        assert op == Op.RETURN, body
        return struct.unpack("<Q", body[-8:])[0]

    def function(self, name):
        return self.handle(frame(Op.GET_GLOBAL, values(text(name))))

    def allocate(self, size):
        return self.handle(frame(Op.ALLOCATE, values(tensor(0, size), NONE)))

    def complaint(self, request):
        op, body = self.ask(request)
        assert op == Op.EXCEPTION
        return body[16:].decode()

    def __exit__(self, *_):
        self.stream.close()
        self.socket.close()


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    with Board(tmp_path_factory.mktemp("board"), "--tvm-compat") as running:
        yield running
        running.connect().close()
    assert "Traceback" not in running.log()


@pytest.fixture
def client(board):
    with Client(board) as connected:
        assert connected.welcome == (Op.RETURN, values())
        yield connected


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("client:", ("", b"", 0)),
        ("client:a b -timeout=1.5", ("a b", b"", 1.5)),
        ("client:a:b:" + "01" * 16 + " -timeout=2", ("a:b", b"\1" * 16, 2)),
        ("client:a:01", ("a:01", b"", 0)),
    ],
)
def test_a_key_carries_the_grant_and_the_time_limit(key, expected):
    assert _codec.decode_greeting(key.encode()) == expected


@pytest.mark.slow
def test_the_decoder_raises_only_protocol_errors():
    chance, sound, decoded = random.Random(0), samples(1, 2), 0
    for _ in range(30_000):
        data = mutated(chance, chance.choice(sound)[8:])
        with contextlib.suppress(rpc.ProtocolError):
            _codec.decode(_codec.check_head(len(data), data[:4]), data[4:])
            decoded += 1
        with contextlib.suppress(rpc.ProtocolError):
            _codec.decode_greeting(mutated(chance, b"client:a:" + b"01" * 16 + b" -timeout=1e1"))
    assert 1000 < decoded < 29_000


def test_a_frame_that_is_cut_short_or_padded_is_refused():
    for request in samples(1, 2):
        op, body = Op(request[8]), request[12:]
        _codec.decode(op, body)
        for wrong in body + b"\0", *(body[:size] for size in range(len(body))):
            with pytest.raises(rpc.ProtocolError):
                _codec.decode(op, wrong)


@pytest.mark.slow
def test_a_session_answers_whatever_decodes(client):
    function, data = client.function("board.ignore"), client.allocate(8)
    chance, sound = random.Random(1), samples(function, data)[1:]
    assert all(client.ask(request)[0] != Op.EXCEPTION for request in sound)
    for _ in range(4000):
        request = chance.choice(sound)
        body = mutated(chance, request[12:])
        with contextlib.suppress(rpc.ProtocolError):
            _codec.decode(Op(request[8]), body)
            client.ask(frame(request[8], body))
    assert client.ask(call(function))[0] == Op.RETURN


def test_requests_may_come_a_byte_at_a_time_or_together(client):
    request = bytes(8) + frame(Op.SYNC, values(CPU, NONE))  # An empty frame is skipped.
    client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in request:
        client.socket.sendall(bytes([byte]))
    client.socket.sendall(request * 2)
    assert [client.receive() for _ in range(3)] == [(Op.RETURN, values(NONE))] * 3


def test_handles_and_bounds_are_checked(client):
    function, data, freed = client.function("board.ignore"), client.allocate(8), client.allocate(8)
    free = frame(Op.FREE_DATA, values(CPU, pointer(freed)))
    client.ask(free)
    for request, complaint in {
        free: "no handle",
        call(0xDEAD): "no handle 0xdead",
        call(data): "not a function's",
        call(function, tensor(freed, 8)): "no handle",
        call(function, tensor(function, 8)): "not a tensor's",
        call(function, tensor(data, 9)): "does not fit",
        call(function, tensor(data, -1, -1)): "does not fit",
        call(function, tensor(data, 1 << 62, 4)): "does not fit",
        frame(Op.READ, view(data, 8), struct.pack("<Q", 9)): "does not fit",
        frame(Op.READ, view(data, 8), struct.pack("<Q", 1 << 60)): "the limit is",
        frame(Op.WRITE, view(data, 8, offset=2**64 - 1), sized(b"ab")): "does not fit",
        frame(Op.COPY, values(tensor(data, 1), tensor(data, 2), NONE)): "cannot copy",
        frame(Op.ALLOCATE, values(tensor(0, 1 << 60), NONE)): "Error",
        frame(Op.ALLOCATE, values(tensor(0, 1), text("texture"))): "only global memory",
    }.items():
        assert complaint in client.complaint(request)
    assert client.ask(call(function, tensor(data, 8)))[0] == Op.RETURN


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        (frame(99), "unknown request 99"),
        (sized(b"a"), "only 1 bytes"),
        (struct.pack("<Qi", 1 << 60, Op.CALL), "the limit is"),
        (struct.pack("<Qi", 5 << 20, Op.WRITE), "the limit is"),
        (frame(Op.GET_GLOBAL, struct.pack("<i", 2**31 - 1)), "the limit is"),
        (frame(Op.GET_GLOBAL, values(NONE)), "wrong values"),
    ],
    ids=range(6),
)
def test_a_garbled_frame_ends_the_session_with_the_reason(client, board, request_, complaint):
    assert complaint in client.complaint(request_)
    assert client.stream.read() == b""
    assert complaint in board.log()


def test_a_promised_size_takes_no_memory(client, board):
    before = peak_memory(board.supervisor)
    client.socket.sendall(struct.pack("<Qi", 8 << 30, Op.CALL) + bytes(100))
    client.socket.shutdown(socket.SHUT_WR)
    client.stream.read()
    assert peak_memory(board.supervisor) - before < 16 << 20


@pytest.mark.parametrize("tag", [struct.pack("<i", 9), struct.pack("<iI", 66, 66)])
def test_an_upload_is_streamed(client, board, tag):
    upload, download = (client.function(f"tvm.rpc.server.{x}") for x in ("upload", "download"))
    data = random.Random(0).randbytes(1 << 20) * 24 + b"end"
    before = reset_peak_memory(board.supervisor)
    assert "../a" in client.complaint(call(upload, text("../a"), tag + sized(data)))
    assert client.ask(call(upload, text("a"), tag + sized(data)))[0] == Op.RETURN
    assert peak_memory(board.supervisor) - before < 8 << 20
    assert client.ask(call(download, text("a")))[1].endswith(sized(data))
    other = call(client.function("board.ignore"), text("a"), tag + sized(data))
    assert client.ask(other)[0] == Op.RETURN


def test_a_client_that_leaves_in_an_upload_frees_the_board(board):
    with Client(board) as client:
        contents = struct.pack("<i", 9) + sized(bytes(16 << 20))
        request = call(client.function("tvm.rpc.server.upload"), text("a"), contents)
        client.socket.sendall(request[:-1])
    with within(5), eventually(lambda: connect_if_free(board)):
        pass


def connect_if_free(board):
    with contextlib.suppress(rpc.BoardBusyError):
        return board.connect()


def test_a_client_whose_session_has_ended_takes_no_memory(client, board):
    upload = client.function("tvm.rpc.server.upload")
    cause = client.complaint(call(client.function("board.crash"), text("exit")))
    before = peak_memory(board.supervisor)
    contents = struct.pack("<i", 9) + sized(bytes(64 << 20))
    assert client.complaint(call(upload, text("a"), contents)) == cause
    assert peak_memory(board.supervisor) - before < 16 << 20
    assert client.complaint(call(upload)) == cause


def test_a_server_says_at_once_that_it_is_no_tracker(board):
    with socket.create_connection(("127.0.0.1", board.port), 5) as caller:
        caller.sendall(_codec.TRACKER_MAGIC)
        assert caller.recv(4) == bytes(4)
    assert "it wanted a tracker, and this is a server" in board.log()


@pytest.mark.parametrize(
    ("opening", "complaint"),
    [
        (_codec.SESSION_MAGIC + struct.pack("<i", -1), b"key of -1 bytes"),
        (greeting(b""), b"not a TVM client's"),
        (greeting(b"client:\xff"), b"not UTF-8"),
        (greeting(b"client: -timeout=nan"), b"session_timeout"),
        (greeting() + call(1), b"not INIT"),
        (greeting() + frame(Op.INIT, sized(b"0.7.0"), values()), b"0.7.0"),
    ],
    ids=range(6),
)
def test_a_bad_opening_is_refused_with_the_reason(board, opening, complaint):
    with Client(board, opening) as client:
        assert client.welcome[0] == Op.EXCEPTION
        assert complaint in client.welcome[1]


@pytest.mark.parametrize(
    "first_request",
    [
        frame(Op.GET_GLOBAL, struct.pack("<ii", 1, 11), sized(b"tvm.rpc.server.upload")),
        frame(Op.ALLOCATE, struct.pack("<iii", 2, 7, 4), view(0, 2, 3)),
        frame(Op.GET_ATTRIBUTE, struct.pack("<iiiiiq", 2, 6, 0, 4, 0, 0)),
    ],
    ids=["function", "tensor", "device"],
)
def test_the_encoding_from_before_0_21_is_refused_in_its_own_terms(client, board, first_request):
    logged = len(board.log())
    op, body = client.ask(first_request)
    assert (op, body[:16]) == (Op.EXCEPTION, struct.pack("<iiQ", 1, 11, len(body) - 16))
    assert b"TVM 0.20 and earlier" in body
    assert "TVM 0.20 and earlier" in board.log()[logged:]
    board.connect().close()


def test_a_client_that_dies_in_a_call_frees_the_board(board, tmp_path):
    with Client(board) as client:
        command = text(f"touch {tmp_path}/started; sleep 600")
        client.socket.sendall(call(client.function("board.system"), command))
        eventually((tmp_path / "started").exists)
    with within(5), board.connect():
        pass


@pytest.mark.slow
def test_connections_that_outlive_their_sessions_are_bounded(board):
    threads = board.supervisor.num_threads()
    with contextlib.ExitStack() as cleanup:
        clients = []
        for _ in range(MAX_CLIENTS + 1):
            clients.append(client := cleanup.enter_context(Client(board)))
            crash = call(client.function("board.crash"), text("exit"))
            assert "WorkerCrashedError" in client.complaint(crash)
        assert b"WorkerCrashedError" in clients[0].stream.read()
    eventually(lambda: board.supervisor.num_threads() <= threads)
