"""GPU facts for the result file, from the driver and from NVML."""

import contextlib
import functools
import os
import re
from typing import Any

from xferbench.gpu import driver
from xferbench.system import pcie
from xferbench.system.facts import NVSWITCH, Gpu, GpuLink, GpuState

# NVML's clock event bits that mean a slowdown rather than an idle or deliberately set clock.
_THROTTLE_REASONS = {
    0x4: "GPU power cap",
    0x8: "GPU hardware slowdown",
    0x60: "GPU temperature",
    0x80: "GPU power brake",
}

# NVML_FI_DEV_*, by number, since older bindings lack the newer names.
_NVLINK_COMMON_MB_S, _NVLINK_COUNT, _NVLINK_MB_S = 90, 91, 164
_C2C_COUNT, _C2C_IS_UP, _C2C_MB_S = 170, 171, 172
# Totals up to Ampere; then one for each link, in a set for Hopper and another for Blackwell.
_NVLINK_TOTALS = {38: "CRC errors", 45: "CRC errors", 52: "replays", 59: "recoveries"}
_NVLINK_ERRORS = {161: "replays", 162: "recoveries", 163: "CRC errors", 208: "receive errors", 215: "recoveries"}
_REMOTE_IS_SWITCH = 2
_PCIE_SENT, _PCIE_RECEIVED = 0, 1
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by nvmlValueType_t
# These cards wire up fewer NVLinks than their chip has.
_WIRED_NVLINKS = {r"\b[AH]800": 8, r"H100 (NVL|PCIe)": 12}


@functools.cache
def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _ask(question: str, uuid: str | None = None, *arguments: Any) -> Any:
    """NVML's answer, or None: containers and virtual machines often hide it."""
    with contextlib.suppress(Exception):
        nvml = _nvml()
        return getattr(nvml, question)(*([nvml.nvmlDeviceGetHandleByUUID(uuid)] if uuid else []), *arguments)
    return None


def _fields(uuid: str, fields: list[tuple[int, int]]) -> list[int | None]:
    """In one call. Each is a field's number and the link that it is asked of."""
    answers = _ask("nvmlDeviceGetFieldValues", uuid, fields) if fields else None
    if answers is None:
        return [None] * len(fields)
    return [None if each.nvmlReturn else int(getattr(each.value, _VALUE_MEMBERS[each.valueType])) for each in answers]


def _field(uuid: str, field: int, link: int = 0) -> int | None:
    return _fields(uuid, [(field, link)])[0]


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
            numa_node=pcie.numa_node(device.pci_address),
            pcie_generation=_ask("nvmlDeviceGetCurrPcieLinkGeneration", device.uuid),
            pcie_max_generation=_ask("nvmlDeviceGetMaxPcieLinkGeneration", device.uuid),
            pcie_width=_ask("nvmlDeviceGetCurrPcieLinkWidth", device.uuid),
            pcie_max_width=_ask("nvmlDeviceGetMaxPcieLinkWidth", device.uuid),
            peers=[other.index for other in devices if other is not device and device.can_address(other)],
            pcie_card_generation=_ask("nvmlDeviceGetGpuMaxPcieLinkGeneration", device.uuid),
            pcie_card_width=pcie.own_width(device.pci_address),
            # A guest's PCIe tree is the hypervisor's invention.
            pcie_bridges=(
                [] if _ask("nvmlDeviceGetVirtualizationMode", device.uuid) else pcie.bridges_above(device.pci_address)
            ),
            nvlinks=_nvlinks(device),
            c2c_links=_c2c_links(device.uuid),
            memory_clock_mhz=device.memory_clock_khz / 1000 or None,
            memory_bus_bits=device.memory_bus_bits or None,
            other_processes=_other_processes(device.uuid),
            busy_percent=getattr(_ask("nvmlDeviceGetUtilizationRates", device.uuid), "gpu", None),
        )
        for device in devices
    ]


def _nvlinks(device: driver.Device) -> list[GpuLink]:
    uuid, links = device.uuid, []
    for link in range(_field(uuid, _NVLINK_COUNT) or 0):
        if state := _ask("nvmlDeviceGetNvLinkState", uuid, link):
            links.append(GpuLink(up=True, gb_s=_nvlink_gb_s(uuid, link), peer=_nvlink_peer(uuid, link)))
        elif state is not None:
            links.append(GpuLink(up=False))
    wired = next((count for name, count in _WIRED_NVLINKS.items() if re.search(name, device.name)), len(links))
    return links if wired >= len(links) else sorted(links, key=lambda link: not link.up)[:wired]


def _nvlink_gb_s(uuid: str, link: int) -> float | None:
    """NVML's 25.781, 26.562 and 53.125 include the line code; NVIDIA specifies 25 and 50."""
    gb_s = (_field(uuid, _NVLINK_MB_S, link) or _field(uuid, _NVLINK_COMMON_MB_S) or 0) / 1000
    return (gb_s // 25 * 25 if gb_s % 25 < 0.07 * gb_s else gb_s) or None


def _nvlink_peer(uuid: str, link: int) -> str | None:
    if _ask("nvmlDeviceGetNvLinkRemoteDeviceType", uuid, link) == _REMOTE_IS_SWITCH:
        return NVSWITCH
    far = _ask("nvmlDeviceGetNvLinkRemotePciInfo", uuid, link)
    return None if far is None else f"{far.domain:04x}:{far.bus:02x}:{far.device:02x}.0"


def _c2c_links(uuid: str) -> list[GpuLink]:
    return [
        GpuLink(up=bool(state), gb_s=(_field(uuid, _C2C_MB_S, link) or 0) / 1000 or None)
        for link in range(_field(uuid, _C2C_COUNT) or 0)
        if (state := _field(uuid, _C2C_IS_UP, link)) is not None
    ]


def _other_processes(uuid: str) -> int | None:
    """Asked before the run makes a context: in a container, NVML's process ids cannot be told from ours."""
    processes = _ask("nvmlDeviceGetComputeRunningProcesses", uuid)
    return None if processes is None else sum(each.pid != os.getpid() for each in processes)


def driver_version() -> str | None:
    if driver.absence():
        return None
    return f"{_ask('nvmlSystemGetDriverVersion') or 'unknown'} ({driver.runtime_version()})"


def free_vram_bytes() -> list[int]:
    """For each GPU. Asking the driver would make a context on every one, so without NVML this is the whole memory."""
    devices = map(driver.device, range(driver.device_count()))
    return [getattr(_ask("nvmlDeviceGetMemoryInfo", each.uuid), "free", each.memory_bytes) for each in devices]


def throttle_reasons(index: int) -> list[str]:
    bits = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", driver.device(index).uuid) or 0
    return [reason for mask, reason in _THROTTLE_REASONS.items() if bits & mask]


def error_counters(index: int) -> dict[str, int]:
    uuid = driver.device(index).uuid
    counters = {f"GPU {index} PCIe replays": _ask("nvmlDeviceGetPcieReplayCounter", uuid) or 0}
    fields = _nvlink_error_fields(uuid)
    for (field, _), count in zip(fields, _fields(uuid, fields), strict=True):
        name = f"GPU {index} NVLink {(_NVLINK_TOTALS | _NVLINK_ERRORS)[field]}"
        counters[name] = counters.get(name, 0) + (count or 0)
    return counters


@functools.cache
def _nvlink_error_fields(uuid: str) -> list[tuple[int, int]]:
    """Those that this card answers."""
    links = range(_field(uuid, _NVLINK_COUNT) or 0)
    each_link = [(field, link) for field in _NVLINK_ERRORS for link in links]
    for fields in (each_link, [(field, 0) for field in _NVLINK_TOTALS if links]):
        if answered := [field for field, count in zip(fields, _fields(uuid, fields), strict=True) if count is not None]:
            return answered
    return []


def pcie_traffic_gb_s(index: int) -> float | None:
    """Both directions together, from all processes. NVML watches each for 20 ms, and answers in KB/s."""
    rates = [
        _ask("nvmlDeviceGetPcieThroughput", driver.device(index).uuid, way) for way in (_PCIE_SENT, _PCIE_RECEIVED)
    ]
    return None if None in rates else round(sum(rates) / 1e6, 3)


def describe_state(index: int, resting_pcie_gb_s: float | None) -> GpuState:
    uuid = driver.device(index).uuid
    return GpuState(
        index=index,
        pcie_generation=_ask("nvmlDeviceGetCurrPcieLinkGeneration", uuid),
        pcie_width=_ask("nvmlDeviceGetCurrPcieLinkWidth", uuid),
        resting_pcie_gb_s=resting_pcie_gb_s,
    )
