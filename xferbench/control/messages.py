"""Encodes and decodes control messages. Each is two frames: HEADER and a type-checked MessagePack body."""

import functools
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from xferbench import tracebacks
from xferbench.errors import PeerLost, RunError, Unavailable, UsageError, XferbenchError, describe
from xferbench.system import descriptors
from xferbench.units import MIB

PROTOCOL_VERSION = 2
HEADER = b"xferbench/%d" % PROTOCOL_VERSION
MAX_MESSAGE_BYTES = MIB
MAX_CAUSE_CHARACTERS = 2000

Name = Annotated[str, Meta(max_length=256)]


class Message(Struct, tag=True):
    pass


class Ping(Message):
    """Shows that its sender is alive. Both sides send it, and neither answers it."""


class Bye(Message):
    failure: Annotated[str, Meta(max_length=MAX_CAUSE_CHARACTERS)] | None = None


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
        """Returns the exception to raise for this failure of the target, and prints its traceback under --verbose."""
        tracebacks.show(self.traceback, "On the target:\n")
        if self.kind == "unavailable":
            return Unavailable(f"on the target: {self.cause}", self.remedy)
        if self.kind == "failed":
            return RunError(f"on the target: {self.cause}")
        return UsageError(self.cause) if self.kind == "usage" else PeerLost(self.cause)


class BadMessage(RunError):
    pass


class ProtocolMismatch(BadMessage):
    """The peer speaks another version of the control protocol."""

    def __init__(self, cause: str, body: bytes) -> None:
        super().__init__(cause)
        self.body = body


encode = msgspec.msgpack.encode


@functools.cache  # making a decoder for a union takes far longer than decoding a small message
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind)


def decode(body: bytes, kind: Any) -> Any:
    """Returns the body decoded as type `kind`, such as a union of messages. Raises BadMessage if it does not fit."""
    try:
        return _decoder(kind).decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadMessage(f"malformed control message: {error}") from None


def body_of(frames: list[bytes], sender: str, receiver: str) -> bytes:
    """Checks a message's header and returns its body. Errors call the two sides `sender` and `receiver`."""
    if len(frames) == 2 and frames[0] == HEADER:
        return frames[1]
    header = re.fullmatch(rb"xferbench/([1-9][0-9]{0,7})", frames[0])
    if header is None or frames[0] == HEADER:
        raise BadMessage("malformed control message: not from xferbench")
    version = int(header[1])
    raise ProtocolMismatch(
        f"{sender} speaks control protocol {version}, and {receiver} speaks {PROTOCOL_VERSION}; "
        f"upgrade xferbench on {sender if version < PROTOCOL_VERSION else receiver}",
        frames[-1],
    )
