"""Finds GPUs that are in the machine and cannot be used, and the errors that the kernel has logged for each GPU."""

import contextlib
import os
import re
import time
from pathlib import Path

from xferbench.gpu import driver
from xferbench.system import pcie
from xferbench.system.facts import UnusableGpu
from xferbench.system.limits import read_text

KERNEL_LOG = Path("/dev/kmsg")
_RECENT_S = 4 * 3600  # how far back Azure's health check looks for Xids
_RECORD_BYTES = 8192
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-f:]+)[^)]*\): (\d+)")

_NVIDIA, _AMD = "0x10de", "0x1002"
_DISPLAY, _NVSWITCH = "0x0300", "0x0680"  # PCI classes
_COMPUTE_CLASSES = ("0x0302", "0x1200")
_DRIVERS = ("nvidia", "amdgpu")
_NO_ANSWER = b"\xff\xff"  # what a read of a device's configuration gives once it has left the bus

# These errors of cuInit and hipInit mean that there are GPUs. Others mean that there are none, or that all are hidden.
_SEE_THE_LOG = "look for the driver's lines in `dmesg`, and reload the driver or reboot"
_START_ERRORS = {
    214: ("a GPU has an uncorrectable ECC error", "reset the GPU, and have it replaced if the error returns"),
    802: ("the NVLink fabric is not ready", "on the host, start nvidia-fabricmanager of the driver's version"),
    803: ("the driver's library and its kernel module differ in version", "reboot, or install the matching library"),
    804: ("these GPUs do not support the cuda-compat library", "remove cuda-compat, or update the host's driver"),
    999: ("the driver cannot start", f"check that /dev/nvidia-uvm exists; {_SEE_THE_LOG}"),
}


def unusable_gpus() -> list[UnusableGpu]:
    """Returns the GPUs that no program can use. That excludes those that a container hides or a guest owns."""
    usable = {gpu.pci_address for gpu in driver.devices()}
    cards = [card for card in _devices(_NVIDIA, _AMD) if _class_of(card) in (_DISPLAY, *_COMPUTE_CLASSES)]
    driven = [card for card in cards if _driver_of(card) in _DRIVERS]
    models = {read_text(card / "device") for card in driven}
    unusable = {}
    if (error := driver.start_error()) and error.status in _START_ERRORS:
        cause, remedy = _START_ERRORS[error.status]
        own_driver = _DRIVERS[driver.vendor_info().vendor == "amd"]
        for address in [card.name for card in driven if _driver_of(card) == own_driver] or [""]:
            unusable[address] = (f"{cause} ({error})", remedy)
    for card in cards:
        if card.name in usable:
            continue
        if card in driven and _has_left_the_bus(card):
            unusable[card.name] = ("it has fallen off the PCI bus", "power-cycle the host, and reseat the card")
        elif not _driver_of(card) and read_text(card / "device") in models:
            unusable[card.name] = ("it is on the PCI bus, but the driver of its like does not have it", _SEE_THE_LOG)
        elif not _driver_of(card) and not driven and _class_of(card) in _COMPUTE_CLASSES:
            unusable[card.name] = ("it is on the PCI bus, but has no driver", "install and load the GPU's driver")
    return [
        UnusableGpu(pci_address=address, cause=cause, remedy=remedy) for address, (cause, remedy) in unusable.items()
    ]


def count_nvswitches() -> int:
    return sum(_class_of(device) == _NVSWITCH for device in _devices(_NVIDIA))


def _devices(*vendors: str) -> list[Path]:
    """Returns the vendors' physical PCI functions. An idle virtual function has no driver, and is no fault."""
    folders = sorted(pcie.DEVICES.glob("*"))
    return [path for path in folders if read_text(path / "vendor") in vendors and not (path / "physfn").exists()]


def _class_of(device: Path) -> str:
    return read_text(device / "class")[:6]


def _driver_of(device: Path) -> str | None:
    return (device / "driver").readlink().name if (device / "driver").is_symlink() else None


def _has_left_the_bus(device: Path) -> bool:
    with contextlib.suppress(OSError), (device / "config").open("rb") as config:
        return config.read(2) == _NO_ANSWER and read_text(device / "power/runtime_status") != "suspended"
    return False


def logged_xids(pci_address: str) -> list[int] | None:
    """Returns the GPU's Xids of the last four hours, or None if the kernel's log is hidden from this process."""
    try:
        log = _read_kernel_log()
    except OSError:
        return None
    since_us, xids = 1e6 * (time.monotonic() - _RECENT_S), set()
    for time_us, text in re.findall(r"(?m)^\d+,\d+,(\d+),[^;]*;(.*Xid.*)$", log):
        if int(time_us) >= since_us and (match := _XID.search(text)) and pci_address.startswith(match[1]):
            xids.add(int(match[2]))
    return sorted(xids) if log else None


def _read_kernel_log() -> str:
    descriptor, records = os.open(KERNEL_LOG, os.O_RDONLY | os.O_NONBLOCK), []
    try:
        with contextlib.suppress(BlockingIOError):  # this marks the log's end
            while record := os.read(descriptor, _RECORD_BYTES):
                records.append(record)
    finally:
        os.close(descriptor)
    return b"".join(records).decode(errors="replace")
