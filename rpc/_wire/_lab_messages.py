"""What boards and clients say to a tracker, and what it says to them.

The board is the authority on who holds it. The tracker asks it to keep itself for a client, and
tells that client only once the board has agreed. So the tracker knows nothing that the next
`Register` and `Request` would not tell it again.

msgspec evaluates these annotations, so they are spelt as Python 3.9 spells them.
"""

from typing import Annotated, Literal, Optional, Union

from msgspec import Meta, Struct, field

from packcall.rpc._wire._messages import Beat, Count, Ended, Seconds

MAX_HOLDER = 512
NATIVE = "packcall"  # This names our protocol, among those that a board may speak.

Holder = Annotated[str, Meta(max_length=MAX_HOLDER)]
MAX_NAME = 256
Name = Annotated[str, Meta(max_length=MAX_NAME)]
Names = Annotated[list[Name], Meta(max_length=1024)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Token = Annotated[bytes, Meta(max_length=16)]


class Facts(Struct):
    """What a board's workers had when its server started."""

    machine: Name = ""
    cores: Count = 0
    engines: Names = []
    tpus: Names = []
    version: Name = ""
    protocols: Annotated[list[Name], Meta(max_length=8)] = field(default_factory=lambda: [NATIVE])
    versions: Annotated[dict[Name, Name], Meta(max_length=64)] = {}  # As in `board_facts`.


class Accepted(Struct, tag=True):
    """The tracker's answer to `Register` or `Request`. From then on it sends `Beat`s."""

    heartbeat_timeout: Seconds
    warning: str = ""  # This tells a board's log why some clients cannot reach it.


# A board's connection


class Status(Struct, tag=True):
    """Sent whenever it changes, and in answer to each `Reserve`.

    `token` is that of the last `Reserve` that the board has heard on this connection. If the state
    is "reserved", `kept` is true when it is for that token, and not for an earlier one.
    """

    state: Literal["free", "reserved", "busy"]
    holder: Holder = ""
    held_secs: Seconds = 0
    token: Token = b""
    kept: bool = False


class Register(Struct, tag=True):
    """Without a `host`, the board is where this connection comes from.

    `instance` is the same on every connection that one server makes.
    """

    key: Name
    name: Name
    host: Optional[Name]
    port: Port
    instance: Token
    facts: Facts
    status: Status


class Reserve(Struct, tag=True):
    """If free, admit only a `Hello` that has `token`, until one comes or `secs` have passed."""

    token: Token
    holder: Holder
    secs: Seconds


class Unreserve(Struct, tag=True):
    """The client left before it was told of its grant."""

    token: Token


# A client's connection, which carries one `Request` or one `Query`


class Request(Struct, tag=True):
    """`waited_secs` lets a client that comes back, after an outage or a bad grant, keep its place.

    Boards named in `avoid` serve only while no other with the key is registered.
    """

    key: Name
    holder: Name
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 1
    board: Optional[Name] = None
    avoid: Names = []
    wait_for_key: bool = False
    waited_secs: Seconds = 0


class Holding(Struct):
    board: str
    holder: str
    held_secs: Seconds


class Mismatch(Struct, frozen=True, order=True):
    """A host that the tracker has lately refused for its `version`. It may be a board."""

    host: str
    version: str


class Waiting(Struct, tag=True):
    """`place` counts from 1. `holdings` may be only some of the `boards` that match.

    If none matches, `mismatches` may say why.
    """

    place: Count
    boards: Count
    holdings: list[Holding]
    mismatches: list[Mismatch] = []


class Grant(Struct, tag=True):
    board: str
    host: str
    port: Port
    token: Token


class NoBoard(Struct, tag=True):
    """No board matches. `boards` are those that have the key, if one was asked for by name.

    `foreign` are those that would match, but do not speak the client's protocol.
    """

    keys: list[str]
    boards: list[str] = []
    foreign: list[str] = []
    mismatches: list[Mismatch] = []


class Query(Struct, tag=True):
    pass


class BoardSummary(Struct):
    name: str
    key: str
    host: str
    port: int
    state: str
    holder: str
    held_secs: float
    facts: Facts


class WaiterSummary(Struct):
    key: str
    holder: str
    priority: int
    board: Optional[str]
    waited_secs: float


class Summary(Struct, tag=True):
    """`waiters` are in the order in which each key's will be served."""

    boards: list[BoardSummary]
    waiters: list[WaiterSummary]
    mismatches: list[Mismatch] = []


ToTracker = Union[Register, Status, Request, Query, Beat]
FromTracker = Union[Accepted, Reserve, Unreserve, Waiting, Grant, NoBoard, Summary, Beat, Ended]
