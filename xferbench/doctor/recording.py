"""Writes a machine's description to a folder, and reads one back, so that a machine can be judged elsewhere.

sysfs.json holds the sysfs files that describe the ports and the PCIe tree, gpus.json what the vendor's library says of
each GPU, and host.json the rest. Any of them may be absent.
"""

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from xferbench import files
from xferbench.doctor import sysfs_copy
from xferbench.errors import UsageError
from xferbench.results import store
from xferbench.system import pcie, ports
from xferbench.system.facts import Gpu, GpuDirect, GpuLink, Host

T = TypeVar("T")

_FILES = _SYSFS, _GPUS, _HOST = "sysfs.json", "gpus.json", "host.json"
_GpuEntries = Annotated[list[dict[str, Any]], Meta(max_length=256)]
_GPU_FIELDS = {  # the key in gpus.json for each field of `Gpu` that has another name there
    "generation": "pcie_generation",
    "width": "pcie_width",
    "max_generation": "pcie_max_generation",
    "max_width": "pcie_max_width",
    "card_generation": "pcie_card_generation",
}
# These identify the machine or its users, or are read from the other files.
_UNRECORDED_GPU_FIELDS = ("uuid", "serial", "index", "numa_node", "pci_path", "pcie_bridges", "pcie_card_width")
_HOST_FIELDS = (
    "kernel", "architecture", "cpu_model", "cpu_count", "numa_nodes", "memory_bytes", "gpu_driver", "gpu_absence",
    "unusable_gpus", "nvswitches", "nics_without_rdma", "has_peermem", "limits",
)  # fmt: skip
# Interfaces may be named after their MAC address or GUID, such as enx0c42a1000001.
_ADDRESS_IN_NAME = re.compile(r"(?<=x)[0-9a-f]{12,}")


class _RecordedGpu(Struct):
    """The keys of an entry in gpus.json that are not plain fields of `Gpu`."""

    name: str
    pci_address: str
    nvlinks: list[str | None] = []  # each link's far end, or None if it is down
    nvlink_mb_s: Annotated[float, Meta(ge=0)] | None = None
    c2c_links: list[bool] = []
    c2c_mb_s: Annotated[float, Meta(ge=0)] | None = None
    no_peers: bool = False


class _RecordedPort(Struct):
    """What is known of a port beyond its sysfs files."""

    built_gbit_s: float | None = None
    obstacle: str | None = None
    is_management: bool = False
    acs_bridges: list[str] | None = None
    gpudirect: GpuDirect | None = None


def write_recording(host: Host, folder: Path) -> None:
    """Records this machine, which `host` describes, without host names, serials, GUIDs or network addresses."""
    for name in _FILES:
        if files.has_content(folder / name):
            raise UsageError(f"{folder / name} exists; record into another folder")
        files.check_writable(folder / name)
    described = msgspec.to_builtins(host)
    extras = {port.name: msgspec.convert(port, _RecordedPort, from_attributes=True) for port in host.ports}
    documents = {
        _SYSFS: sysfs_copy.collect(host),
        _GPUS: list(map(_gpu_entry, host.gpus)),
        _HOST: {name: described[name] for name in _HOST_FIELDS} | {"ports": extras},
    }
    numbers: dict[str, int] = {}
    for name, document in documents.items():
        text = store.encode(document).decode()
        text = _ADDRESS_IN_NAME.sub(lambda found: str(numbers.setdefault(found[0], len(numbers))), text)
        files.write_atomically(folder / name, text.encode())


def read_recording(folder: Path) -> Host:
    """Returns the recorded machine, which is named after its folder."""
    if not os.path.isdir(folder):
        raise UsageError(f"--machine {folder} is not a folder; give one that `xferbench doctor --record` wrote")
    if not any(os.path.exists(folder / name) for name in _FILES):
        raise UsageError(f"--machine {folder} holds none of {', '.join(_FILES)}")
    entries: list[dict[str, Any]] = _read(folder / _GPUS, _GpuEntries, [])
    rest: dict[str, Any] = _read(folder / _HOST, dict[str, Any], {})
    name = folder.resolve().name
    known = {field: rest[field] for field in _HOST_FIELDS if field in rest}
    host = _convert(known | {"role": "recording", "pid": 0, "hostname": name, "machine": name}, Host, folder / _HOST)
    extras = _convert(rest.get("ports", {}), dict[str, _RecordedPort], folder / _HOST)
    with tempfile.TemporaryDirectory(prefix="xferbench-") as scratch:
        sysfs = Path(scratch).resolve()
        sysfs_copy.restore(_read(folder / _SYSFS, sysfs_copy.Entries, {}), sysfs, folder / _SYSFS)
        try:
            host.ports = ports.read_ports(sysfs, lambda port: extras.get(port, _RecordedPort()).built_gbit_s)
        except ValueError as error:  # a port's number or rate is garbled
            raise UsageError(f"{folder / _SYSFS} is not a valid recording: {error}") from None
        host.gpus = [_gpu(index, entries, sysfs, folder / _GPUS) for index in range(len(entries))]
    if len({gpu.pci_address for gpu in host.gpus}) < len(host.gpus):
        raise UsageError(f"{folder / _GPUS} lists two GPUs with one pci_address")
    for port in host.ports:
        if extra := extras.get(port.name):
            port.obstacle, port.acs_bridges, port.gpudirect = extra.obstacle, extra.acs_bridges, extra.gpudirect
            port.is_management |= extra.is_management
    host.rdma_devices = sorted({port.name.partition(":")[0] for port in host.ports if port.kind == "rdma"})
    return host


def _gpu_entry(gpu: Gpu) -> dict[str, Any]:
    keys = {field: key for key, field in _GPU_FIELDS.items()}
    fields = msgspec.to_builtins(gpu)
    return {keys.get(name, name): value for name, value in fields.items() if name not in _UNRECORDED_GPU_FIELDS} | {
        "nvlinks": [(link.peer or "unknown") if link.up else None for link in gpu.nvlinks],
        "nvlink_mb_s": round(1000 * max((link.gb_s or 0 for link in gpu.nvlinks), default=0)),
        "c2c_links": [link.up for link in gpu.c2c_links],
        "c2c_mb_s": round(1000 * max((link.gb_s or 0 for link in gpu.c2c_links), default=0)),
        "no_peers": not gpu.peers,
    }


def _gpu(index: int, entries: list[dict[str, Any]], sysfs: Path, file: Path) -> Gpu:
    where = f"{file}, GPU {index},"
    recorded = _convert(entries[index], _RecordedGpu, where)
    address = _pci_address(recorded.pci_address)
    if not pcie.ADDRESS.fullmatch(address):
        raise UsageError(f"{where} has the pci_address {recorded.pci_address!r}; write it like 0000:18:00.0")
    fields = {_GPU_FIELDS.get(key, key): value for key, value in entries[index].items()}
    fields |= {"index": index, "uuid": f"GPU-{index}", "pci_address": address, "nvlinks": [], "c2c_links": []}
    peers = [] if recorded.no_peers else [n for n, other in enumerate(entries) if not other.get("no_peers")]
    gpu = _convert({"peers": [peer for peer in peers if peer != index]} | fields, Gpu, where)
    nvlink_gb_s, c2c_gb_s = ((mb_s or 0) / 1000 or None for mb_s in (recorded.nvlink_mb_s, recorded.c2c_mb_s))
    gpu.nvlinks = [
        GpuLink(up=True, gb_s=nvlink_gb_s, peer=None if peer == "unknown" else _pci_address(peer))
        if peer
        else GpuLink(up=False)
        for peer in recorded.nvlinks
    ]
    gpu.c2c_links = [GpuLink(up=is_up, gb_s=c2c_gb_s) for is_up in recorded.c2c_links]
    device = sysfs / "bus/pci/devices" / address
    gpu.numa_node, gpu.pci_path = pcie.numa_node(device), pcie.path_to(device)
    gpu.pcie_card_width = pcie.own_width(device)
    gpu.pcie_bridges = [] if gpu.passthrough else pcie.bridges_above(device)
    return gpu


def _pci_address(text: str) -> str:
    """Returns an address as sysfs spells it. nvidia-smi writes 00000000:3B:00.0 for 0000:3b:00.0."""
    return re.sub(r"^0000(?=[0-9a-f]{4}:)", "", text.strip().lower())


def _read(file: Path, shape: Any, absent: T) -> T:
    if not os.path.lexists(file):
        return absent
    if not os.path.isfile(file):
        raise UsageError(f"{file} is not a file")
    try:
        document: T = msgspec.json.decode(files.read_text(file, "the recording"), type=shape)
    except msgspec.DecodeError as error:
        raise UsageError(f"{file} is not a valid recording: {error}") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply") from None
    return document


def _convert(document: object, shape: type[T], where: object) -> T:
    try:
        return msgspec.convert(document, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where} is not a valid recording: {error}") from None
