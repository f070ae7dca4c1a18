"""The session protocol of TVM 0.25 to 0.27, as a server sees it. There are no sockets here.

    length of the rest (u64) | operation (i32) | fields of that operation | values

Values are a count (i32), then a tag (i32) and a payload for each. All is little-endian. Whatever is
malformed is a ProtocolError, and nothing is allocated that the frame's own bytes could not fill.
Handles, devices and dtypes come out as they were sent: what they name is for the caller to check.
"""

from __future__ import annotations

import contextlib
import enum
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from packcall.rpc._arguments import check_seconds
from packcall.rpc._errors import ProtocolError
from packcall.rpc._wire._codec import CALLS, TOKEN_SIZE
from packcall.rpc._wire._payload import PIECE

SESSION_MAGIC = (0xFF271).to_bytes(4, "little")
KEY_MISMATCH = (0xFF273).to_bytes(4, "little")
TRACKER_MAGIC = (0x2F271).to_bytes(4, "little")


VERSION = b"0.8.0"  # It stayed the same when the encoding changed.
LENGTH = struct.Struct("<Q")
MAX_KEY = 1024
MAX_INIT = 1 << 16
MAX_PACKET = PIECE  # This limits any frame but a call. Clients ask for it, and split their copies.
MAX_VALUES = 1 << 16
MAX_RANK = 64

_INT32 = struct.Struct("<i")
_HEAD = struct.Struct("<Qi")
_OLD_STRING = 11


class Op(enum.IntEnum):
    SHUTDOWN = 1
    INIT = 2
    CALL = 3
    RETURN = 4
    EXCEPTION = 5
    READ = 6
    WRITE = 7
    DATA = 8
    GET_GLOBAL = 9
    FREE_HANDLE = 10
    SET_DEVICE = 11
    GET_ATTRIBUTE = 12
    ALLOCATE_BYTES = 13
    FREE_DATA = 14
    SYNC = 15
    COPY = 16
    ALLOCATE = 17
    CREATE_STREAM = 18
    FREE_STREAM = 19
    SET_STREAM = 20
    GET_STREAM = 21


class Tag(enum.IntEnum):
    NONE = 0
    INT = 1
    BOOL = 2
    FLOAT = 3
    POINTER = 4
    DTYPE = 5
    DEVICE = 6
    VIEW = 7
    C_STRING = 8
    BYTE_ARRAY = 9
    SHORT_STRING = 11
    SHORT_BYTES = 12
    OBJECT = 64
    STRING = 65
    BYTES = 66
    FUNCTION = 68
    TENSOR = 70
    MODULE = 73
    REFERENCE = 115


class Address(NamedTuple):
    value: int


class Reference(NamedTuple):
    """A function, a module or another object, as an argument."""

    handle: int


class Dtype(NamedTuple):
    code: int
    bits: int
    lanes: int


class Place(NamedTuple):
    """A device."""

    code: int
    number: int


class View(NamedTuple):
    """A tensor: how to read the memory that `handle` names."""

    handle: int
    place: Place
    dtype: Dtype
    shape: tuple[int, ...]
    offset: int


class Request(NamedTuple):
    """`values` begin with the operation's own fields. Bytes are views of the frame."""

    op: Op
    values: list[Any]


class Greeting(NamedTuple):
    key: str
    grant: bytes
    timeout: float


class OldEncodingError(ProtocolError):
    """The client needs its answer in its own encoding."""


_OPTIONAL_TEXT = (str, type(None))
_STREAM = (Address, type(None))
_PARAMETERS: dict[Op, tuple[Any, ...]] = {
    Op.GET_GLOBAL: (str,),
    Op.FREE_HANDLE: (_STREAM,),
    Op.SET_DEVICE: (Place,),
    Op.GET_ATTRIBUTE: (Place, int),
    Op.ALLOCATE_BYTES: (Place, int, int, Dtype),
    Op.FREE_DATA: (Place, _STREAM),
    Op.SYNC: (Place, _STREAM),
    Op.COPY: (View, View, _STREAM),
    Op.ALLOCATE: (View, _OPTIONAL_TEXT),
    Op.CREATE_STREAM: (Place,),
    Op.FREE_STREAM: (Place, _STREAM),
    Op.SET_STREAM: (Place, _STREAM),
    Op.GET_STREAM: (Place,),
}
_LIMITS = {Op.CALL: CALLS.max_payload, Op.INIT: MAX_INIT}
_REQUESTS = {
    op.value: (op, _LIMITS.get(op, MAX_PACKET))
    for op in (Op.SHUTDOWN, Op.INIT, Op.CALL, Op.READ, Op.WRITE, *_PARAMETERS)
}


# ---- From the client -----------------------------------------------------------------------------


def key_size(start: bytes) -> int:
    """`start` is the connection's first eight bytes."""
    size: int = _INT32.unpack_from(start, len(SESSION_MAGIC))[0]
    if not 0 <= size <= MAX_KEY:
        raise ProtocolError(f"the client sent a key of {size:,} bytes; the limit is {MAX_KEY:,}")
    return size


def decode_greeting(data: bytes) -> Greeting:
    """Read `client:KEY[:GRANT][ -timeout=SECONDS]`."""
    text = _text(memoryview(data))
    if not text.startswith("client:"):
        raise ProtocolError(f"the key {text[:40]!r} is not a TVM client's")
    key, timed, seconds = text.removeprefix("client:").partition(" -timeout=")
    try:
        timeout = check_seconds("session_timeout", float(seconds)) if timed else 0.0
    except ValueError as error:
        raise ProtocolError(f"the client's session_timeout is wrong: {error}") from None
    name, colon, suffix = key.rpartition(":")
    with contextlib.suppress(ValueError):
        if colon and len(grant := bytes.fromhex(suffix)) == TOKEN_SIZE:
            return Greeting(name, grant, timeout)
    return Greeting(key, b"", timeout)


def check_head(length: int, start: bytes) -> Op:
    """Judge a frame by its length and its next four bytes, before the rest is read."""
    if length < _INT32.size:
        raise ProtocolError(f"the client sent a frame of only {length} bytes")
    (code,) = _INT32.unpack(start)
    if code not in _REQUESTS:
        raise ProtocolError(f"the client sent the unknown request {code}")
    op, limit = _REQUESTS[code]
    if length > limit:
        raise ProtocolError(f"the client sent a frame of {length:,} bytes; the limit is {limit:,}")
    return op


def decode(op: Op, body: bytes | bytearray) -> Request:
    """`body` is what follows the operation."""
    reader = _Reader(memoryview(body))
    fields: list[Any] = []
    if op == Op.INIT:
        fields = [bytes(reader.sized())]
    elif op == Op.CALL:
        fields = [*reader.unpack("<Q")]
    elif op == Op.READ:
        fields = [reader.view(), *reader.unpack("<Q")]
    elif op == Op.WRITE:
        fields = [reader.view(), reader.sized()]
    if op in (Op.SHUTDOWN, Op.READ, Op.WRITE):
        reader.finish()
        return Request(op, fields)
    rest = reader.rest
    try:
        values = [reader.value() for _ in range(reader.count())]
        reader.finish()
        kinds = _PARAMETERS.get(op)
        if kinds and not (len(values) == len(kinds) and all(map(isinstance, values, kinds))):
            raise ProtocolError(f"the client sent the wrong values for {op.name}")
    except ProtocolError:
        if _is_old(rest):
            raise OldEncodingError(
                "the client uses the encoding of TVM 0.20 and earlier, which this server does not "
                "read. Use TVM 0.25 to 0.27, or packcall's own client."
            ) from None
        raise
    return Request(op, fields + values)


def decode_upload(start: bytearray, size: int) -> tuple[int, str, memoryview] | None:
    """If a call of `size` bytes has a name and bytes, give its handle and those in `start`."""
    reader = _Reader(memoryview(start))
    with contextlib.suppress(ProtocolError):
        handle, count = reader.unpack("<Qi")
        if count == 2 and isinstance(name := reader.value(), str):
            (tag,) = reader.unpack("<i")
            is_bytes = tag == Tag.BYTE_ARRAY or (tag, *reader.unpack("<I")) == (Tag.BYTES,) * 2
            if is_bytes and reader.unpack("<Q")[0] == len(reader.rest) + size - len(start):
                return handle, name, reader.rest
    return None


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise ProtocolError(
                f"the client sent a value of {size:,} bytes with only {len(self.rest):,} to fill it"
            )
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def sized(self) -> memoryview:
        return self.take(*self.unpack("<Q"))

    def finish(self) -> None:
        if self.rest:
            raise ProtocolError("the client sent a frame that is longer than its values")

    def count(self) -> int:
        count: int = self.unpack("<i")[0]
        if not 0 <= count <= MAX_VALUES:
            raise ProtocolError(f"the client sent {count:,} values; the limit is {MAX_VALUES:,}")
        return count

    def view(self) -> View:
        handle, code, number, rank, *dtype = self.unpack("<QiiiBBH")
        if not 0 <= rank <= MAX_RANK:
            raise ProtocolError(f"the client sent a tensor of {rank:,} dimensions")
        *shape, offset = self.unpack(f"<{rank}qQ")
        return View(handle, Place(code, number), Dtype(*dtype), tuple(shape), offset)

    def value(self) -> Any:
        (tag,) = self.unpack("<i")
        if tag in _FIXED:
            layout, make = _FIXED[tag]
            return make(*self.unpack(layout))
        if tag == Tag.VIEW:
            return self.view()
        if tag in (Tag.C_STRING, Tag.BYTE_ARRAY):
            return _text(self.sized()) if tag == Tag.C_STRING else self.sized()
        if tag >= Tag.OBJECT or tag in (Tag.SHORT_STRING, Tag.SHORT_BYTES):
            (kind,) = self.unpack("<I")
            if kind in (Tag.STRING, Tag.BYTES):
                return _text(self.sized()) if kind == Tag.STRING else self.sized()
            if kind == Tag.REFERENCE:
                return Reference(*self.unpack("<Q"))
        raise ProtocolError(f"the client sent a value of the unknown type {tag}")


_FIXED: dict[int, tuple[str, Any]] = {
    Tag.NONE: ("", lambda: None),
    Tag.INT: ("<q", int),
    Tag.BOOL: ("<q", bool),
    Tag.FLOAT: ("<d", float),
    Tag.POINTER: ("<Q", Address),
    Tag.DTYPE: ("<BBH4x", Dtype),
    Tag.DEVICE: ("<ii", Place),
    Tag.FUNCTION: ("<Q", Reference),
    Tag.MODULE: ("<Q", Reference),
}


def _text(data: memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise ProtocolError("the client sent a string that is not UTF-8") from None


def _is_old(values: memoryview) -> bool:
    """Before 0.21 all the tags came first, and had other numbers: 4 was None, 12 bytes."""
    reader = _Reader(values)
    try:
        for tag in reader.unpack(f"<{reader.count()}i"):
            if tag in (_OLD_STRING, 12):
                reader.sized()
            elif tag == Tag.VIEW:
                reader.view()
            elif not 0 <= tag <= 15:
                return False
            elif tag != 4:
                reader.take(8)
        reader.finish()
    except ProtocolError:
        return False
    return len(values) > _INT32.size


# ---- To the client -------------------------------------------------------------------------------

Frame = Sequence[bytes]
"""A frame in parts, so that a large one is never copied."""


def acceptance(key: str) -> bytes:
    name = f"server:{key}".encode(errors="replace")
    return SESSION_MAGIC + _INT32.pack(len(name)) + name


def returning(*values: object) -> Frame:
    return _frame(Op.RETURN, _values(values))


def data(contents: bytes) -> Frame:
    return _frame(Op.DATA, [contents])


def exception(message: str, *, old: bool = False) -> Frame:
    text = message.replace("\0", "\\0").encode(errors="backslashreplace")
    tag = _OLD_STRING if old else Tag.C_STRING
    return _frame(Op.EXCEPTION, [struct.pack("<iiQ", 1, tag, len(text)), text])


def tag_of(value: object) -> Tag | None:
    """The type that a call's result is announced as, if it travels by value."""
    return _TAGS.get(type(value))


_TAGS: dict[type, Tag] = {
    type(None): Tag.NONE,
    int: Tag.INT,
    bool: Tag.BOOL,
    float: Tag.FLOAT,
    Address: Tag.POINTER,
    Dtype: Tag.DTYPE,
    Place: Tag.DEVICE,
    str: Tag.STRING,
    bytes: Tag.BYTES,
}


def _frame(op: Op, parts: list[bytes]) -> Frame:
    return [_HEAD.pack(_INT32.size + sum(map(len, parts)), op), *parts]


def _values(values: Sequence[Any]) -> list[bytes]:
    parts = [_INT32.pack(len(values))]
    for value in values:
        if isinstance(value, View):
            rank = len(value.shape)
            fields = value.handle, *value.place, rank, *value.dtype, *value.shape, value.offset
            parts.append(struct.pack(f"<iQiiiBBH{rank}qQ", Tag.VIEW, *fields))
        elif isinstance(value, str):  # It goes as an object, since a C string would end at a NUL.
            text = value.encode()
            parts += struct.pack("<iIQ", Tag.STRING, Tag.STRING, len(text)), text
        elif isinstance(value, bytes):
            parts += struct.pack("<iQ", Tag.BYTE_ARRAY, len(value)), value
        else:
            tag = _TAGS[type(value)]
            scalars = () if value is None else value if isinstance(value, tuple) else (value,)
            parts.append(_INT32.pack(tag) + struct.pack(_FIXED[tag][0], *scalars))
    return parts
