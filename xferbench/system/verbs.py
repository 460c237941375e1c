"""Whether this process could use an RDMA device, beyond what the device says of itself."""

import ctypes
import functools
import os
from pathlib import Path

from xferbench.system.limits import read_text

DEVICE_FILES = Path("/dev/infiniband")


def can_open(device: str, sysfs: Path) -> bool:
    """Only opening shows what a container's device rules allow."""
    for folder in sysfs.glob("class/infiniband_verbs/uverbs*"):
        if read_text(folder / "ibdev") == device:
            try:
                os.close(os.open(DEVICE_FILES / folder.name, os.O_RDWR))
            except OSError:
                return False
            return True
    return False


def devices_with_provider() -> set[str]:
    """Those that the system's libibverbs has a user-space driver for."""
    if not (library := _library()) or not (
        devices := library.ibv_get_device_list(ctypes.byref(count := ctypes.c_int()))
    ):
        return set()
    names = {library.ibv_get_device_name(ctypes.c_void_p(each)).decode() for each in devices[: count.value]}
    library.ibv_free_device_list(devices)
    return names


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return None
    library.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    library.ibv_get_device_name.restype = ctypes.c_char_p
    return library
