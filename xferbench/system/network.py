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
    folder = interfaces / (interface_of(address) or "none")
    is_hardware = (folder / "device").exists() or (folder / "bonding").exists()
    mbit_s = read_text(folder / "speed")
    return int(mbit_s) / 8000 if is_hardware and mbit_s.isdigit() and int(mbit_s) else None


def rdma_devices() -> list[str]:
    return sorted(each.name for each in Path("/sys/class/infiniband").glob("*"))
