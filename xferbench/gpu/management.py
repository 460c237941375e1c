"""Collects GPU facts for the result file from the driver and the vendor's management library."""

import os
import statistics
import time
from typing import Any, Protocol

from msgspec import structs

from xferbench.gpu import amdsmi, driver, nvml, vendor_info
from xferbench.system import pcie
from xferbench.system.facts import Gpu, GpuState

_WAIT_PROBES, _PROBE_GAP_S = 5, 0.001  # in the gap, the GPU goes back to any other program that has work for it


class _Library(Protocol):
    """The nvml and amdsmi modules provide this. They return None or empty values where the library is hidden."""

    def facts(self, device: driver.Device) -> dict[str, Any]:
        """Returns keyword arguments for `Gpu` that describe the device."""

    def driver_version(self) -> str | None: ...

    def free_bytes(self, device: driver.Device) -> int | None: ...

    def throttle_reasons(self, device: driver.Device) -> list[str]: ...

    def xids(self, device: driver.Device) -> list[int] | None: ...

    def process_ids(self, device: driver.Device) -> list[int] | None: ...

    def error_counters(self, device: driver.Device) -> dict[str, int]: ...

    def pcie_traffic_gb_s(self, device: driver.Device) -> float | None: ...

    def pcie_link(self, device: driver.Device) -> tuple[int | None, int | None]:
        """Returns the current generation and width of the GPU's PCIe link."""


def _library() -> _Library:
    return amdsmi if driver.vendor_info() is vendor_info.AMD else nvml


def describe_gpus() -> list[Gpu]:
    return list(map(_describe, driver.devices()))


def _describe(device: driver.Device) -> Gpu:
    generation, width = _library().pcie_link(device)
    # This is read before we make a context, because in a container the ids are the host's and none looks like ours.
    pids = _library().process_ids(device)
    return Gpu(
        index=device.index,
        vendor=driver.vendor_info().vendor,
        name=device.name,
        uuid=device.uuid,
        pci_address=device.pci_address,
        memory_bytes=device.memory_bytes,
        numa_node=pcie.numa_node(device.pci_address),
        pci_path=pcie.path_to(device.pci_address),
        pcie_generation=generation,
        pcie_width=width,
        pcie_card_width=pcie.own_width(device.pci_address),
        peers=[other.index for other in driver.devices() if other is not device and device.can_address(other)],
        other_processes=None if pids is None else sum(pid != os.getpid() for pid in pids),
        architecture=device.architecture.split(":")[0],
        sm_count=device.sm_count or None,
        sm_clock_mhz=device.sm_clock_khz / 1000 or None,
        **_library().facts(device),
    )


def driver_version() -> str | None:
    if driver.unavailable_reason():
        return None
    return f"{_library().driver_version() or 'unknown'} ({driver.runtime_version()})"


def free_vram_bytes() -> list[int]:
    """Returns each GPU's free memory, or its total if unknown. The driver is not asked, as that creates contexts."""
    return [gpu.memory_bytes if (free := _library().free_bytes(gpu)) is None else free for gpu in driver.devices()]


def throttle_reasons(index: int) -> list[str]:
    return _library().throttle_reasons(driver.device(index))


def error_counters(index: int) -> dict[str, int]:
    return {f"GPU {index} {name}": count for name, count in _library().error_counters(driver.device(index)).items()}


def sample_at_rest(index: int) -> GpuState:
    """Looks for other programs' work on the GPU and its link. Call it only while we give the GPU no work.

    It takes about 50 ms. The traffic and the wait show programs that a container keeps out of the list of processes.
    """
    device = driver.device(index)
    return GpuState(
        index=index,
        resting_pcie_gb_s=_library().pcie_traffic_gb_s(device),
        resting_wait_us=_wait_us(device),
        process_ids=_library().process_ids(device) or [],
        xids=_library().xids(device),
    )


def _wait_us(device: driver.Device) -> float:
    """Times the setting of one byte, which must wait for the end of any other process's time slice."""
    waits_us, address = [], device.scratch_address
    for _ in range(_WAIT_PROBES):
        time.sleep(_PROBE_GAP_S)
        started_ns = time.perf_counter_ns()
        device.set_bytes(address, 0, 1)
        waits_us.append((time.perf_counter_ns() - started_ns) / 1000)
    return round(statistics.median(waits_us), 1)


def describe_state(at_rest: GpuState) -> GpuState:
    """Returns the latest sample at rest, with the GPU's link and Xids as they are now."""
    device = driver.device(at_rest.index)
    generation, width = _library().pcie_link(device)
    return structs.replace(at_rest, pcie_generation=generation, pcie_width=width, xids=_library().xids(device))


def merge_states(latest: GpuState, other: GpuState) -> GpuState:
    """Returns `latest`, with the strongest signs of other programs and all Xids that either state has."""

    def higher(first: float | None, second: float | None) -> float | None:
        return max(first or 0, second or 0) or first

    return structs.replace(
        latest,
        resting_pcie_gb_s=higher(latest.resting_pcie_gb_s, other.resting_pcie_gb_s),
        resting_wait_us=higher(latest.resting_wait_us, other.resting_wait_us),
        process_ids=sorted({*latest.process_ids, *other.process_ids}),
        xids=sorted({*(latest.xids or ()), *(other.xids or ())}) or latest.xids,
    )
