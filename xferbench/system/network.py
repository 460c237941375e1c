"""The network interfaces behind an address, and their rates."""

import contextlib
import fcntl
import ipaddress
import socket
from pathlib import Path

from xferbench.system.limits import read_text

_GET_IPV4_ADDRESS = 0x8915


def interface_of(address: str) -> str | None:
    """The interface that holds a local IP address."""
    try:
        ip = ipaddress.ip_address(address.partition("%")[0])
    except ValueError:
        return None
    if ip.version == 6:
        rows = (line.split() for line in read_text("/proc/net/if_inet6").splitlines())
        return next((row[-1] for row in rows if row[0] == ip.packed.hex()), None)
    with socket.socket() as any_socket:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(any_socket, _GET_IPV4_ADDRESS, name.encode().ljust(40, b"\0"))[20:24] == ip.packed:
                    return name
    return None


def link_gb_s(address: str, interfaces: Path = Path("/sys/class/net")) -> float | None:
    """The line rate of the hardware that holds a local address. Virtual interfaces report made-up rates."""
    return hardware_gb_s(interfaces).get(interface_of(address) or "")


def hardware_gb_s(interfaces: Path = Path("/sys/class/net")) -> dict[str, float | None]:
    """The interfaces that are not virtual, with their line rates where known."""
    folders = [each for each in interfaces.glob("*") if (each / "device").exists() or (each / "bonding").exists()]
    mbit_s = {folder.name: read_text(folder / "speed") for folder in sorted(folders)}
    return {name: int(text) / 8000 if text.isdigit() and int(text) else None for name, text in mbit_s.items()}


def rdma_devices() -> list[str]:
    return sorted(each.name for each in Path("/sys/class/infiniband").glob("*"))
