"""Addresses, routes, and the interfaces behind them."""

import contextlib
import fcntl
import ipaddress
import socket
import struct

from xferbench.system import ports
from xferbench.system.limits import read_text
from xferbench.units import round_up

LOOPBACK = "lo"

_GET_IPV4_ADDRESS = 0x8915
_HEADER, _ROUTE, _ATTRIBUTE = struct.Struct("IHH8x"), struct.Struct("BBB9x"), struct.Struct("HH")  # of rtnetlink(7)
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST = 24, 26, 1
_RTA_DST, _RTA_SRC, _RTA_OIF = 1, 2, 4


def interface_of(address: str) -> str | None:
    """The interface that holds a local IP address."""
    try:
        ip = ipaddress.ip_address(address.partition("%")[0])
    except ValueError:
        return None
    if ip.version == 6:
        return _ipv6_addresses().get(ipaddress.IPv6Address(ip))
    return next((name for _, name in socket.if_nameindex() if address_of(name) == str(ip)), None)


def address_of(interface: str) -> str | None:
    """Its IPv4 address, or else an IPv6 address that is not link-local."""
    with socket.socket() as any_socket, contextlib.suppress(OSError):
        return socket.inet_ntoa(
            fcntl.ioctl(any_socket, _GET_IPV4_ADDRESS, struct.pack("40s", interface.encode()))[20:24]
        )
    return next((str(ip) for ip, name in _ipv6_addresses().items() if name == interface and not ip.is_link_local), None)


def _ipv6_addresses() -> dict[ipaddress.IPv6Address, str]:
    rows = (line.split() for line in read_text("/proc/net/if_inet6").splitlines())
    return {ipaddress.IPv6Address(int(row[0], 16)): row[-1] for row in rows}


def route_interface(peer: str, source: str | None = None) -> str | None:
    """The device of the kernel's route to an IP address, as `ip route get PEER from SOURCE` shows it."""
    try:
        destination = _packed(peer)
        attributes = {_RTA_DST: destination} | ({_RTA_SRC: _packed(source)} if source else {})
        family, bits = socket.AF_INET if len(destination) == 4 else socket.AF_INET6, 8 * len(destination)
        body = _ROUTE.pack(family, bits, bits if source else 0)
        body += b"".join(_ATTRIBUTE.pack(_ATTRIBUTE.size + len(ip), kind) + ip for kind, ip in attributes.items())
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
            kernel.settimeout(1)
            kernel.send(_HEADER.pack(_HEADER.size + len(body), _RTM_GETROUTE, _NLM_F_REQUEST) + body)
            answer = kernel.recv(4096)
        rest = answer[_HEADER.size + _ROUTE.size :] if _HEADER.unpack_from(answer)[1] == _RTM_NEWROUTE else b""
        while rest:
            size_bytes, kind = _ATTRIBUTE.unpack_from(rest)
            if kind == _RTA_OIF:
                return socket.if_indextoname(struct.unpack_from("I", rest, _ATTRIBUTE.size)[0])
            rest = rest[round_up(size_bytes, 4) :]
    except (OSError, ValueError):
        pass
    return None


def _packed(address: str) -> bytes:
    ip = ipaddress.ip_address(address.partition("%")[0])
    return (getattr(ip, "ipv4_mapped", None) or ip).packed


def rdma_devices() -> list[str]:
    return sorted(each.name for each in ports.SYSFS.glob("class/infiniband/*"))


def rdma_ports() -> list[str]:
    return sorted(f"{each.parent.parent.name}:{each.name}" for each in ports.SYSFS.glob("class/infiniband/*/ports/*"))
