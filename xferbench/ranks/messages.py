"""What ranks and their hub say to each other, in the frames of the control channel."""

from typing import Annotated

import msgspec
from msgspec import Meta

from xferbench.control.messages import BadMessage, Failure, Message, Name, Ping, body_of
from xferbench.ranks.options import MAX_RANKS
from xferbench.system.facts import Host

JOIN_ALLOWANCE_S = 10.0  # beyond the timeout, for a process to start


class Join(Message):
    rank: Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
    size: int
    job: list[str]  # must be the same for all


class Status(Message):
    """A rank's ping."""

    steps: int  # collective operations entered, so that whoever keeps the others waiting has the fewest
    doing: Annotated[str, Meta(max_length=1000)]
    allowance_s: Annotated[float, Meta(ge=0)]  # how much longer than the timeout it may take


class Gather(Message):
    body: bytes


class Put(Message):
    key: Name
    value: bytes


class Fetch(Message):
    """Answered once some rank has put the key."""

    key: Name


class Described(Message):
    host: Host


class Planned(Message):
    points: bytes  # MessagePack of the workload's own point type, as in Measured
    warnings: list[str]


class Advanced(Message):
    pass


class Measured(Message):
    points: bytes


class Interrupted(Message):
    pass


class Finished(Message):
    pass


class Welcome(Message):
    """Every rank has joined."""

    own_ip: str  # at which the other ranks can reach this one


class Gathered(Message):
    bodies: list[bytes]


class Fetched(Message):
    value: bytes


class Stop(Message):
    exit_status: Annotated[int, Meta(ge=0, le=255)]
    error: str = ""


Report = Described | Planned | Advanced | Measured
FromRank = Join | Status | Gather | Put | Fetch | Report | Failure | Interrupted | Finished
FromHub = Ping | Welcome | Gathered | Fetched | Stop

_from_rank: msgspec.msgpack.Decoder[FromRank] = msgspec.msgpack.Decoder(FromRank)
_from_hub: msgspec.msgpack.Decoder[FromHub] = msgspec.msgpack.Decoder(FromHub)
_MALFORMED = (ValueError, RecursionError, msgspec.DecodeError)


def from_rank(frames: list[bytes]) -> FromRank:
    try:
        return _from_rank.decode(body_of(frames))
    except _MALFORMED as error:
        raise BadMessage(f"malformed message from a rank: {error}") from None


def from_hub(frames: list[bytes]) -> FromHub:
    try:
        return _from_hub.decode(body_of(frames))
    except _MALFORMED as error:
        raise BadMessage(f"malformed message from rank 0: {error}") from None
