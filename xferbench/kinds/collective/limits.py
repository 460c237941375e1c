"""Works out the bus bandwidth at which one rank's links would be full, from what its host was built with."""

from collections.abc import Collection
from typing import NamedTuple

from xferbench.results.link_limits import find_port, hardware_under
from xferbench.system.facts import NVSWITCH, Gpu, Host
from xferbench.system.pcie import link_gb_s


class BusLimit(NamedTuple):
    gb_s: float
    path: str
    kind: str


def gpu_limit(gpu: Gpu, peers: Collection[str], transports: Collection[str]) -> BusLimit | None:
    """Returns the limit of the GPU's NVLinks if those carry its data, and else that of its PCIe link.

    `peers` are the PCI addresses of the GPUs of the other ranks on its host.
    """
    links = [link for link in gpu.nvlinks if link.peer == NVSWITCH or link.peer in peers]
    ends = {link.peer for link in links}
    # A ring needs two neighbours, so GPUs that are bridged in pairs also depend on PCIe.
    if links and "P2P" in transports and (NVSWITCH in ends or len(ends) >= min(2, len(peers))):
        count = len(gpu.nvlinks) if NVSWITCH in ends else len(links)  # a link that is down names no peer
        gb_s = count * max(link.gb_s or 0 for link in links)
        return BusLimit(gb_s, f"{'xGMI' if gpu.vendor == 'amd' else 'NVLink'} x{count}", "nvlink") if gb_s else None
    generation, width = gpu.pcie_max_generation, gpu.pcie_max_width
    if gpu.c2c_links or not (gb_s := link_gb_s(generation, width)):
        return None
    return BusLimit(gb_s, f"PCIe {generation}.0 x{width}", "pcie")


def network_limit(
    op: str, host: Host, nics: Collection[str], local_ranks: int, ranks: int, given_gbit_s: float | None
) -> BusLimit | None:
    """Returns the limit of `nics`, which the `local_ranks` ranks of `host` use, or None if a rate is not known."""
    rates_gbit_s = [given_gbit_s or _built_gbit_s(host, nic) for nic in nics]
    if not (rates_gbit_s and all(rates_gbit_s)):
        return None
    gb_s = sum(rates_gbit_s) / 8  # a ring leaves the host once, and NCCL runs one through each NIC
    if op == "all-to-all":  # every rank sends most of its array to other hosts
        gb_s *= (ranks - 1) / (local_ranks * max(1, ranks - local_ranks))
    elif op == "sendrecv":  # only the host's last rank sends to another host
        gb_s /= min(local_ranks, len(nics))
    path = f"{len(nics)} x {sum(rates_gbit_s) / len(nics):g} Gbit/s"
    if given_gbit_s:
        return BusLimit(gb_s, f"{path}, as given", "given")
    return BusLimit(gb_s, path, next(port.kind for nic in nics if (port := find_port(host, nic))))


def _built_gbit_s(host: Host, nic: str) -> float:
    rates_gbit_s = [port.built_gbit_s or 0 for port in hardware_under(host, nic)]
    return sum(rates_gbit_s) if all(rates_gbit_s) else 0
