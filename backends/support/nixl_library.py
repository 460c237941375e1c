"""Finds and loads NIXL's C API, from its makers' wheel or from a build of the user's own, and says which it is."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from importlib import metadata
from pathlib import Path
from typing import Any

from xferbench.backends.support import environment, ucx_log
from xferbench.errors import RunError, Unavailable, suggestion
from xferbench.gpu import driver
from xferbench.system import ports

LIBRARY_VARIABLE = "XFERBENCH_NIXL_LIBRARY"
# Amazon's code would otherwise look for a cloud metadata server, and try a dead store for half a minute.
AWS_VARIABLES = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_RETRY_MODE": "standard", "AWS_MAX_ATTEMPTS": "2"}
_WHEELS = {13: "nixl_cu13", 12: "nixl_cu12"}  # by CUDA's major version
_NUMBER_ARGUMENTS = {  # The argument types of the functions that take integers. The rest take only pointers.
    "create_reg_dlist": (c_int, c_void_p),
    "reg_dlist_add_desc": (c_void_p, c_size_t, c_size_t, c_uint64, c_char_p, c_size_t),
    "load_remote_md": (c_void_p, c_char_p, c_size_t, c_void_p),
    "mem_list_get": (c_void_p, c_size_t, c_void_p),
}
_SOURCES = {
    "libcufile": "NVIDIA's cuFile (conda-forge: libcufile)",
    "libcuobjclient": "NVIDIA's cuObject client (conda-forge: libcuobjclient)",
    "libfabric": "libfabric 1.21 or later (conda-forge: libfabric1)",
}


def _driver_cuda() -> int | None:
    if driver.unavailable_reason() or driver.vendor_info().runtime != "CUDA":
        return None
    return driver.vendor().version()[0]


def find_package() -> str:
    """Returns the newest installed NIXL wheel that the driver can run, or else any, which is enough for DRAM."""
    cuda = _driver_cuda() or max(_WHEELS)
    wanted = sorted(_WHEELS, key=lambda major: major > cuda)
    for major in wanted:
        if importlib.util.find_spec(_WHEELS[major]) is not None:
            return _WHEELS[major]
    raise Unavailable("NIXL is not installed", f"pip install nixl-cu{wanted[0]} on both sides")


def find_library() -> Path:
    if chosen := os.environ.get(LIBRARY_VARIABLE):
        if not os.path.isfile(chosen):
            raise Unavailable(f"{LIBRARY_VARIABLE} names {chosen}, which is not a file", "give libnixl_capi.so's path")
        return Path(chosen).absolute()
    spec = importlib.util.find_spec(package := find_package())
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent.parent / f".{package}.mesonpy.libs/libnixl_capi.so"


def require_matching_cuda() -> None:
    """Raises Unavailable if the NIXL wheel's CUDA version does not suit these GPUs. A custom build is not checked."""
    if os.environ.get(LIBRARY_VARIABLE):
        return
    cuda, needed = _driver_cuda(), int(find_package()[-2:])
    if cuda is None and not driver.unavailable_reason():
        raise Unavailable(
            f"this NIXL is built for CUDA {needed}, and these GPUs run {driver.vendor_info().runtime}",
            f"use {driver.vendor_info().ipc_backend}, or name a build of your own in {LIBRARY_VARIABLE}",
        )
    if cuda and cuda < needed:
        raise Unavailable(
            f"this NIXL is built for CUDA {needed}, and the driver goes up to {driver.runtime_version()}",
            "pip install nixl-cu12" if cuda == 12 else "update the driver",
        )


def variables() -> dict[str, str]:
    return AWS_VARIABLES | ucx_log.of_this_process().variables()


def preload_system_verbs(devices: Sequence[str]) -> None:
    """Loads the system's libibverbs, since the wheel's supports only mlx5. Call it before UCX loads.

    It does nothing where mlx5 is used, since a provider must match the version of its libibverbs.
    """
    present = sorted(ports.SYSFS.glob("class/infiniband/*"))
    used = [path for path in present if path.name in {name.partition(":")[0] for name in devices}] or present
    if used and not any((path / "device/driver").resolve().name.startswith("mlx5") for path in used):
        with contextlib.suppress(OSError):
            ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)


@functools.cache
def _library() -> ctypes.CDLL:
    # The wheel has its own libnl, and its EFA module pulls in the system's too. Loaded second, that one binds to the
    # wheel's symbols, and the process crashes at exit.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200")
    try:
        with environment.defaults(variables()):
            return ctypes.CDLL(str(find_library()))
    except OSError as error:
        raise Unavailable(f"NIXL's C API does not load: {error}", "install NIXL 1.4 or later") from None


@functools.cache
def function(name: str) -> Any:
    """Returns the C function `nixl_capi_<name>`, which returns 0 on success."""
    try:
        bound: Any = _library()[f"nixl_capi_{name}"]
    except AttributeError:
        raise Unavailable(f"this NIXL lacks nixl_capi_{name}", "install NIXL 1.4 or later") from None
    bound.argtypes = _NUMBER_ARGUMENTS.get(name)
    return bound


def failure(doing: str, *causes: str) -> RunError:
    """Builds the error for a failed call from `causes` and UCX's log, since NIXL's C API gives no cause."""
    known = [*causes, *ucx_log.of_this_process().take_warnings()[-2:]]
    return RunError(f"{doing} failed: {'; '.join(known) or 'see what NIXL wrote to standard error'}")


def call(doing: str, name: str, *arguments: Any) -> None:
    if function(name)(*arguments):
        raise failure(doing)


def _plugin_file(plugin: str) -> Path:
    return Path(os.environ.get("NIXL_PLUGIN_DIR") or find_library().parent / "plugins", f"libplugin_{plugin}.so")


def why_not_loaded(plugin: str) -> Unavailable:
    """Returns an error that says why a plugin did not load, since NIXL says only that it was not found."""
    file = _plugin_file(plugin)
    if not file.is_file():
        plugins = sorted(path.stem.removeprefix("libplugin_") for path in file.parent.glob("libplugin_*.so"))
        return Unavailable(
            f"NIXL has no plugin {plugin!r}{suggestion(plugin, plugins)}",
            f"this build has {', '.join(plugins)}" if plugins else "set NIXL_PLUGIN_DIR to the folder of its plugins",
        )
    folders = os.pathsep.join(filter(None, [str(find_library().parent), os.environ.get("LD_LIBRARY_PATH")]))
    linked = subprocess.run(["ldd", file], env=os.environ | {"LD_LIBRARY_PATH": folders}, capture_output=True)
    report = os.fsdecode(linked.stdout + linked.stderr)
    missing = re.findall(r"(\S+) => not found", report)
    missing += [f"a newer {name}" for name in re.findall(r"([^/\s]+): version \S+ not found", report)]
    if not (lacking := ", ".join(dict.fromkeys(missing))):
        return Unavailable(f"NIXL's {plugin} plugin does not load", "set NIXL_LOG_LEVEL=INFO to see why")
    sources = " and ".join(source for name, source in _SOURCES.items() if name in lacking) or "that"
    return Unavailable(
        f"NIXL's {plugin} plugin lacks {lacking}", f"install {sources}, and put its folder on LD_LIBRARY_PATH"
    )


@functools.cache
def versions(plugin: str) -> dict[str, str]:
    """Returns the versions of NIXL and a loaded plugin, with a digest that tells two builds of a version apart."""
    digest = hashlib.sha256()
    for path in [*map(Path, ucx_log.mapped_libraries("libnixl")), _plugin_file(plugin)]:
        with contextlib.suppress(FileNotFoundError):  # a plugin may be built in
            digest.update(path.read_bytes())
    package = None if os.environ.get(LIBRARY_VARIABLE) else find_package()
    found = {
        "nixl": metadata.version(package) if package else "own build",
        "nixl_build": f"{package or 'own'} {digest.hexdigest()[:12]}",
    }
    if plugin == "UCX":
        version = ctypes.CDLL(str(_plugin_file(plugin))).ucp_get_version_string
        version.restype = c_char_p
        found["ucx"] = version().decode()
    return found
