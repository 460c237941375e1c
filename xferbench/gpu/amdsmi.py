"""Reads GPU facts from amdsmi, AMD's management library. Its Python package must be the one that came with ROCm."""

import contextlib
import functools
import io
from typing import Any

from xferbench.gpu import driver
from xferbench.system import pcie
from xferbench.system.facts import PCIE_REPLAYS, GpuHealth, GpuLink
from xferbench.units import KIB, MIB

_PCIE_GENERATIONS = {2500: 1, 5000: 2, 8000: 3, 16000: 4, 32000: 5, 64000: 6}  # keyed by the link speed in MT/s
_PAGE_PENDING, _PAGE_UNRESERVABLE = 1, 2  # amdsmi_memory_page_status_t
_UNKNOWN_BANDWIDTH = 0xFFFF  # amdsmi reports this or more when it does not know a link's bandwidth
# HIP reports only one die's L2. These chips have a far larger cache behind it, which a cold pool must also exceed.
_INFINITY_CACHE_BYTES = {"gfx942": 256 * MIB, "gfx950": 256 * MIB}


@functools.cache
def _amdsmi() -> Any:
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):  # a failed import prints
        import amdsmi

        amdsmi.amdsmi_init()
        return amdsmi
    return None


def _ask(function: str, *devices: driver.Device, at: str = "") -> Any:
    """Calls `amdsmi_<function>` and indexes the result by the space-separated keys in `at`. Returns None on failure."""
    with contextlib.suppress(Exception):
        smi = _amdsmi()
        handles = (smi.amdsmi_get_processor_handle_from_bdf(device.pci_address) for device in devices)
        answer = getattr(smi, f"amdsmi_{function}")(*handles)
        for key in at.split():
            answer = answer[key]
        return None if answer == "N/A" else answer
    return None


def facts(device: driver.Device) -> dict[str, Any]:
    caches = _ask("get_gpu_cache_info", device, at="cache") or ()
    last_cache_bytes = max((KIB * cache["cache_size"] for cache in caches if cache["cache_level"] > 2), default=0)
    # This is the card's own link. The card has a PCIe switch inside, so the slot's link appears as a bridge above it.
    generation = _PCIE_GENERATIONS.get(_ask("get_pcie_info", device, at="pcie_static max_pcie_speed"))
    return {
        "l2_bytes": last_cache_bytes or _INFINITY_CACHE_BYTES.get(device.architecture.split(":")[0], device.l2_bytes),
        "pcie_max_generation": generation,
        "pcie_card_generation": generation,
        "pcie_max_width": _ask("get_pcie_info", device, at="pcie_static max_pcie_width"),
        "pcie_bridges": pcie.bridges_above(device.pci_address),
        "nvlinks": _xgmi_links(device) or _xgmi_links_from_topology(device),
        # How many transfers HIP's memory clock stands for differs between chips, so it gives no limit.
        "memory_gb_s": _ask("get_gpu_vram_info", device, at="vram_max_bandwidth") or None,
        "serial": _ask("get_gpu_board_info", device, at="product_serial") or None,
        "firmware": _ask("get_gpu_vbios_info", device, at="version") or None,
        "health": _health(device),
        "busy_percent": _ask("get_gpu_activity", device, at="gfx_activity"),
    }


def _health(device: driver.Device) -> GpuHealth:
    pages = _ask("get_gpu_bad_page_info", device)  # older versions give a sentence if there are none
    states = [page["status"] for page in pages] if isinstance(pages, list) else []
    return GpuHealth(
        corrected_ecc_errors=_ask("get_gpu_total_ecc_count", device, at="correctable_count"),
        uncorrectable_ecc_errors=_ask("get_gpu_total_ecc_count", device, at="uncorrectable_count"),
        remapped_rows=None if pages is None else len(states),
        remap_pending=None if pages is None else _PAGE_PENDING in states,
        remap_failed=None if pages is None else _PAGE_UNRESERVABLE in states,
    )


def xids(device: driver.Device) -> None:
    """Returns None, because Xids are NVIDIA's."""


def process_ids(device: driver.Device) -> list[int] | None:
    processes = _ask("get_gpu_process_list", device)
    return None if processes is None else [entry["pid"] for entry in processes]


def _xgmi_links(device: driver.Device) -> list[GpuLink]:
    """Returns the GPU's xGMI links from its per-port status, skipping ports that are unused by design (state "X")."""
    ports = _ask("get_link_metrics", device, at="links") or ()
    states = _ask("get_gpu_xgmi_link_status", device, at="status") or ()
    links = [
        GpuLink(up=True, gb_s=port["max_bandwidth"] / 8, peer=port["bdf"]) if state == "U" else GpuLink(up=False)
        for port, state in zip(ports, states, strict=False)
        if state == "D" or (state == "U" and 0 < port["max_bandwidth"] < _UNKNOWN_BANDWIDTH)
    ]
    # A guest sees every link as down, and later versions of amdsmi call that "not supported".
    return links if any(link.up and link.peer != device.pci_address for link in links) else []


def _xgmi_links_from_topology(device: driver.Device) -> list[GpuLink]:
    """Derives the xGMI links from each peer's one-link and total bandwidth, as ROCm before 7 has no port status."""
    links = []
    for other in driver.devices():
        rates = _ask("get_minmax_bandwidth_between_processors", device, other) if other is not device else None
        if rates and (one_mb_s := rates["min_bandwidth"]):
            link = GpuLink(up=True, gb_s=one_mb_s / 1000, peer=other.pci_address)
            links += [link] * round(rates["max_bandwidth"] / one_mb_s)
    return links


def driver_version() -> str | None:
    return _ask("get_gpu_driver_info", driver.device(0), at="driver_version")  # type: ignore[no-any-return]


def free_bytes(device: driver.Device) -> int | None:
    usage_mib = _ask("get_gpu_vram_usage", device)
    return int(usage_mib["vram_total"] - usage_mib["vram_used"]) * MIB if usage_mib else None


def throttle_reasons(device: driver.Device) -> list[str]:
    return ["GPU power or temperature"] if _ask("get_gpu_metrics_info", device, at="throttle_status") else []


def error_counters(device: driver.Device) -> dict[str, int]:
    return {PCIE_REPLAYS: _ask("get_pcie_info", device, at="pcie_metric pcie_replay_count") or 0}


def pcie_traffic_gb_s(device: driver.Device) -> None:
    """Returns None, because amdsmi averages over the last second, which would include our own buffer filling."""


def pcie_link(device: driver.Device) -> tuple[int | None, int | None]:
    speed, width = (_ask("get_pcie_info", device, at=f"pcie_metric pcie_{name}") for name in ("speed", "width"))
    return _PCIE_GENERATIONS.get(speed), width
