"""The messages with which the coordinator runs the groups of `--pattern allreduce`."""

from typing import Annotated, Literal

from msgspec import Meta

from xferbench.control.launchers import MAX_RANKS
from xferbench.control.messages import Message, Name
from xferbench.results.model import CollectivePoint

_RankCount = Annotated[int, Meta(ge=1, le=MAX_RANKS)]


class OpenGroup(Message):
    """Asks a group's first host to listen for its ranks."""

    ranks: _RankCount
    public_ip: Name | None  # the address to listen on, if the member reached the coordinator over loopback


class JoinGroup(Message, kw_only=True):
    size_bytes: int
    device: Literal["cpu", "cuda"]
    nics: tuple[Name, ...]
    ip: Name = ""
    port: int = 0
    ranks: _RankCount = 1
    first_rank: int = 0  # that of this host
    local_ranks: _RankCount = 1


class RollCall(Message):
    """Asks a member for an empty GroupReply, to show that it is not frozen."""


class GroupReply(Message):
    address: tuple[Name, int] | None = None  # the answer to OpenGroup
    point: CollectivePoint | None = None
    error: str | None = None


GroupCommand = OpenGroup | JoinGroup | RollCall
