"""The control messages that an initiator and its target exchange."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from xferbench.control.messages import Bye, Failure, Message, Name
from xferbench.results.model import Mismatch, Placement
from xferbench.sweep.area import ConnectionId, Lane, Window
from xferbench.sweep.arrivals import Count, Draws
from xferbench.sweep.bounds import MAX_DEPTH, MAX_LANES, MAX_TIMEOUT_S, MIN_TIMEOUT_S
from xferbench.system.facts import GpuState, Host
from xferbench.units import MAX_SIZE_BYTES

Seg = Literal["dram", "vram", "file"]
Depth = Annotated[int, Meta(ge=1, le=MAX_DEPTH)]
Windows = Annotated[list[Window], Meta(max_length=MAX_LANES)]


class Hello(Message):
    timeout_s: Annotated[float, Meta(ge=MIN_TIMEOUT_S, le=MAX_TIMEOUT_S)]
    cpus: Name | None = None


class Endpoint(Struct):
    backend: Name
    seg: Seg
    device: Annotated[int, Meta(ge=0, le=1024)]
    peer_seg: Seg
    lanes: Annotated[int, Meta(ge=1, le=MAX_LANES)]
    traffic: Literal["stream", "ping-pong", "bidirectional"]
    vram_allocator: Literal["plain", "vmm", "fabric", "fabric-or-vmm"] = "plain"


class Load(Message):
    endpoint: Endpoint


class Allocate(Message):
    connection: ConnectionId
    endpoint: Endpoint
    size_bytes: Annotated[int, Meta(ge=1, le=MAX_SIZE_BYTES)]
    peer_gpu: str | None = None  # the UUID of the initiator's GPU


class Expose(Message):
    connection: ConnectionId


class Accept(Message):
    """Passes a request from the initiator's link to the target's exposure, which answers with Accepted."""

    connection: ConnectionId
    request: dict[str, Any]


class Arrange(Message):
    """Gives the target the next point's lanes, and has it fill the areas that it sends from."""

    lanes: Annotated[list[Lane], Meta(min_length=1, max_length=MAX_LANES)]


class Prepare(Message):
    engine: Name | None
    depth: Depth
    max_sms: Annotated[int, Meta(ge=1)] | None = None


class Poison(Message):
    windows: Windows
    byte: Annotated[int, Meta(ge=0, le=255)]


class Answer(Message):
    """Has the target run its half of a burst. It replies with Started, and with Answered when the burst is over."""

    windows: Windows
    depth: Depth
    rounds: Annotated[int, Meta(ge=1, le=1000)] = 1  # how many times in a row each window's count of transfers is run


class Serve(Message):
    """Has the target run its half of a stream of requests. It replies with Started, and at the end with Answered."""

    due_ms: list[Count]
    draws: list[list[Draws]]  # the blocks that the requests move, indexed by lane and then by area


class Check(Message):
    """Has the target verify its memory, in which `windows` were written since the last Poison."""

    windows: Windows
    wants_placement: bool = True  # describing a GPU takes milliseconds


class SampleGpus(Message):
    """Has the target end its transfers and look for other programs on its GPUs. The initiator is at rest."""


class Close(Message):
    """Has the target free every connection. The initiator has already closed its own ends."""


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


class Accepted(Message):
    answer: dict[str, Any]


class Prepared(Message):
    answers: bool  # whether the target must take part in each transfer, as with send and receive


class Started(Message):
    pass


class Answered(Message):
    counts: list[int]
    cpus: list[int]


class Checked(Message):
    mismatch: Mismatch | None
    placement: Placement
    warnings: list[str] = field(default_factory=list)  # about a --device-list or --data-address that was not followed
    seems_local: bool = False  # the side saw its data on loopback, or on no port at all


class GpusSampled(Message):
    states: list[GpuState]


Work = Load | Allocate | Expose | Accept | Arrange | Prepare | Poison | Answer | Serve | Check | SampleGpus | Close
Request = Hello | Bye | Work
Reply = Welcome | Done | Loaded | Exposed | Accepted | Prepared | Started | Answered | Checked | GpusSampled | Failure
