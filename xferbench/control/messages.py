"""Every control message. Each is two frames: HEADER, then MessagePack that is checked against these types."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from xferbench import tracebacks
from xferbench.errors import PeerLost, RunError, Unavailable, UsageError, XferbenchError, describe
from xferbench.results.model import Mismatch, Placement
from xferbench.sweep.area import Window
from xferbench.sweep.bounds import MAX_DEPTH, MAX_LANES, MAX_TIMEOUT_S, MIN_TIMEOUT_S
from xferbench.sweep.case import ConnectionId, Lane
from xferbench.system import descriptors
from xferbench.system.facts import Host
from xferbench.units import MAX_SIZE_BYTES, MIB

PROTOCOL_VERSION = 1
HEADER_PREFIX = b"xferbench/"
HEADER = HEADER_PREFIX + str(PROTOCOL_VERSION).encode()
MAX_MESSAGE_BYTES = MIB
PING_INTERVAL_S = 0.1

Name = Annotated[str, Meta(max_length=256)]
Seg = Literal["dram", "vram", "file"]
Depth = Annotated[int, Meta(ge=1, le=MAX_DEPTH)]
Windows = Annotated[list[Window], Meta(max_length=MAX_LANES)]


class Message(Struct, tag=True):
    pass


class Ping(Message):
    """Sent by both sides, and never answered."""


class Hello(Message):
    timeout_s: Annotated[float, Meta(ge=MIN_TIMEOUT_S, le=MAX_TIMEOUT_S)]
    cpus: Name | None = None


class Bye(Message):
    failure: Annotated[str, Meta(max_length=2000)] | None = None


class Endpoint(Struct):
    backend: Name
    seg: Seg
    device: Annotated[int, Meta(ge=0, le=1024)]
    peer_seg: Seg
    lanes: Annotated[int, Meta(ge=1, le=MAX_LANES)]
    traffic: Literal["stream", "ping-pong", "bidirectional"]


class Load(Message):
    endpoint: Endpoint


class Allocate(Message):
    connection: ConnectionId
    endpoint: Endpoint
    size_bytes: Annotated[int, Meta(ge=1, le=MAX_SIZE_BYTES)]
    peer_gpu: str | None = None  # the UUID of the initiator's


class Expose(Message):
    connection: ConnectionId


class Arrange(Message):
    """The next point's lanes. The side fills the areas that it sends from."""

    lanes: Annotated[list[Lane], Meta(min_length=1, max_length=MAX_LANES)]


class Prepare(Message):
    engine: Name | None
    depth: Depth


class Poison(Message):
    windows: Windows
    byte: Annotated[int, Meta(ge=0, le=255)]


class Answer(Message):
    """Take the target's part in a burst. Replies are Started and, when it is over, Answered."""

    windows: Windows
    depth: Depth
    rounds: Annotated[int, Meta(ge=1, le=1000)] = 1  # how often each window's count is moved


class Check(Message):
    """`windows` were written since the last Poison."""

    windows: Windows


class Close(Message):
    """Free every connection. The initiator has closed its ends."""


class Capacity(Struct):
    dram_bytes: int
    vram_bytes: list[int]
    limit_bytes: int | None = None


class Welcome(Message):
    host: Host
    capacity: Capacity


class Done(Message):
    pass


class Loaded(Message):
    libraries: dict[str, str]


class Exposed(Message):
    offer: dict[str, Any]
    key: bytes
    link_gb_s: float | None


class Prepared(Message):
    answers: bool
    knows_rounds: bool = False  # an older target does not


class Started(Message):
    pass


class Answered(Message):
    counts: list[int]
    cpus: list[int]


class Checked(Message):
    mismatch: Mismatch | None
    placement: Placement
    warnings: list[str] = []


class Failure(Message):
    cause: str
    kind: Literal["usage", "unavailable", "failed", "ended"] = "failed"
    remedy: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        traceback = tracebacks.of(error)
        if isinstance(error, Unavailable):
            return cls(error.cause, "unavailable", error.remedy, traceback)
        kind: Literal["usage", "failed"] = "usage" if isinstance(error, UsageError) else "failed"
        return cls(descriptors.explain(describe(error)), kind, traceback=traceback)

    def error(self) -> XferbenchError:
        """With --verbose, this also shows the traceback."""
        tracebacks.show(self.traceback, "On the target:\n")
        if self.kind == "unavailable":
            return Unavailable(f"on the target: {self.cause}", self.remedy)
        if self.kind == "failed":
            return RunError(f"on the target: {self.cause}")
        return UsageError(self.cause) if self.kind == "usage" else PeerLost(self.cause)


Work = Load | Allocate | Expose | Arrange | Prepare | Poison | Answer | Check | Close
Request = Ping | Hello | Bye | Work
Reply = Ping | Welcome | Done | Loaded | Exposed | Prepared | Started | Answered | Checked | Failure

encode = msgspec.msgpack.encode
_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_replies: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


class BadMessage(RunError):
    pass


def decode_request(body: bytes) -> Request:
    request: Request = _decode(_requests, body)
    return request


def decode_reply(body: bytes) -> Reply:
    reply: Reply = _decode(_replies, body)
    return reply


def _decode(decoder: msgspec.msgpack.Decoder[Any], body: bytes) -> Any:
    try:
        return decoder.decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadMessage(f"malformed control message: {error}") from None


def body_of(frames: list[bytes]) -> bytes:
    if len(frames) == 2 and frames[0] == HEADER:
        return frames[1]
    if frames and frames[0] != HEADER and frames[0].startswith(HEADER_PREFIX):
        theirs = frames[0].removeprefix(HEADER_PREFIX)[:8].decode(errors="replace")
        raise BadMessage(
            f"the two sides speak control protocols {theirs} and {PROTOCOL_VERSION}; install the same xferbench on both"
        )
    raise BadMessage("malformed control message: not from xferbench")
