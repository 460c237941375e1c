"""Reads a device's PCIe links from sysfs."""

import re
from pathlib import Path

from xferbench.system.facts import PcieBridge
from xferbench.system.limits import read_text

DEVICES = Path("/sys/bus/pci/devices")
ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# One lane's rate in one direction, by PCIe generation, after the line code (8b/10b, 128b/130b or 242B/256B flits).
LANE_GB_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}

_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}  # keyed by the link speed in GT/s
# The ports that QEMU, VMware, Amazon and Google emulate have made-up rates. QEMU's switch poses as one of TI's.
_EMULATING_VENDORS = {"0x1b36", "0x104c", "0x15ad", "0x1d0f", "0x1ae0"}
_ROOT_BUS = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_EXTENDED_CAPABILITIES, _CONFIG_BYTES = 0x100, 0x1000
_ACS_CAPABILITY, _ACS_CONTROL_OFFSET, _ACS_REDIRECTS = 0x000D, 6, 0b1100  # request and completion redirect

# The functions below take a PCI address, or the device's folder in any sysfs tree.
Device = str | Path


def link_gb_s(generation: int | None, width: int | None) -> float:
    """Returns a link's rate in one direction, or 0 if it is unknown."""
    return LANE_GB_S.get(generation or 0, 0) * (width or 0)


def link_name(generation: int, width: int) -> str:
    return f"Gen{generation} x{width}"


def as_it_runs(link: PcieBridge) -> tuple[int, int]:
    """Returns the link's current generation and width, or those that it was built for where they are unknown."""
    return link.current_generation or link.generation, link.current_width or link.width


def numa_node(device: Device) -> int | None:
    return _number(DEVICES / device / "numa_node")


def own_width(device: Device) -> int | None:
    """Returns how many lanes the device supports, even if its slot has fewer."""
    return _width(DEVICES / device / "max_link_width")


def own_generation(device: Device) -> int | None:
    return _generation(DEVICES / device / "max_link_speed")


def path_to(device: Device) -> list[str]:
    """Returns the device's root bus, then the address of each bridge down to the device."""
    above = (DEVICES / device).resolve().parent.parts
    return [name for name in above if ADDRESS.fullmatch(name) or _ROOT_BUS.fullmatch(name)]


def own_link(device: Device) -> PcieBridge | None:
    """Returns the link between the device and its slot. Where the slot is hidden, the link counts as it runs now."""
    folder, chain = (DEVICES / device).resolve(), _real_ports_above(device)
    if chain and (link := _link(folder, chain[0])):
        return link
    generation, width = _generation(folder / "current_link_speed"), _width(folder / "current_link_width")
    return PcieBridge(address=folder.name, generation=generation, width=width) if generation and width else None


def bridges_above(device: Device) -> list[PcieBridge]:
    """Returns the upstream link of each PCIe switch between the device and the CPU, nearest first."""
    chain = _real_ports_above(device)
    # Upwards come the device's own port, then for each switch its upstream port and the port that this is plugged into.
    return list(filter(None, map(_link, chain[1::2], chain[2::2])))


def acs_bridges(device: Device) -> list[str] | None:
    """Returns the switch ports above the device whose ACS sends peer traffic to the CPU, or None without root."""
    redirecting = []
    for port in _real_ports_above(device)[:-1:2]:
        try:
            config = (port / "config").read_bytes()
        except OSError:
            return None
        if len(config) < _CONFIG_BYTES:  # the kernel shows other users the first 64 bytes
            return None
        if _acs_control(config) & _ACS_REDIRECTS:
            redirecting.append(port.name)
    return redirecting


def _acs_control(config: bytes) -> int:
    offset, seen = _EXTENDED_CAPABILITIES, set()
    while offset >= _EXTENDED_CAPABILITIES and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == _ACS_CAPABILITY:
            return int.from_bytes(config[offset + _ACS_CONTROL_OFFSET :][:2], "little")
        offset = header >> 20 & 0xFFC
    return 0


def _real_ports_above(device: Device) -> list[Path]:
    """Returns the bridges above the device, nearest first, or none if a hypervisor emulates them."""
    chain = [port for port in (DEVICES / device).resolve().parents if ADDRESS.fullmatch(port.name)]
    return [] if any(read_text(port / "vendor") in _EMULATING_VENDORS for port in chain) else chain


def _link(lower: Path, upper: Path) -> PcieBridge | None:
    generation = min(own_generation(end) or 0 for end in (lower, upper))
    width = min(own_width(end) or 0 for end in (lower, upper))
    if not (generation and width):
        return None
    return PcieBridge(
        address=lower.name,
        generation=generation,
        width=width,
        current_generation=_generation(lower / "current_link_speed"),
        current_width=_width(lower / "current_link_width"),
    )


def _generation(file: Path) -> int | None:
    """Returns the PCIe generation for a sysfs speed file, which reads like "16.0 GT/s PCIe", "16 GT/s" or "Unknown"."""
    return _GENERATIONS.get(read_text(file).partition(" ")[0].removesuffix(".0"))


def _width(file: Path) -> int | None:
    lanes = _number(file)
    return lanes if lanes and lanes <= 32 else None  # 0 and 255 stand for unknown


def _number(file: Path) -> int | None:
    text = read_text(file)
    return int(text) if text.isdigit() else None
