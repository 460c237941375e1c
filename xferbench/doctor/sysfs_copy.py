"""Copies the part of sysfs that describes ports and the PCIe tree into a JSON object, and makes a tree of one again."""

import contextlib
import os
from pathlib import Path, PurePosixPath
from typing import Annotated

from msgspec import Meta, Struct

from xferbench.errors import UsageError
from xferbench.system import pcie, ports
from xferbench.system.facts import Host
from xferbench.system.limits import read_text

_MAX_ENTRIES, _MAX_DEPTH = 50_000, 32
# Only these files are copied, since others hold addresses, GUIDs, serials or the host's name.
_PCI_FILES = ("vendor", "numa_node", "max_link_speed", "max_link_width", "current_link_speed", "current_link_width")
_INTERFACE_FILES = ("operstate", "type", "speed", "mtu", "dev_port", "ifindex", "iflink", "bonding/active_slave")
_RDMA_DEVICE_FILES = ("board_id", "fw_ver")
_RDMA_PORT_FILES = ("state", "phys_state", "rate", "link_layer", "gid_attrs/ndevs/0")


class SysfsLink(Struct):
    link: str


Entries = Annotated[dict[str, str | SysfsLink], Meta(max_length=_MAX_ENTRIES)]


def collect(host: Host) -> Entries:
    """Returns the content or link target of each path under /sys that the host's GPUs and ports are described from."""
    entries: Entries = {}

    def copy(source: Path, target: str, names: tuple[str, ...]) -> None:
        entries.update({f"{target}/{name}": f"{text}\n" for name in names if (text := read_text(source / name))})

    def link(path: str, target: str) -> None:
        entries[path] = SysfsLink(os.path.relpath(f"/{target}", f"/{path}/.."))

    def copy_device(device: Path) -> str:
        """Copies a device and its bridges. Other folders on the way are left out, as Hyper-V names them by GUID."""
        device, target = device.resolve(), "devices"
        for folder in (*reversed(device.parents), device):
            if folder.name in pcie.path_to(device) or pcie.ADDRESS.fullmatch(folder.name):
                copy(folder, target := f"{target}/{folder.name}", _PCI_FILES)
        if not pcie.ADDRESS.fullmatch(device.name):
            target += f"/device{len(entries)}"
        entries[f"{target}/uevent"] = "\n"
        if (device / "driver").exists():
            link(f"{target}/driver", driver := f"bus/pci/drivers/{(device / 'driver').resolve().name}")
            entries[f"{driver}/uevent"] = "\n"
        return target

    for gpu in host.gpus:
        if gpu.pci_address and (pcie.DEVICES / gpu.pci_address).exists():
            link(f"bus/pci/devices/{gpu.pci_address}", copy_device(pcie.DEVICES / gpu.pci_address))
    for port in host.ports:
        folder = ports.folder_of(port.name)
        owner = folder.parent.parent if port.kind == "rdma" else folder
        path = str(owner.relative_to(ports.SYSFS))
        copy(owner, path, _RDMA_DEVICE_FILES if port.kind == "rdma" else _INTERFACE_FILES)
        if port.kind == "rdma":
            copy(folder, f"{path}/ports/{folder.name}", _RDMA_PORT_FILES)
        for lower in folder.glob("lower_*"):
            link(f"{path}/{lower.name}", f"class/net/{lower.name.removeprefix('lower_')}")
        if (owner / "device").exists():
            link(f"{path}/device", device := copy_device(owner / "device"))
            if port.kind != "rdma":
                link(f"{device}/net/{port.name}", path)
    return dict(sorted(entries.items()))


def restore(entries: Entries, root: Path, source: Path) -> None:
    """Writes the entries under the empty folder `root`. Raises UsageError for any that leads out of it."""
    links, name = {}, ""
    try:
        # Links are made last, so that nothing is written through one.
        for name, content in entries.items():
            parts = PurePosixPath(name.removeprefix("/sys/")).parts
            if not 0 < len(parts) <= _MAX_DEPTH or ".." in parts or name.removeprefix("/sys/").startswith("/"):
                raise ValueError(f"it is not a path under /sys of at most {_MAX_DEPTH} levels")
            (path := root.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content, encoding="utf-8")
            else:
                links[name] = path, content.link
        for name in links:
            path, target = links[name]
            path.symlink_to(root / target.removeprefix("/sys/") if target.startswith("/sys/") else target)
        for name in links:
            path, _ = links[name]
            with contextlib.suppress(FileNotFoundError):  # a recording may leave a link's target out
                path.stat()
            if not path.resolve().is_relative_to(root):
                raise ValueError("it links to a place outside /sys")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"{source} has the unusable entry {name[:200]!r}: {cause}") from None
