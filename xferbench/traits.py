"""What a backend declares about a transfer. Each point records it, and limits and findings go by it alone."""

from typing import Literal

from msgspec import Struct

SmUse = Literal["never", "briefly", "throughout"]
"""How long a transfer holds a GPU's SMs, from the freest to the busiest."""


class Traits(Struct, frozen=True, kw_only=True):
    """The defaults claim nothing, so a backend that declares none gets only the general findings."""

    direct: bool = False  # it copies between mapped memories, as the reference copy does
    fills_link: Literal["gpu", "rdma", "ip"] | None = None  # the kind of link that its large blocks fill, if healthy
    waits: Literal["polling", "asleep", "in post"] = "polling"  # tells the initiator's work from its spinning
    target_spins: bool = False  # the target's CPU time is not work

    over_sockets: bool = False
    over_rdma: bool = False
    rdma_ports: tuple[str, ...] = ()  # the initiator's, such as "mlx5_0:1", where the backend knows them
    over_gpu_ipc: bool = False  # between two machines, that takes one NVLink domain
    staged: bool = False  # VRAM's bytes stop over in DRAM
    emulated_by: str | None = None  # the library that found no direct route, and makes one up in software
    local_remedy: str | None = None  # what to do if this transfer proves slow within one machine

    one_launch: bool = False  # a GPU kernel moves the whole batch
    holds_sms: SmUse | None = None
    max_sms: int | None = None  # the limit that its kernels keep to
    lacks_kernels: bool = False  # no such kernel can run here
    modes: tuple[str, ...] = ()  # what makes it another measurement of the same case, such as "direct" and "synced"

    @property
    def copies_once(self) -> bool:
        return not (self.over_sockets or self.staged or self.emulated_by)

    @property
    def leaves_the_gpus(self) -> bool:
        """Whether it carries VRAM through DRAM or a NIC."""
        return self.over_rdma or not self.copies_once
