"""Opens RDMA devices through libibverbs and registers memory, and checks whether this process may use a device."""

import contextlib
import ctypes
import errno
import functools
import os
import resource
from collections.abc import Iterator
from ctypes import byref
from pathlib import Path
from typing import Any

from xferbench.errors import Unavailable
from xferbench.system import verbs_abi as abi
from xferbench.system.limits import read_text
from xferbench.units import format_size

DEVICE_FILES = Path("/dev/infiniband")

INSTALL_REMEDY = "install rdma-core 34 or later (on Debian and Ubuntu, libibverbs1 and ibverbs-providers)"
_MAX_GIDS = 1024  # the kernel takes a table of under 64 KiB


def can_open(device: str, sysfs: Path) -> bool:
    """Returns whether the device's uverbs file opens, which is the only test of a container's device rules."""
    for folder in sysfs.glob("class/infiniband_verbs/uverbs*"):
        if read_text(folder / "ibdev") == device:
            with contextlib.suppress(OSError):
                os.close(os.open(DEVICE_FILES / folder.name, os.O_RDWR))
                return True
    return False


def devices_with_provider() -> set[str]:
    """Returns the names of the RDMA devices for which libibverbs has a user-space driver."""
    with contextlib.suppress(Unavailable), _listed_devices() as devices:
        return set(devices)
    return set()


@functools.cache
def function(name: str) -> Any:
    """Returns a function of libibverbs. Raises Unavailable if the library is missing or too old."""
    try:
        bound = ctypes.CDLL("libibverbs.so.1", use_errno=True)[name]
    except (OSError, AttributeError) as error:
        raise Unavailable(f"libibverbs does not load: {error}", INSTALL_REMEDY) from None
    bound.restype, *arguments = abi.FUNCTIONS[name]
    bound.argtypes = arguments
    return bound


@contextlib.contextmanager
def _listed_devices() -> Iterator[dict[str, int]]:
    count = ctypes.c_int()
    devices = function("ibv_get_device_list")(byref(count))
    try:
        yield {function("ibv_get_device_name")(device).decode(): device for device in devices[: count.value]}
    finally:
        if devices:
            function("ibv_free_device_list")(devices)


class RdmaDevice:
    """An open RDMA device with a protection domain of its own, so that its peers reach only what it registers."""

    def __init__(self, name: str, cleanup: contextlib.ExitStack) -> None:
        self.name, self._cleanup = name, cleanup
        with _listed_devices() as devices:
            if name not in devices:
                raise Unavailable(f"libibverbs has no provider for {name}", INSTALL_REMEDY)
            self.context = self.create("open", "ibv_open_device", "ibv_close_device", devices[name])
        self.domain = self.create("make a protection domain", "ibv_alloc_pd", "ibv_dealloc_pd", self.context)
        self.limits = abi.IbvDeviceAttr()
        self.call("report its limits", "ibv_query_device", self.context, byref(self.limits))

    def create(
        self, doing: str, make: str, destroy: str, *arguments: Any, cleanup: contextlib.ExitStack | None = None
    ) -> int:
        """Returns the object that the function `make` creates. `cleanup`, or else the device's own, destroys it."""
        made: int | None = function(make)(*arguments)
        if not made:
            raise self._refusal(doing, ctypes.get_errno())
        (cleanup or self._cleanup).callback(function(destroy), made)
        return made

    def call(self, doing: str, name: str, *arguments: Any, remedy: str = "") -> None:
        if code := function(name)(*arguments):
            raise self._refusal(doing, code, remedy)

    def _refusal(self, doing: str, code: int, remedy: str = "") -> Unavailable:
        locked_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if code in (errno.ENOMEM, errno.EPERM) and locked_bytes != resource.RLIM_INFINITY:
            remedy = (
                f"`ulimit -l` allows {format_size(locked_bytes, exact=False)} of locked memory: "
                "set it to unlimited (in Docker, --ulimit memlock=-1)"
            )
        return Unavailable(f"{self.name} could not {doing}: {os.strerror(code)}", remedy)

    def port(self, number: int) -> abi.IbvPortAttr:
        attributes = abi.IbvPortAttr()
        self.call(f"describe port {number}", "ibv_query_port", self.context, number, byref(attributes))
        return attributes

    def gids(self, port_number: int) -> list[abi.IbvGidEntry]:
        table, entry_bytes = (abi.IbvGidEntry * _MAX_GIDS)(), ctypes.sizeof(abi.IbvGidEntry)
        if (count := function("_ibv_query_gid_table")(self.context, table, _MAX_GIDS, 0, entry_bytes)) < 0:
            raise self._refusal("list its GIDs", -count)
        return [entry for entry in table[:count] if entry.port_num == port_number]

    def register(
        self, address: int, size_bytes: int, access: int, cleanup: contextlib.ExitStack, dma_buf: int | None = None
    ) -> abi.IbvMr:
        """Registers memory by its address, or through the dma-buf that holds it, until `cleanup` closes."""
        access |= abi.IBV_ACCESS_LOCAL_WRITE | abi.IBV_ACCESS_RELAXED_ORDERING  # a device without the latter ignores it
        if dma_buf is None:
            make, arguments = "ibv_reg_mr_iova2", [address, size_bytes, address, access]
        else:
            make, arguments = "ibv_reg_dmabuf_mr", [0, size_bytes, address, dma_buf, access]
        doing = f"register {format_size(size_bytes, exact=False)}"
        made = self.create(doing, make, "ibv_dereg_mr", self.domain, *arguments, cleanup=cleanup)
        return abi.IbvMr.from_address(made)
