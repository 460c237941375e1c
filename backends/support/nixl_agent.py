"""One NIXL agent with one region registered, through the raw bindings of the makers' wheel."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import ipaddress
import os
import socket
from collections.abc import Iterator
from typing import Any

from xferbench.backends.contract import Setup
from xferbench.backends.support import environment, ucx_log
from xferbench.backends.support.data_address import devices_for, single_data_address
from xferbench.errors import RunError, Unavailable, suggestion
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion
from xferbench.system import network

_PACKAGES = ("nixl_cu13", "nixl_cu12")
_STORAGE_KINDS = {"FILE_SEG", "OBJ_SEG", "BLK_SEG"}
_IDLE_WAKE_US = 10_000  # a sleeping progress thread also wakes for every event


def find_package() -> str:
    for package in _PACKAGES:
        if importlib.util.find_spec(package) is not None:
            return package
    raise Unavailable(
        "NIXL is not installed", "pip install nixl-cu13 (the nixl extra; nixl-cu12 for CUDA 12) on both sides"
    )


def _variables() -> dict[str, str]:
    # The wheel's object-store code would otherwise look for a cloud metadata server.
    return {"AWS_EC2_METADATA_DISABLED": "true", **ucx_log.of_this_process().variables()}


@functools.cache
def bindings() -> Any:
    # The wheel has its own libnl, and its EFA module pulls in the system's too. Loaded second, that one binds to the
    # wheel's symbols, and the process crashes at exit.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200")
    try:
        with environment.defaults(_variables()):
            return importlib.import_module(f"{find_package()}._bindings")
    except ImportError as error:
        raise Unavailable(f"NIXL does not load: {error}", "install the wheel for this CUDA version") from None


def failure(doing: str, error: BaseException) -> RunError:
    causes = [str(error), *ucx_log.of_this_process().take_complaints()[-2:]]
    return RunError(f"{doing} failed: {'; '.join(causes)}")


@contextlib.contextmanager
def failing_as(doing: str) -> Iterator[None]:
    """NIXL's exceptions share no base class."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise failure(doing, error) from None


def memory_type(seg: str) -> Any:
    return bindings().VRAM_SEG if seg == "vram" else bindings().DRAM_SEG


def _ucx_variables(setup: Setup) -> dict[str, str]:
    # NIXL's own device_list appends a port to every name, which only RDMA devices have.
    plain = {"all", *(name for _, name in socket.if_nameindex())}
    devices = [name if ":" in name or name in plain else f"{name}:1" for name in devices_for(setup)]
    address = single_data_address(setup)
    if not devices and ipaddress.ip_address(address).is_loopback:
        devices = ["lo"]
    elif not devices and setup.options.data_address:
        if (interface := network.interface_of(address)) is None:
            raise RunError(f"no interface of this host has --data-address {address}")
        devices = [interface]
    return {"UCX_NET_DEVICES": ",".join(devices)} if devices else {}


def _require_plugin(raw: Any, plugin: str, seg: str) -> None:
    if plugin not in (plugins := raw.getAvailPlugins()):
        raise Unavailable(
            f"NIXL has no plugin {plugin!r}{suggestion(plugin, plugins)}", f"this wheel has {', '.join(plugins)}"
        )
    kinds = set(raw.getPluginParams(plugin)[1])
    if f"{seg.upper()}_SEG" not in kinds or kinds & _STORAGE_KINDS:
        raise Unavailable(
            f"NIXL's {plugin} plugin does not move {seg.upper()} between processes",
            "use --nixl-backend UCX, or --backend file for storage",
        )


class Agent:
    """For one thread at a time. `raw` is NIXL's object: hold it no longer than this is open."""

    def __init__(self, region: Region, setup: Setup) -> None:
        nixl, options = bindings(), setup.options
        self.name = f"xb-{os.urandom(8).hex()}"
        self.plugin = options.nixl_backend.upper()
        self.region = region
        self.device = region.device if region.seg == "vram" else 0
        self._registration = nixl.nixlRegDList(
            memory_type(region.seg), [(region.address, region.size_bytes, self.device, "")]
        )
        config = nixl.nixlAgentConfig()
        config.useListenThread = False
        config.syncMode = nixl.NIXL_THREAD_SYNC_NONE
        # Without RDMA the target has to serve each transfer, so it always has the thread; the option makes it spin.
        config.useProgThread = options.enable_pt or setup.role == "target"
        config.pthrDelay = 0 if options.enable_pt else _IDLE_WAKE_US
        self.enter_thread()
        try:
            with failing_as(f"starting NIXL's {self.plugin} plugin"):
                self.raw: Any = self._start(config, setup)
            with failing_as(f"registering {region.seg.upper()} with NIXL"):
                self.raw.registerMem(self._registration)
        except BaseException:
            self.raw = None
            raise

    def _start(self, config: Any, setup: Setup) -> Any:
        parameters = dict(each.split("=", 1) for each in setup.options.backend_param)
        variables = _variables()
        if self.plugin != "UCX":
            if devices := devices_for(setup):
                parameters.setdefault("device_list", ", ".join(devices))
        elif "device_list" not in parameters:
            variables |= _ucx_variables(setup)
        with environment.defaults(variables):
            raw = bindings().nixlAgent(self.name, config)
            _require_plugin(raw, self.plugin, setup.seg)
            raw.createBackend(self.plugin, parameters)
        return raw

    def enter_thread(self) -> None:
        if isinstance(self.region, VramRegion):
            self.region.gpu.activate()

    def reregister(self) -> None:
        """Requests made before this must not be posted again."""
        with failing_as(f"registering {self.region.seg.upper()} with NIXL anew"):
            self.raw.deregisterMem(self._registration)
            self.raw.registerMem(self._registration)

    def close(self) -> None:
        """NIXL's destructor stops the progress thread, drops the peer and deregisters the region."""
        self.enter_thread()
        self.raw = None
