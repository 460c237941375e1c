"""Wraps a NIXL agent that has one plugin loaded and one region registered."""

import contextlib
import ctypes
import os
from collections.abc import Iterable
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass

from xferbench import settings
from xferbench.backends.contract import Setup
from xferbench.backends.support import environment, nixl_devices, nixl_library
from xferbench.backends.support.data_address import default_rdma_ports, devices_for
from xferbench.backends.support.nixl_library import call, function
from xferbench.errors import Unavailable
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion
from xferbench.resources import Resource
from xferbench.settings import Settings, setting

MEMORY_TYPES = ("dram", "vram", "block", "object", "file")  # in NIXL's order
_IDLE_WAKE_US = 10_000  # a sleeping progress thread also wakes for every event
_free = ctypes.CDLL(None).free


@dataclass(frozen=True, kw_only=True)
class NixlOptions(Settings):
    help_title = "NIXL"

    nixl_backend: str = setting("auto", settings.text, "NAME", "nixl: the plugin; auto is UCX, or LIBFABRIC on EFA.")
    backend_param: tuple[str, ...] = setting(
        (), settings.key_values, "KEY=VALUE", "nixl: a parameter for the plugin; may be repeated."
    )
    enable_pt: bool = setting(False, settings.flag, "", "nixl: run NIXL's progress thread.")
    prepared_xfer: bool = setting(
        False, settings.flag, "", "nixl: make requests from prepared lists, in which NIXL merges neighbouring blocks."
    )


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("has_progress_thread", c_bool),
        ("listens", c_bool),
        ("listen_port", c_int),
        ("locking", c_int),
        ("workers", c_uint),
        ("progress_delay_us", c_uint64),
        ("listen_delay_us", c_uint64),
        ("has_telemetry", c_bool),
        ("spare", ctypes.c_char * 128),  # a later NIXL finds zeros in the fields that it has added
    )


def _create(name: str, configuration: _Configuration) -> c_void_p:
    handle = c_void_p()
    call("starting a NIXL agent", "create_configured_agent", name.encode(), byref(configuration), byref(handle))
    return handle


def load_plugin(plugin: str, setup: Setup) -> set[str]:
    """Loads a NIXL plugin, and returns the types of memory that it can move."""
    named = [name for name in devices_for(setup) if name != "all"]
    nixl_library.preload_system_verbs(named or [port.name for port in default_rdma_ports(setup)])
    if setup.seg == "vram":
        nixl_library.require_matching_cuda()
    types, defaults, count, found = c_void_p(), c_void_p(), c_size_t(), set[str]()
    with environment.defaults(nixl_library.variables()), contextlib.ExitStack() as cleanup:
        cleanup.callback(function("destroy_agent"), agent := _create("xb-probe", _Configuration()))
        if function("get_plugin_params")(agent, plugin.encode(), byref(types), byref(defaults)):
            raise nixl_library.why_not_loaded(plugin)
        cleanup.callback(function("destroy_mem_list"), types)
        cleanup.callback(function("destroy_params"), defaults)
        function("mem_list_size")(types, byref(count))
        for index in range(count.value):
            function("mem_list_get")(types, index, byref(number := c_int()))
            found.update(MEMORY_TYPES[number.value : number.value + 1])
    if setup.seg in ("dram", "vram") and setup.seg not in found:
        raise Unavailable(f"NIXL's {plugin} plugin does not move {setup.seg.upper()}", "choose another --nixl-backend")
    return found


def parameters_of(setup: Setup) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in setup.options.part(NixlOptions).backend_param)


class Agent(Resource):
    """A NIXL agent with `region` registered. Only one thread may use it at a time."""

    def __init__(self, region: Region, setup: Setup, plugin: str) -> None:
        super().__init__()
        self.name = f"xb-{os.urandom(8).hex()}"
        self.plugin, self.region = plugin, region
        self.device = region.device if region.seg == "vram" else 0
        self.transfer_cleanups: set[contextlib.ExitStack] = set()  # These run before the agent is destroyed.
        self.enter_thread()
        with self.closing_on_error():
            self._start(setup)
            whole = (region.address, region.size_bytes, self.device, "")
            self.registration = self.register(region.seg, [whole], self.cleanup)

    def _start(self, setup: Setup) -> None:
        doing, spins = f"starting NIXL's {self.plugin} plugin", setup.options.part(NixlOptions).enable_pt
        parameters, variables = parameters_of(setup), {}
        if self.plugin != "UCX" and (devices := devices_for(setup)):
            parameters.setdefault("device_list", ", ".join(devices))
        if self.plugin == "UCX" and not parameters.get("device_list"):
            variables = nixl_devices.ucx_variables(setup)
        elif self.plugin == "LIBFABRIC":
            variables = nixl_devices.libfabric_variables(setup)
        # Without RDMA the target has to serve each transfer, so it always has the thread; the option makes it spin.
        configuration = _Configuration(
            has_progress_thread=spins or setup.role == "target", progress_delay_us=0 if spins else _IDLE_WAKE_US
        )
        with (
            environment.defaults(nixl_library.variables()),
            environment.overrides(variables),
            contextlib.ExitStack() as cleanup,
        ):
            self.handle = _create(self.name, configuration)
            self.cleanup.callback(function("destroy_agent"), self.handle)
            call(doing, "create_params", byref(table := c_void_p()))
            cleanup.callback(function("destroy_params"), table)
            for key, value in parameters.items():
                call(doing, "params_add", table, os.fsencode(key), os.fsencode(value))
            call(doing, "create_backend", self.handle, self.plugin.encode(), table, byref(backend := c_void_p()))
            function("destroy_backend")(backend)  # only the handle: the agent keeps the plugin

    def register(self, kind: str, parts: Iterable[tuple[int, int, int, str]], until: contextlib.ExitStack) -> c_void_p:
        """Registers (address, bytes, device, name) parts until `until` closes, and returns NIXL's descriptor list."""
        doing = f"registering {kind.upper()} with NIXL"
        call(doing, "create_reg_dlist", MEMORY_TYPES.index(kind), byref(listed := c_void_p()))
        until.callback(function("destroy_reg_dlist"), listed)
        for address, size_bytes, device, name in parts:
            call(doing, "reg_dlist_add_desc", listed, address, size_bytes, device, name.encode(), len(name.encode()))
        call(doing, "register_mem", self.handle, listed, None)
        if until is not self.cleanup:  # destroying the agent deregisters too, after its progress thread stops
            until.callback(function("deregister_mem"), self.handle, listed, None)
        return listed

    def metadata(self) -> bytes:
        data, size_bytes = c_void_p(), c_size_t()
        call("describing the target's NIXL agent", "get_local_md", self.handle, byref(data), byref(size_bytes))
        described = ctypes.string_at(data, size_bytes.value)
        _free(data)
        return described

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Loads the peer agent's metadata, and returns that agent's name."""
        doing, name = "connecting to the target's NIXL agent", c_char_p()
        call(doing, "load_remote_md", self.handle, metadata, len(metadata), byref(name))
        found = name.value or b""
        _free(name)
        return found

    def enter_thread(self) -> None:
        if isinstance(self.region, VramRegion):
            self.region.gpu.activate()

    def reregister(self) -> None:
        """Deregisters the region and registers it again. Earlier requests must not be posted afterwards."""
        for step in ("deregister_mem", "register_mem"):
            call(f"registering {self.region.seg.upper()} with NIXL anew", step, self.handle, self.registration, None)

    def close(self) -> None:
        self.enter_thread()
        while self.transfer_cleanups:
            self.transfer_cleanups.pop().close()
        self.cleanup.close()
