"""The mooncake backend: Mooncake's transfer engine over RDMA or TCP, through the calls that SGLang uses.

The two engines find each other directly, so there is no metadata server. All lanes share one engine on each side.
"""

import importlib
import os
from collections import deque
from importlib import metadata
from typing import Any

import numpy as np

from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.support import environment
from xferbench.backends.support.data_address import default_rdma_ports, devices_for, named_address, single_data_address
from xferbench.core.transfer import Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.memory.region import Region
from xferbench.resources import Resource
from xferbench.system import ports
from xferbench.system.address import Address
from xferbench.system.facts import Port
from xferbench.traits import Traits

_BUILDS = ("-cuda13", "", "-rocm", "-efa-cuda13", "-efa", "-efa-non-cuda", "-non-cuda")
_WHEELS = tuple(f"mooncake-transfer-engine{build}" for build in _BUILDS)
_MIN_VERSION = (0, 3, 13)  # Earlier versions complete a TCP write once it is sent, not delivered.
_MAX_QUEUED_BLOCKS = 65535  # The largest queue that Mooncake's TCP transport accepts.
_WAIT_IN_TIMEOUTS = 10  # Mooncake's timeout covers a whole transfer, and our watchdog sees a stall sooner.
_OTHER_TRANSPORTS = ("MC_USE_TENT", "MC_USE_TEV1", "MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK")


def _version() -> str:
    for wheel in _WHEELS:
        for found in metadata.distributions(name=wheel):
            if tuple(int(part) for part in found.version.split(".")[:3] if part.isdigit()) < _MIN_VERSION:
                raise Unavailable(f"Mooncake {found.version} is too old", f"pip install --upgrade {wheel}")
            return found.version
    raise Unavailable(
        "Mooncake is not installed",
        f"pip install {_WHEELS[-1]} (the mooncake extra; {_WHEELS[0]} for VRAM) on both sides",
    )


def _address(setup: Setup, rdma_ports: list[Port]) -> str:
    return single_data_address(setup, None if rdma_ports else named_address(setup))


def _process_variables(address: str) -> dict[str, str]:
    """Returns the variables that Mooncake reads once per process: on import or at the first engine, by build."""
    # Mooncake registers VRAM through dma-buf only when told that nvidia-peermem is absent.
    variables = {"MC_LOG_LEVEL": "ERROR", "WITH_NVIDIA_PEERMEM": str(int(ports.has_peermem()))}
    return variables | ({"MC_USE_IPV6": "1"} if ":" in address else {})


def _bindings(address: str) -> Any:
    try:
        with environment.defaults(_process_variables(address)):
            return importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise Unavailable(f"Mooncake does not load: {error}", "install libibverbs, libnuma and libcurl") from None


def _device_of(port: Port) -> str:
    return port.name.partition(":")[0]


def _rdma_ports(setup: Setup) -> list[Port]:
    """Returns the RDMA ports that this side will use. An empty list means that it uses TCP."""
    if "MC_FORCE_TCP" in os.environ:
        return []
    if not (names := set(devices_for(setup)) - {"all"}):
        return [port for port in default_rdma_ports(setup) if port.is_usable]
    present = [port for port in ports.describe_ports() if port.kind == "rdma"]
    named = [port for port in present if {port.name, _device_of(port)} & names]
    unknown = names - {port.name for port in named} - set(map(_device_of, named))
    if named and unknown:
        raise Unavailable(
            f"the {setup.role} has no RDMA device {', '.join(sorted(unknown))}", "name RDMA devices alone"
        )
    for port in named:
        if not any(other.is_usable for other in named if _device_of(other) == _device_of(port)):
            raise Unavailable(
                f"the {setup.role}'s {port.name} is unusable ({port.obstacle or port.state})", "see `xferbench doctor`"
            )
    return [port for port in named if port.is_usable]


class _MooncakeEngine(Resource):
    def __init__(self, region: Region, setup: Setup, rdma_ports: list[Port]) -> None:
        super().__init__()
        self.region, self._role = region, setup.role
        address = _address(setup, rdma_ports)
        variables = _process_variables(address) | {
            "MC_FORCE_HCA" if rdma_ports else "MC_FORCE_TCP": "1",  # otherwise it falls back silently
            "MC_DISABLE_HIP": "1",
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # else each block opens a connection
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": str(_MAX_QUEUED_BLOCKS),
            "MC_TRANSFER_TIMEOUT": str(int(_WAIT_IN_TIMEOUTS * setup.timeout_s)),
        }
        devices = ",".join(dict.fromkeys(map(_device_of, rdma_ports)))
        with environment.defaults(variables):
            self.raw: Any = _bindings(address).TransferEngine()
            failed = self.raw.initialize(str(Address(address, 1)), "P2PHANDSHAKE", _protocol(rdma_ports), devices)
        with self.closing_on_error():
            if failed:
                raise RunError(f"Mooncake does not start on {devices or address}; MC_LOG_LEVEL=INFO shows why")
            self.name = str(Address(address, self.raw.get_rpc_port()))
            self.register()

    def register(self) -> None:
        if self.raw.register_memory(self.region.address, self.region.size_bytes):
            raise RunError(
                f"Mooncake cannot register the {self._role}'s {self.region.seg.upper()}; RDMA needs "
                "`ulimit -l unlimited`, and for VRAM nvidia-peermem or DMA-BUF"
            )

    def close(self) -> None:
        """Drops the engine, whose destructor closes the ports and deregisters the region."""
        self.raw = None


def _protocol(rdma_ports: list[Port]) -> str:
    if any(port.driver == ports.EFA_DRIVER for port in rdma_ports):
        return "efa"  # Mooncake's "rdma" needs RC queue pairs, which EFA lacks
    return "rdma" if rdma_ports else "tcp"


class _BatchTransfer(Transfer):
    """Posts batches to Mooncake. One completes when the target's NIC or TCP engine has acknowledged every block."""

    def __init__(self, path: str, engine: _MooncakeEngine, offer: Offer, job: Job) -> None:
        super().__init__(path)
        self._engine, self._peer, self._is_sync = engine, offer["name"], job.depth == 1
        self._call = f"batch_transfer_{'sync' if self._is_sync else 'async'}_{job.op}"
        self._near = job.blocks.local + np.uint64(engine.region.address)
        self._far = job.blocks.remote + np.uint64(offer["address"])
        self._lengths = [job.blocks.block_bytes] * job.blocks.batch
        self._in_flight: deque[int] = deque()

    def post(self, slot: int) -> bool:
        call = getattr(self._engine.raw, self._call)
        answer = call(self._peer, self._near[slot].tolist(), self._far[slot].tolist(), self._lengths)
        has_failed = answer != 0 if self._is_sync else answer == 0  # a status, or else the batch's id
        if has_failed:
            raise self._failure()
        if not self._is_sync:
            self._in_flight.append(answer)
        return self._is_sync

    def poll(self) -> bool:
        # The wheel's only call that does not wait looks at a batch's first block alone.
        if self._engine.raw.get_batch_transfer_status([self._in_flight.popleft()]):
            raise self._failure()
        return True

    def _failure(self) -> RunError:
        return RunError(f"a Mooncake transfer with {self._peer} failed or timed out; MC_LOG_LEVEL=INFO shows why")


class _MooncakeLink(Link):
    def __init__(self, region: Region, offer: Offer, setup: Setup) -> None:
        super().__init__()
        self._offer, self._setup, self._ports = offer, setup, _rdma_ports(setup)
        if offer["protocol"] == "tcp" and not set(devices_for(setup)) - {"all"}:
            self._ports = []
        if (protocol := _protocol(self._ports)) != offer["protocol"]:
            raise Unavailable(
                f"Mooncake would use {protocol.upper()} here, and {offer['protocol'].upper()} on the target",
                "give both sides RDMA devices, or both an IP interface, with --device-list",
            )
        self._engine = self.owning(_MooncakeEngine(region, setup, self._ports))

    def prepare(self, job: Job) -> Transfer:
        names, setup = tuple(port.name for port in self._ports), self._setup
        if not names and job.blocks.batch * job.depth * setup.lanes > _MAX_QUEUED_BLOCKS:
            raise Unavailable(
                f"Mooncake's TCP transport holds {_MAX_QUEUED_BLOCKS} blocks in flight",
                "lower --batch-size, --pipeline-depth or --num-threads",
            )
        is_staged = not names and "vram" in (setup.seg, setup.peer_seg)
        path = f"Mooncake RDMA, {' + '.join(names)}" if names else "Mooncake TCP"
        if is_staged:
            path += ", VRAM staged"
        transfer = _BatchTransfer(path, self._engine, self._offer, job)
        transfer.traits = Traits(
            fills_link="rdma",
            over_sockets=not names,
            over_rdma=bool(names),
            rdma_ports=names if len(names) == 1 else (),  # With several, only port counters show which it used.
            staged=is_staged,
        )
        transfer.warnings.append(f"mooncake {Mooncake.hazard}")
        return transfer

    def reregister(self) -> None:
        self._engine.raw.unregister_memory(self._engine.region.address)
        self._engine.register()


class Mooncake(Backend):
    hazard = "listens on every address of both sides with no authentication, so use it on a trusted network alone"

    def probe(self, route: Route) -> None:
        _version()

    def load(self, setup: Setup) -> dict[str, str]:
        version = _version()
        if os.environ.get("MC_TCP_PROTO") == "1":
            raise Unavailable("under MC_TCP_PROTO=1, Mooncake calls a write done before it arrives", "unset it")
        for name in _OTHER_TRANSPORTS:
            if name in os.environ:
                raise Unavailable(f"{name} chooses a transport that a point could not name", "unset it")
        bindings = _bindings(_address(setup, rdma_ports := _rdma_ports(setup)))
        if _protocol(rdma_ports) == "efa" and not getattr(bindings, "SUPPORT_EFA", False):
            raise Unavailable(
                "this build of Mooncake cannot use EFA", "install mooncake-transfer-engine-efa in its place"
            )
        if setup.seg == "vram" and not (bindings.SUPPORT_CUDA or bindings.SUPPORT_HIP):
            raise Unavailable("this build of Mooncake moves DRAM only", f"install {_WHEELS[0]} in its place")
        return {"mooncake": version}

    def expose(self, region: Region, setup: Setup) -> Exposure:
        rdma_ports = _rdma_ports(setup)
        engine = _MooncakeEngine(region, setup, rdma_ports)
        exposure = Exposure({"name": engine.name, "protocol": _protocol(rdma_ports), "address": region.address})
        exposure.cleanup.callback(engine.close)
        return exposure

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        return _MooncakeLink(region, offer, setup)
