"""Everything that can appear in a frame's envelope.

Messages on a call connection are arrays with integer tags, for speed. Control messages are maps.

msgspec evaluates these annotations, so they are spelt as Python 3.9 spells them.
"""

from typing import Annotated, Literal, Optional, Union, final

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=64)]


class _Packed(Struct, array_like=True, gc=False):
    pass


# Values travel as a flat list of tokens in prefix order, so decoding an envelope never recurses.


class Container(_Packed, tag=0):
    """The next `length` values (for a dict, pairs of values) are this container's items."""

    kind: Literal["list", "tuple", "dict"]
    length: Count


class Blob(_Packed, tag=1):
    """Bytes, or a long string as UTF-8, in the payload."""

    size: Count
    is_text: bool


class Array(_Packed, tag=2):
    """A tensor whose elements are in the payload, in C order."""

    dtype: str
    shape: Shape
    writable: bool


class TypeName(_Packed, tag=3):
    name: str


class Address(_Packed, tag=4):
    """A `Pointer`. It is data: the RPC layer never follows it."""

    value: Count


class BoardDevice(_Packed, tag=5):
    kind: str
    index: Count


class FunctionHandle(_Packed, tag=6):
    handle: int


class ModuleHandle(_Packed, tag=7):
    handle: int
    name: str


class TensorHandle(_Packed, tag=8):
    handle: int
    dtype: str
    shape: Shape
    device: BoardDevice


class ObjectHandle(_Packed, tag=9):
    handle: int
    type_name: str


class YourHandle(_Packed, tag=10):
    """An object of the receiver's, going home."""

    handle: int


Token = Union[
    None,
    bool,
    int,
    float,
    str,
    Container,
    Blob,
    Array,
    TypeName,
    Address,
    BoardDevice,
    FunctionHandle,
    ModuleHandle,
    TensorHandle,
    ObjectHandle,
    YourHandle,
]


# Call connections. Each request gets one reply, in order; requests the other way may come first.
# `released` lists handles of the receiver's that the sender has dropped.

FETCH = 1  # Tensors in the result travel by value.
PIPELINED = 2  # More calls may be close behind, so callbacks must use another connection.
STREAMED = 4  # What the values leave of the payload is one more argument, which a service reads.


@final
class Call(_Packed, tag=0):
    """Call a function by handle, or one of the worker's services by name."""

    released: list[int]
    target: Union[int, str]
    values: list[Token]
    flags: Annotated[int, Meta(ge=0, le=FETCH | PIPELINED | STREAMED)]


class Return(_Packed, tag=1):
    """The values are one result.

    `changed` has positions among the call's writable `Array` tokens. The new contents of those
    arrays open the payload.
    """

    released: list[int]
    changed: list[Count]
    values: list[Token]


class Raise(_Packed, tag=2, omit_defaults=True):
    """The values are a handle to the exception or None, then its constructor's arguments.

    `closing` says that the worker cannot afford this connection. It has run no call from it.
    """

    released: list[int]
    changed: list[Count]
    values: list[Token]
    type_name: str
    summary: str
    traceback: str
    closing: bool = False


CallMessage = Union[Call, Return, Raise]


# The control connection, and the link between a supervisor and its worker.


class Capabilities(Struct, tag=True):
    """What a worker can do. The supervisor asks one when it starts, and tells every client."""

    version: str
    backend: str
    devices: list[tuple[str, int, str, Optional[str]]]
    cores: Count = 0
    engines: list[str] = []  # Finding out takes time, so only a board with a tracker does.
    versions: dict[str, str] = {}  # These are of packcall, Python, NumPy and each model runtime.


class Hello(Struct, tag=True, omit_defaults=True):
    holder: Annotated[str, Meta(max_length=256)]
    session_timeout: Seconds
    heartbeat_timeout: Seconds
    grant: bytes = b""  # A tracker's grant opens a board that is reserved for this client.
    abandoned: list[bytes] = []  # These tickets are treated as in `Abandon`.


class Abandon(Struct, tag=True):
    """Sent in place of `Hello`, to end a session whose own connections may be frozen."""

    ticket: bytes


class Welcome(Struct, tag=True):
    board: str
    route: bytes  # This goes in a call connection's preamble, in the clear, to reach the worker.
    ticket: bytes  # This follows it, inside TLS if there is any, to be served.
    cache_size: Count
    capabilities: Capabilities


class Beat(Struct, tag=True, omit_defaults=True):
    """The supervisor sends one at intervals, and the client answers, and then the worker.

    Dropped handles that have no call to ride on go in the answers. The client may list the numbers
    of connections as `probes`, and the worker then gives its `Channel.waits` for each.
    """

    released: list[int] = []
    probes: list[int] = []
    waits: list[tuple[int, int]] = []


class WantCallbackConnection(Struct, tag=True):
    """A worker thread that serves no connection has a callback to make."""


class Close(Struct, tag=True):
    pass


class Ended(Struct, tag=True, omit_defaults=True):
    """The supervisor's last message. Unless `clearing`, nothing of the session is left by then.

    A "timeout" is the client's own limit on the session, and a "limit" is the server's.
    docs/architecture/protocol.md lists the causes.
    """

    cause: str
    detail: str = ""
    signal: Optional[int] = None
    output: str = ""
    clearing: bool = False


ControlMessage = Union[
    Capabilities, Hello, Abandon, Welcome, Beat, WantCallbackConnection, Close, Ended
]
