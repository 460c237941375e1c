"""The nvshmem backend: puts and gets on a stream, between the symmetric heaps of two processes."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent import futures
from ctypes import addressof, c_int, c_uint64, c_void_p

from xferbench import core
from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.support import environment
from xferbench.backends.support.data_address import named_address, single_data_address, socket_variables
from xferbench.core.transfer import NativeTransfer, Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.gpu.transfer_builder import GpuCopy
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion
from xferbench.threads import in_background
from xferbench.traits import Traits

_INITIATOR_PE, _TARGET_PE, _PES = 0, 1, 2
_WITH_UNIQUE_ID = 1 << 3
_INITIALIZED = 2  # Lower states are "not initialized" and "bootstrapped", and higher ones tell how a GPU is shared.
_ID_BYTES, _ATTRIBUTE_BYTES = 128, 144
_ATTRIBUTE_STRUCTS = {0: 144, 16: 128, 24: 24}  # The offset and size of nvshmemx_init_attr_t and the two within it.
_VERSION_1 = 1 << 16  # A struct starts with an int that holds this plus its size.
_WAIT_S = 0.1

_guarded_call = core.function("xb_nvshmem_call", c_int, [c_void_p] * 3)
_in_use = threading.Lock()  # It is held from joining until both sides have left, which after a failure is never.


class _NvshmemContext(ctypes.Structure):
    _fields_ = (("copy", GpuCopy), ("move", c_void_p), ("quiet", c_void_p))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path)
    except RuntimeError:
        raise Unavailable("NVSHMEM is not installed", "install torch's CUDA build, or nvidia-nvshmem-cu13") from None


def _function(name: str) -> c_void_p:
    return ctypes.cast(_library()[name], c_void_p)


def _call(name: str, *arguments: int) -> int:
    """Calls NVSHMEM and returns the result. Raises RunError where the library would end the process."""
    result = c_uint64()
    if _guarded_call(_function(name), (c_uint64 * 4)(*arguments), ctypes.byref(result)) == core.FAILED:
        raise RunError(f"{name}: {core.last_error()}")
    return result.value


def _call_for_status(name: str, *arguments: int) -> None:
    if status := c_int(_call(name, *arguments)).value:
        raise RunError(f"{name} failed with status {status}; NVSHMEM_DEBUG=INFO shows more")


def _has_ended(step: futures.Future[None]) -> bool:
    """Waits briefly for a collective step, which never ends if the peer is lost. Raises its error if it failed."""
    if is_done := bool(futures.wait([step], _WAIT_S).done):
        step.result()
    return is_done


def _variables(setup: Setup, heap_bytes: int) -> dict[str, str]:
    """Returns NVSHMEM's variables. Those already set are kept, but --data-address or --device-list sets the socket."""
    defaults = {
        "NVSHMEM_SYMMETRIC_SIZE": str(heap_bytes),
        "NVSHMEM_DISABLE_NCCL": "1",  # Only collectives use NCCL, which would listen on an interface of its choice.
        "NVSHMEM_DISABLE_NVLS": "1",
        "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",  # That thread would spin, and only serves calls from kernels.
    }
    if setup.local_address == setup.peer_address:
        defaults["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if (named := named_address(setup)) or not os.environ.get("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"):
        variables |= socket_variables(single_data_address(setup, named), "NVSHMEM", "NVSHMEM_BOOTSTRAP_UID_SOCK")
    return variables


class _ProcessingElement:
    """This process's part in an NVSHMEM job of two. Both sides must call `join` at the same time, and `leave` too."""

    def __init__(self, region: Region, setup: Setup, cleanup: contextlib.ExitStack) -> None:
        assert isinstance(region, VramRegion)
        self.region = region
        variables = _variables(setup, region.size_bytes)
        if _library().nvshmemx_init_status() or not _in_use.acquire(blocking=False):
            raise Unavailable(
                "NVSHMEM joins a process to one peer, and this one has a peer or has lost it",
                "use one device on each side, and a new process after a failed run",
            )
        cleanup.enter_context(environment.overrides(variables, is_exclusive=False))  # read while awaiting the peer

    def join(self, number: int, unique_id: bytes) -> None:
        self.region.gpu.activate()
        identity = (ctypes.c_char * _ID_BYTES).from_buffer_copy(unique_id)
        attributes = ctypes.create_string_buffer(_ATTRIBUTE_BYTES)
        for offset, size_bytes in _ATTRIBUTE_STRUCTS.items():
            c_int.from_buffer(attributes, offset).value = _VERSION_1 + size_bytes
        _call_for_status("nvshmemx_set_attr_uniqueid_args", number, _PES, addressof(identity), addressof(attributes))
        _call_for_status("nvshmemx_hostlib_init_attr", _WITH_UNIQUE_ID, addressof(attributes))
        if _library().nvshmemx_init_status() < _INITIALIZED:
            raise RunError("NVSHMEM found its peer but could not use the GPU; NVSHMEM_DEBUG=INFO shows more")
        self.region.address = _call("nvshmem_malloc", self.region.size_bytes)
        if not self.region.address:
            raise RunError("NVSHMEM's symmetric heap has no room for the region; lower --total-buffer-size")

    def leave(self) -> None:
        self.region.gpu.activate()
        _call("nvshmem_free", self.region.address)
        _call("nvshmemx_hostlib_finalize")
        _in_use.release()


class _NvshmemExposure(Exposure):
    def __init__(self, region: Region, setup: Setup) -> None:
        super().__init__({})
        self._element = _ProcessingElement(region, setup, self.cleanup)
        identity = ctypes.create_string_buffer(_ID_BYTES)
        c_int.from_buffer(identity).value = _VERSION_1 + _ID_BYTES
        _call_for_status("nvshmemx_get_uniqueid", addressof(identity))
        self.offer["id"] = identity.raw.hex()
        self._joining = in_background(lambda: self._element.join(_TARGET_PE, identity.raw))
        self._leaving: futures.Future[None] | None = None

    def accept(self, request: Offer) -> Offer:
        """Says whether this side has joined, or on request starts to leave and says whether it has left."""
        has_joined = _has_ended(self._joining)
        if not (has_joined and request.get("leave")):
            return {"done": has_joined}
        self._leaving = self._leaving or in_background(self._element.leave)
        return {"done": _has_ended(self._leaving)}


class _NvshmemLink(Link):
    def __init__(self, region: Region, unique_id: bytes, setup: Setup) -> None:
        super().__init__()
        self._element, self._unique_id = _ProcessingElement(region, setup, self.cleanup), unique_id
        self._is_mapped = False

    def join(self, ask_target: Callable[[Offer], Offer]) -> None:
        def together(work: Callable[[], None], request: Offer) -> None:
            ask_target(request)  # A target that is lost already ends the step before it blocks a thread.
            step = in_background(work)
            while not all([_has_ended(step), ask_target(request).get("done")]):
                pass

        together(lambda: self._element.join(_INITIATOR_PE, self._unique_id), {})
        self.cleanup.callback(together, self._element.leave, {"leave": True})
        self._is_mapped = bool(_call("nvshmem_ptr", self._element.region.address, _TARGET_PE))

    def prepare(self, job: Job) -> Transfer:
        region, verb = self._element.region, "put" if job.op == "write" else "get"
        gpu = region.gpu
        with contextlib.ExitStack() as cleanup:
            copy = GpuCopy.on(gpu, job.depth, cleanup)
            # A symmetric address names the peer's memory by the same place in our own heap.
            copy.source, copy.destination = job.blocks.source_and_destination(job.op, region, region)
            calls = _function(f"nvshmemx_{verb}mem_on_stream"), _function("nvshmemx_quiet_on_stream")
            path = f"{verb} on a stream, {'mapped heap' if self._is_mapped else 'remote transport'}"
            transfer = NativeTransfer(
                path, _NvshmemContext(copy, *calls), "xb_nvshmem_post", "xb_gpu_poll", gpu.activate
            )
            transfer.traits = Traits(over_gpu_ipc=self._is_mapped, over_rdma=not self._is_mapped)
            transfer.cleanup.push(cleanup.pop_all())
        return transfer


class Nvshmem(Backend):
    def probe(self, route: Route) -> None:
        if not all(end.gpu and end.gpu.vendor == "nvidia" for end in (route.initiator, route.target)):
            raise Unavailable(
                "nvshmem needs the VRAM of an NVIDIA GPU on both sides",
                "use --initiator-seg-type vram --target-seg-type vram",
            )

    def load(self, setup: Setup) -> dict[str, str]:
        parts = c_int(), c_int(), c_int()
        _library().nvshmemx_vendor_get_version_info(*map(ctypes.byref, parts))
        return {"nvshmem": ".".join(str(part.value) for part in parts)}

    def allocate(self, setup: Setup, size_bytes: int) -> Region:
        return VramRegion(0, size_bytes, setup.device)  # Allocating is collective, so `join` sets the address.

    def expose(self, region: Region, setup: Setup) -> Exposure:
        return _NvshmemExposure(region, setup)

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        return _NvshmemLink(region, bytes.fromhex(offer["id"]), setup)
