"""GPU facts for the result file, from the driver and from NVML."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from xferbench.gpu import driver
from xferbench.results.model import Gpu

# NVML's clock event bits that mean a slowdown rather than an idle or deliberately set clock.
_THROTTLE_REASONS = {
    0x4: "GPU power cap",
    0x8: "GPU hardware slowdown",
    0x60: "GPU temperature",
    0x80: "GPU power brake",
}


@functools.cache
def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _ask(question: str, uuid: str | None = None) -> Any:
    """NVML's answer, or None: containers and virtual machines often hide it."""
    with contextlib.suppress(Exception):
        nvml = _nvml()
        return getattr(nvml, question)(*([nvml.nvmlDeviceGetHandleByUUID(uuid)] if uuid else []))
    return None


def describe_gpus() -> list[Gpu]:
    devices = [driver.device(index) for index in range(driver.device_count())]
    return [
        Gpu(
            index=device.index,
            name=device.name,
            uuid=device.uuid,
            pci_address=device.pci_address,
            memory_bytes=device.memory_bytes,
            l2_bytes=device.l2_bytes,
            numa_node=_numa_node(device.pci_address),
            pcie_generation=_ask("nvmlDeviceGetCurrPcieLinkGeneration", device.uuid),
            pcie_max_generation=_ask("nvmlDeviceGetMaxPcieLinkGeneration", device.uuid),
            pcie_width=_ask("nvmlDeviceGetCurrPcieLinkWidth", device.uuid),
            pcie_max_width=_ask("nvmlDeviceGetMaxPcieLinkWidth", device.uuid),
            peers=[other.index for other in devices if other is not device and device.can_address(other)],
        )
        for device in devices
    ]


def driver_version() -> str | None:
    if driver.absence():
        return None
    return f"{_ask('nvmlSystemGetDriverVersion') or 'unknown'} (CUDA {driver.cuda_version()})"


def free_vram_bytes() -> list[int]:
    """For each GPU. Asking the driver would make a context on every one, so without NVML this is the whole memory."""
    devices = map(driver.device, range(driver.device_count()))
    return [getattr(_ask("nvmlDeviceGetMemoryInfo", each.uuid), "free", each.memory_bytes) for each in devices]


def throttle_reasons(index: int) -> list[str]:
    bits = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", driver.device(index).uuid) or 0
    return [reason for mask, reason in _THROTTLE_REASONS.items() if bits & mask]


def _numa_node(pci_address: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        node = int(Path("/sys/bus/pci/devices", pci_address, "numa_node").read_text())
        return node if node >= 0 else None
    return None
