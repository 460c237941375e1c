"""The nixl backend: transfers through NIXL, and so through UCX's RDMA, NVLink, shared-memory and TCP paths.

Each lane has an agent of its own on both sides, so lanes share no lock and no UCX worker.
"""

import base64
import contextlib
import re

from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.options import NIXL_STORAGE_PLUGINS
from xferbench.backends.support import nixl_agent, nixl_library, ucx_log
from xferbench.backends.support.data_address import default_rdma_ports, devices_for
from xferbench.backends.support.nixl_agent import Agent, NixlOptions
from xferbench.backends.support.nixl_transfer import FIRST_BYTE, NixlTransfer, RemoteMemory
from xferbench.core.transfer import Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.memory.region import Region
from xferbench.system import ports
from xferbench.system.traffic import Traffic
from xferbench.traits import Traits

_SLOW_READ_WARNING = (
    "UCX emulates this read in software; between GPUs of one host, UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on may avoid that"
)
_SLOW_READ_REMEDY = (
    "UCX emulates reads between GPUs in software; "
    "set UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on on both sides, or write instead of reading"
)
_RDMA_TRANSPORTS = ("rc", "dc", "ud", "srd")


def _plugin(setup: Setup) -> str:
    """Returns the plugin that the user named, or else UCX. Between hosts with EFA it is LIBFABRIC, if that loads."""
    if (named := setup.options.part(NixlOptions).nixl_backend.upper()) != "AUTO":
        return named
    has_efa = any(port.driver == ports.EFA_DRIVER for port in default_rdma_ports(setup))
    # LIBFABRIC cannot be kept to named devices.
    if has_efa and setup.local_address != setup.peer_address and not set(devices_for(setup)) - {"all"}:
        with contextlib.suppress(Unavailable):
            nixl_agent.load_plugin("LIBFABRIC", setup)
            return "LIBFABRIC"
    return "UCX"


class _NixlLink(Link):
    def __init__(self, region: Region, offer: Offer, setup: Setup) -> None:
        super().__init__()
        self._setup, self._plugin = setup, _plugin(setup)
        self._options = setup.options.part(NixlOptions)
        self._lanes: list[tuple[Agent, RemoteMemory]] = []
        self._protocols: dict[str, list[ucx_log.Protocol]] = {}
        # Libfabric logs no protocols, and falls back on TCP beside RDMA cards for which NIXL takes no provider.
        traffic = Traffic() if self._plugin == "LIBFABRIC" else None
        with self.closing_on_error():
            if offer["plugin"] != self._plugin:
                raise RunError(f"the target uses NIXL's {offer['plugin']} plugin; give both sides one --nixl-backend")
            for lane in range(setup.lanes):
                agent = self.owning(Agent(region, setup, self._plugin))
                name = agent.add_remote_agent(base64.b64decode(offer["agents"][lane]))
                far = RemoteMemory(name, setup.peer_seg, int(offer["address"]), int(offer["device"]))
                self._lanes.append((agent, far))
                self._warm_up(agent, far)
                self._protocols = ucx_log.of_this_process().take_protocols(agent.name)
        self._log_warnings = [f"UCX: {message}" for message in ucx_log.of_this_process().take_warnings()]
        self._libfabric_took_tcp = traffic is not None and traffic.tcp_bytes() > 0

    def _warm_up(self, agent: Agent, far: RemoteMemory) -> None:
        """Reads one byte and writes it back, since UCX connects and chooses its protocols on first use."""
        for op in ("read", "write"):
            with contextlib.closing(self._transfer("", agent, far, Job(op, FIRST_BYTE))) as transfer:
                with contextlib.suppress(RunError):
                    transfer.post(0)
                if not transfer.finish(self._setup.timeout_s):
                    raise nixl_library.failure("reaching the target through NIXL", "no answer came")

    def _transfer(self, path: str, agent: Agent, far: RemoteMemory, job: Job) -> NixlTransfer:
        """Creates a transfer. Libfabric completes a write once it is sent, not delivered, so a read follows each."""
        is_fenced = self._plugin == "LIBFABRIC" and job.op == "write"
        if is_fenced:
            path += ", a read follows each write"
        transfer = NixlTransfer(path, agent, far, job, self._options.prepared_xfer)
        if is_fenced:
            transfer.follow_with_read()
        return transfer

    def prepare(self, job: Job) -> Transfer:
        protocol = self._protocol_for(job)
        how = "tcp" if self._libfabric_took_tcp else "transport not known"
        if protocol:
            how = f"{' + '.join(_transports(protocol))}, {protocol.method}"
        transfer = self._transfer(f"NIXL {self._plugin}, {how}", *self._lanes[job.lane], job)
        reads_vram = job.op == "read" and self._setup.seg == self._setup.peer_seg == "vram"
        transfer.traits = self._traits(protocol, reads_vram)
        transfer.warnings += self._log_warnings
        if reads_vram and transfer.traits.emulated_by:
            transfer.warnings.append(_SLOW_READ_WARNING)
        return transfer

    def _traits(self, protocol: ucx_log.Protocol | None, reads_vram: bool) -> Traits:
        method = protocol.method if protocol else ""
        names = _transports(protocol) if protocol else []  # such as "rc_mlx5/mlx5_0:1"
        transports = {name.partition("/")[0] for name in names}
        over_sockets = "tcp" in transports
        over_rdma = any(name.partition("_")[0] in _RDMA_TRANSPORTS for name in transports)
        if self._plugin == "LIBFABRIC":
            over_sockets, over_rdma = self._libfabric_took_tcp, not self._libfabric_took_tcp
        return Traits(
            fills_link="rdma",
            waits="in post" if over_sockets else "polling",
            target_spins=self._options.enable_pt,
            over_sockets=over_sockets,
            over_rdma=over_rdma,
            rdma_ports=tuple(dict.fromkeys(port for name in names for port in re.findall(r"/([\w.-]+:\d+)", name))),
            over_gpu_ipc="cuda_ipc" in transports,
            staged=any(word in method for word in ("staged", "staging")),
            emulated_by="UCX" if "emulation" in method else None,
            local_remedy=_SLOW_READ_REMEDY if reads_vram and "zero-copy" not in method else None,
        )

    def _protocol_for(self, job: Job) -> ucx_log.Protocol | None:
        fitting = [row for row in self._protocols.get(job.op, ()) if row.from_bytes <= job.blocks.block_bytes]
        return fitting[-1] if fitting else None

    def reregister(self) -> None:
        for agent, _ in self._lanes:
            agent.reregister()


def _transports(protocol: ucx_log.Protocol) -> list[str]:
    return re.findall(r"\w+/[\w.:@-]+", protocol.transports) or [protocol.transports]


class Nixl(Backend):
    options = NixlOptions
    renews = True
    # No ping-pong: to answer, the target would load the peer's metadata, which can name any process and address.

    def probe(self, route: Route) -> None:
        nixl_library.find_library()

    def load(self, setup: Setup) -> dict[str, str]:
        if nixl_agent.load_plugin(plugin := _plugin(setup), setup) - {"dram", "vram"}:
            raise Unavailable(
                f"NIXL's {plugin} plugin does not move {setup.seg.upper()} between processes",
                f"use UCX, or for storage one of {', '.join(NIXL_STORAGE_PLUGINS)}",
            )
        return nixl_library.versions(plugin)

    def expose(self, region: Region, setup: Setup) -> Exposure:
        plugin, exposure = _plugin(setup), Exposure({})
        with exposure.closing_on_error():
            agents = [exposure.owning(Agent(region, setup, plugin)) for _ in range(setup.lanes)]
            described = [base64.b64encode(agent.metadata()).decode() for agent in agents]
        exposure.offer = {"plugin": plugin, "agents": described, "address": region.address, "device": agents[0].device}
        return exposure

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        return _NixlLink(region, offer, setup)
