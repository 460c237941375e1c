"""The backends, by name. Other packages add theirs through the entry-point group `xferbench.backends`."""

import functools
import importlib
from typing import TYPE_CHECKING

from xferbench.errors import UsageError, unknown_choice

if TYPE_CHECKING:
    from xferbench.backends.contract import Backend, Route

BUILT_IN = {
    "shm": "xferbench.backends.shm:Shm",
    "cuda-ipc": "xferbench.backends.cuda_ipc:CudaIpc",
    "torch": "xferbench.backends.torch_dist:TorchDist",
    "torch-copy": "xferbench.backends.torch_copy:TorchCopy",
    "cma": "xferbench.backends.cma:Cma",
    "tcp": "xferbench.backends.tcp:Tcp",
    "nixl": "xferbench.backends.nixl:Nixl",
    "file": "xferbench.backends.file:File",
    "null": "xferbench.backends.null:Null",
}

AUTO = "auto"
AUTO_ORDER = ("shm", "cuda-ipc", "cma", "nixl", "tcp")
"""What `auto` tries, best first."""

_FILE_OPTIONS = ("filepath", "num_files", "filenames", "overwrite_files", "storage_enable_direct", "storage_sync")
OPTION_OWNERS = {
    "data_port": "tcp",
    **dict.fromkeys(("nixl_backend", "backend_param", "enable_pt"), "nixl"),
    **dict.fromkeys(_FILE_OPTIONS, "file"),
}
"""The options that one built-in backend alone reads."""


def auto_order(route: "Route") -> list[str]:
    """Without RDMA, NIXL would only be a slower TCP."""
    has_rdma = route.initiator.host.rdma_devices and route.target.host.rdma_devices
    return [name for name in AUTO_ORDER if name != "nixl" or has_rdma]


@functools.cache
def _plugins() -> dict[str, str]:
    from importlib import metadata

    return {canonical(entry.name): entry.value for entry in metadata.entry_points(group=__name__)}


def canonical(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def names() -> list[str]:
    return list(BUILT_IN | _plugins())


@functools.cache
def get(name: str) -> "Backend":
    place = BUILT_IN.get(name) or _plugins().get(name)
    if place is None:
        raise unknown_choice("backend", name, [AUTO, *names()])
    module, _, attribute = place.partition(":")
    try:
        backend: Backend = getattr(importlib.import_module(module), attribute)()
    except Exception as error:
        raise UsageError(f"backend {name!r} is installed but does not load: {type(error).__name__}: {error}") from error
    backend.name = name
    return backend
