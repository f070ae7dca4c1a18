"""The wire format. There are no sockets here, only bytes and streams.

A connection opens with a preamble of fixed size, which is all that the supervisor reads before it
passes a call connection's descriptor to the worker. Its layout is the same in every version, so
any two versions can tell each other apart. Then come frames:

    header (envelope size: u32, payload size: u64) | envelope (MessagePack) | payload (raw bytes)

A payload is written from, and read into, the memory of the values it carries. Every size is checked
against its limit before anything is allocated for it.
"""

from __future__ import annotations

import enum
import struct
from typing import IO, Generic, NamedTuple, TypeVar

import msgspec

from packcall.rpc._errors import ProtocolError
from packcall.rpc._wire._lab_messages import FromTracker, ToTracker
from packcall.rpc._wire._messages import CallMessage, ControlMessage

# Raise this if a message, a service or a worker's `packcall.*` function changes between releases.
VERSION = 2
TOKEN_SIZE = 16  # A route and a ticket each have this size.
PREAMBLE = struct.Struct("<8sHB?16s")
HEADER = struct.Struct("<IQ")
CONNECTION_NUMBER = struct.Struct("<Q")  # This follows the ticket. Probes name a connection by it.
HANDSHAKE_TIMEOUT = 10.0
MAX_HANDSHAKES = 256  # This many connections may have yet to show who they are.
MAX_RELEASED_IN_BEAT = 4096
MAGIC = b"PACKCALL"
CLOSED = "the connection closed"

MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError

_MIB = 1 << 20

encode_envelope = msgspec.msgpack.Encoder().encode

Message = TypeVar("Message")


def beat_interval(*silence_limits: float) -> float:
    """The seconds between heartbeats that suit these limits, of which 0 is none."""
    return max(0.01, min([5, *filter(None, silence_limits)]) / 5)


class Role(enum.IntEnum):
    CONTROL = 0
    CALL = 1  # The client calls; a worker thread serves.
    CALLBACK = 2  # The worker calls; a client thread serves.
    TRACKER = 3  # A board or a client talks to a tracker.
    REFUSED = 255  # Only a listener sends this, to a user whom it does not admit.


class Preamble(NamedTuple):
    role: int
    secure: bool  # TLS starts after the preamble.
    route: bytes = b""  # A connection that needs no route has the sender's release here.
    version: int = VERSION

    def pack(self) -> bytes:
        return PREAMBLE.pack(MAGIC, self.version, self.role, self.secure, self.route)

    @classmethod
    def unpack(cls, data: bytes) -> Preamble:
        magic, version, role, secure, route = PREAMBLE.unpack(data)
        if magic != MAGIC:
            raise ProtocolError(f"it is not packcall: it began with {data!r}")
        return cls(role, secure, route, version)


class Codec(Generic[Message]):
    """The frames of one kind of connection, and their limits."""

    def __init__(self, messages: object, *, max_envelope: int, max_payload: int) -> None:
        self.decode = msgspec.msgpack.Decoder(messages).decode
        self.max_envelope = max_envelope
        self.max_payload = max_payload

    def encode(self, message: Message, payload_size: int = 0) -> bytes:
        """Return the header and the envelope. The caller sends the payload after them."""
        envelope = encode_envelope(message)
        if len(envelope) > self.max_envelope or payload_size > self.max_payload:
            raise ValueError(f"cannot send {self._describe(len(envelope), payload_size)}")
        return HEADER.pack(len(envelope), payload_size) + envelope

    def read(self, stream: IO[bytes]) -> Message:
        """Read a frame that has no payload."""
        size, _ = self.decode_header(_read_exactly(stream, HEADER.size))
        return self.decode_envelope(_read_exactly(stream, size))

    def decode_header(self, header: bytes) -> tuple[int, int]:
        envelope_size, payload_size = HEADER.unpack(header)
        if envelope_size > self.max_envelope or payload_size > self.max_payload:
            raise ProtocolError(f"the peer sent {self._describe(envelope_size, payload_size)}")
        return envelope_size, payload_size

    def decode_envelope(self, envelope: bytes) -> Message:
        try:
            message: Message = self.decode(envelope)
        except MALFORMED as error:
            raise ProtocolError(f"the peer sent a malformed message: {error}") from None
        return message

    def _describe(self, envelope_size: int, payload_size: int) -> str:
        return (
            f"a message with {envelope_size:,} bytes of plain values and {payload_size:,} of "
            f"tensors and bytes; the limits are {self.max_envelope:,} and {self.max_payload:,}"
        )


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) != size:
        raise EOFError(CLOSED)
    return data


CALLS: Codec[CallMessage] = Codec(CallMessage, max_envelope=16 * _MIB, max_payload=16384 * _MIB)
CONTROL: Codec[ControlMessage] = Codec(ControlMessage, max_envelope=_MIB // 16, max_payload=0)
TO_TRACKER: Codec[ToTracker] = Codec(ToTracker, max_envelope=_MIB // 16, max_payload=0)
FROM_TRACKER: Codec[FromTracker] = Codec(FromTracker, max_envelope=16 * _MIB, max_payload=0)
