"""The interface of a backend. A backend moves bytes; it never times, prints, or imports another, zmq or click.

A run calls, on the target and on the initiator:

    probe(route)                         initiator: can this work at all?
    load()                               both: heavy imports
    allocate(setup, size)                both
    expose(region, setup) -> Exposure    target; its `offer` travels to the initiator
    connect(region, offer, setup) -> Link            initiator
    link.join(ask_target), which may reach exposure.accept(request)     initiator, then target
    exposure.answer(job) -> Transfer | None          target, for each point and thread
    link.prepare(job) -> Transfer                    initiator, likewise

Raise Unavailable for a case that cannot run here, and RunError for one that broke.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xferbench.backends.data_options import DataOptions
from xferbench.core.transfer import Blocks, Memory, Transfer
from xferbench.errors import RunError
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion
from xferbench.resources import Resource
from xferbench.results.end import End as End
from xferbench.settings import Settings

Offer = dict[str, Any]
"""What the target sends to the initiator so that it can connect. It must be JSON-safe if it leaves the process."""


@dataclass(frozen=True)
class Route:
    """The two endpoints that a backend is asked to join, with the kind of traffic."""

    initiator: End
    target: End
    traffic: str
    options: DataOptions
    vram_allocator: str = "plain"

    @property
    def segs(self) -> tuple[str, str]:
        return self.initiator.seg, self.target.seg

    @property
    def one_machine(self) -> bool:
        return self.initiator.host.machine == self.target.host.machine

    @property
    def shared_gpu(self) -> bool:
        near, far = self.initiator.gpu, self.target.gpu
        return near is not None and far is not None and near.uuid == far.uuid


@dataclass(frozen=True)
class Setup:
    """The parameters of one connection, as one of its two sides sees them."""

    role: str  # "initiator" or "target"
    seg: str
    device: int
    peer_seg: str
    lanes: int  # How many threads use the connection at once. Each is a lane, numbered from 0.
    traffic: str
    local_address: str  # This side's IP address on the control connection.
    peer_address: str
    key: bytes  # A random secret for this connection, known only to its two sides.
    timeout_s: float
    options: DataOptions  # This side's own options, which the peer cannot set.
    vram_allocator: str = "plain"  # or "vmm", "fabric" or "fabric-or-vmm"


@dataclass(frozen=True)
class Job:
    """The transfers that one thread makes for a point.

    On the target, `op` is still from the initiator's view, while `blocks.local` is the target's memory.
    """

    op: str  # "write" moves the initiator's blocks to the target; "read" fetches the target's
    blocks: Blocks
    depth: int = 1  # the most transfers in flight
    lane: int = 0
    engine: str | None = None
    reply: Blocks | None = None  # In ping-pong, the target answers each write with the same slot of these blocks.
    renew: str | None = None  # "prepare" or "register" asks a backend that `renews` to redo that in each transfer.
    max_sms: int | None = None  # The most SMs that a copy kernel may use. A transfer that obeys sets its trait.
    pace_gb_s: float | None = None  # The rate that a copy kernel with `max_sms` should not exceed.


class Exposure(Resource):
    """The target's end of a connection. `expose` must not wait for the initiator, except in a thread."""

    def __init__(self, offer: Offer) -> None:
        super().__init__()
        self.offer = offer

    def accept(self, request: Offer) -> Offer:
        """Answers a request from the initiator's `Link.join`. It must not trust the request."""
        raise RunError("this backend takes no request from the initiator")

    def answer(self, job: Job) -> Transfer | None:
        """Returns the target's half of each transfer, or None if the transfers are one-sided.

        The target runs it through the same loop, over the same slots in the same order, as the initiator runs its own.
        """
        return None


class Link(Resource, abc.ABC):
    """The initiator's end of a connection, which prepares transfers."""

    peer_memory: Memory | None = None
    """The target's region, if this process maps it. The reference copy is then measured over that memory."""

    def join(self, ask_target: Callable[[Offer], Offer]) -> None:
        """Finishes connecting, if the target must learn of this side. `ask_target` calls its `Exposure.accept`."""

    def engines(self, job: Job) -> Sequence[str]:
        """Returns the engines to try for this job when the user names none. The fastest is then measured."""
        return ()

    def reregister(self) -> None:
        """Deregisters this side's memory and registers it again. By default there is nothing to do."""

    def drop_cached(self) -> None:
        """Frees whatever closed transfers have left for later ones to use. It is called off the clock."""

    @abc.abstractmethod
    def prepare(self, job: Job) -> Transfer: ...


class Backend(abc.ABC):
    name: str  # set by the registry
    engines: tuple[str, ...] = ()
    ping_pong = False
    moves_data = True

    follows_ip_route = False
    """Whether DRAM data follows the kernel's IP route even where there is RDMA, so that its NIC is known early."""

    tidying_s = 0.0
    """How long a failed or interrupted run waits for the backend to delete what it stored outside the process."""

    renews = False
    """Whether its transfers obey `Job.renew` themselves. Otherwise `prepare` is called again for each transfer."""

    options: type[Settings] = Settings
    """The class of this backend's own options. Commands accept them, and `setup.options.part(...)` reads them."""

    own_target_seg: str | None = None
    """For a backend with no target process, the type of the storage that the initiator opens, such as "file"."""

    hazard: str | None = None
    """If the backend listens beyond the chosen addresses, the warning to print after its name.

    It then starts only on a machine whose user has named it, with `--backend` or a target's `--allow-backend`.
    """

    def probe(self, route: Route) -> None:  # noqa: B027
        """Raises Unavailable if the route cannot work. It must be quick, and import nothing heavy."""

    def most_blocks(self, options: DataOptions) -> int | None:
        """Returns a cap on the blocks in a buffer pool, if each is costly to fill. One transfer may exceed it."""
        return None

    def take_leftovers(self) -> list[str]:
        """Returns and forgets messages about what the run could not delete. It is called only if `tidying_s` is set."""
        return []

    def load(self, setup: Setup) -> dict[str, str]:
        """Imports heavy libraries, and returns their versions for the result file."""
        return {}

    def allocate(self, setup: Setup, size_bytes: int) -> Region:
        if setup.seg == "vram":
            return VramRegion.allocate(size_bytes, setup.device, setup.vram_allocator)
        return DramRegion.allocate(size_bytes)

    @abc.abstractmethod
    def expose(self, region: Region, setup: Setup) -> Exposure: ...

    @abc.abstractmethod
    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link: ...
