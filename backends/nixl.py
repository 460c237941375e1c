"""NIXL itself, and through it UCX's RDMA, NVLink, shared-memory and TCP paths.

Each lane has an agent of its own on both sides, so lanes share no lock and no UCX worker.
"""

import base64
import contextlib
import ctypes
import re
import time
from collections import deque
from importlib import metadata
from typing import Any

import numpy as np

from xferbench import core
from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.options import NixlOptions
from xferbench.backends.support import nixl_agent, ucx_log
from xferbench.backends.support.data_address import single_data_address
from xferbench.backends.support.nixl_agent import Agent
from xferbench.core.transfer import Blocks, Offsets, Transfer
from xferbench.errors import RunError
from xferbench.memory.region import Region
from xferbench.system import network
from xferbench.traits import Traits

_MAX_KEPT_REQUESTS = 1 << 16  # each takes a call of its own to make
_CHECKS_IN_POST = 256  # then the loop takes over, since it can be stopped
_POST_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64)
_DOING = "a NIXL transfer"
_SLOW_READ_WARNING = (
    "UCX emulates this read in software; between GPUs of one host, UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on may avoid that"
)
_SLOW_READ_REMEDY = (
    "UCX emulates reads between GPUs in software; "
    "set UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on on both sides, or write instead of reading"
)
_RDMA_TRANSPORTS = ("rc", "dc", "ud", "srd")


class _AgentPair:
    """An initiator's agent, connected to one of the target's."""

    def __init__(self, agent: Agent, offer: Offer, lane: int, peer_seg: str) -> None:
        self.agent = agent
        self._peer = (peer_seg, int(offer["address"]), int(offer["device"]))
        with nixl_agent.failing_as("connecting to the target's NIXL agent"):
            self._peer_name = agent.raw.loadRemoteMD(base64.b64decode(offer["agents"][lane]))

    def describe(self, blocks: Blocks, cleanup: contextlib.ExitStack) -> tuple[int, int]:
        """NIXL's lists of all the blocks, ours and the target's, slot after slot."""
        region, raw = self.agent.region, self.agent.raw
        near = _descriptors(region.seg, region.address, self.agent.device, blocks.local, blocks.block_bytes)
        far = _descriptors(*self._peer, blocks.remote, blocks.block_bytes)
        lists = []
        for name, descriptors in ((nixl_agent.bindings().NIXL_INIT_AGENT, near), (self._peer_name, far)):
            lists.append(raw.prepXferDlist(name, descriptors))
            cleanup.callback(raw.releasedDlistH, lists[-1])
        return lists[0], lists[1]


def _descriptors(seg: str, address: int, device: int, offsets: Offsets, block_bytes: int) -> Any:
    table = np.empty((offsets.size, 3), np.uint64)
    table[:] = (address, block_bytes, device)
    table[:, 0] += offsets.reshape(-1)
    return nixl_agent.bindings().nixlXferDList(nixl_agent.memory_type(seg), table)


class _Requests(Transfer):
    """Reposts requests that were made beforehand. NIXL reports one done after a flush, so its bytes have arrived."""

    def __init__(self, path: str, lane: _AgentPair, job: Job) -> None:
        super().__init__(path)
        nixl = nixl_agent.bindings()
        self._agent, self._raw = lane.agent, lane.agent.raw
        self._post, self._status = self._raw.postXferReq, self._raw.getXferStatus
        self._operation = nixl.NIXL_WRITE if job.op == "write" else nixl.NIXL_READ
        self._slots, self._batch = job.blocks.slots, job.blocks.batch
        self._requests: list[int] = []
        self._in_flight: deque[int] = deque()
        self.cleanup.callback(self._let_go)
        try:
            with nixl_agent.failing_as(f"preparing {_DOING}"):
                self._near, self._far = lane.describe(job.blocks, self.cleanup)
                self.cleanup.callback(self._release)
                self._make_requests(job.depth)
        except BaseException:
            self.close()
            raise

    def _make_requests(self, depth: int) -> None:
        # A request cannot be in flight twice, so a depth beyond the slots needs copies. The warm-up makes them.
        self._copies = -(-depth // self._slots)
        self._posted = 0
        self._requests.extend(map(self._make_request, range(self._slots)))

    def _make_request(self, slot: int) -> int:
        rows = np.arange(slot * self._batch, (slot + 1) * self._batch, dtype=np.int32)
        # The last argument keeps NIXL from merging neighbouring blocks, which would measure a larger block.
        request: int = self._raw.makeXferReq(self._operation, self._near, rows, self._far, rows, "", (), True)
        return request

    def enter_thread(self) -> None:
        self._agent.enter_thread()

    def post(self, slot: int) -> bool:
        first = self._posted // self._slots % self._copies * self._slots
        self._posted += 1
        try:
            if first == len(self._requests):
                self._requests.extend(map(self._make_request, range(self._slots)))
            request = self._requests[first + slot]
            self._post(request, "")
        except Exception as error:
            raise nixl_agent.failure(_DOING, error) from None
        self._in_flight.append(request)
        return False

    def poll(self) -> bool:
        # NIXL raises its errors. Of the two other statuses, success is 0 and "in progress" is 1.
        try:
            if self._status(self._in_flight[0]).value:
                return False
        except Exception as error:
            raise nixl_agent.failure(_DOING, error) from None
        self._in_flight.popleft()
        return True

    def _release(self) -> None:
        for request in self._requests:
            try:  # noqa: SIM105 (suppress would double the time for many requests)
                self._raw.releaseXferReq(request)
            except Exception:
                pass  # still in flight to a lost peer: it goes with the agent

    def _let_go(self) -> None:
        """The agent must end before its region does, and a closed transfer can live on until garbage collection."""
        self._requests.clear()
        self._raw = self._post = self._status = None


class _OneAtATime(_Requests):
    """Depth 1, where each Python call shows: at 4 KiB, one is 2% of a transfer."""

    _post_hook: Any = None

    def hooks(self) -> core.Hooks:
        """The loop calls NIXL through one function, which also waits, to save a second trip into Python."""
        hooks = super().hooks()
        if self._post_hook is None:
            post, requests = self._post, self._requests

            def post_hook(_: int, slot: int) -> int:
                try:
                    return not post(requests[slot], "").value or self._wait(requests[slot])
                except BaseException as error:
                    self.error = nixl_agent.failure(_DOING, error)
                    return core.FAILED

            self._post_hook = _POST_HOOK(post_hook)
            hooks.post = ctypes.cast(self._post_hook, ctypes.c_void_p).value
        return hooks

    def _wait(self, request: int) -> bool:
        status = self._status
        for _ in range(_CHECKS_IN_POST):
            if not status(request).value:
                return True
        self._in_flight.append(request)
        return False

    def _let_go(self) -> None:
        super()._let_go()
        self._post_hook = None


class _MadeOnTheClock(_Requests):
    """For more slots than requests can be kept for: each is made from the prepared lists, used once and released."""

    def _make_requests(self, depth: int) -> None:
        self.path += ", requests made on the clock"

    def post(self, slot: int) -> bool:
        try:
            self._in_flight.append(self._make_request(slot))
            self._post(self._in_flight[-1], "")
        except Exception as error:
            raise nixl_agent.failure(_DOING, error) from None
        return False

    def poll(self) -> bool:
        request = self._in_flight[0]
        if done := super().poll():
            self._raw.releaseXferReq(request)
        return done

    def _release(self) -> None:
        self._requests.extend(self._in_flight)
        super()._release()


class _NixlLink(Link):
    def __init__(self, region: Region, offer: Offer, setup: Setup) -> None:
        super().__init__()
        self._segs = (setup.seg, setup.peer_seg)
        self._timeout_s = setup.timeout_s
        self._has_progress_thread = setup.options.enable_pt
        self._lanes: list[_AgentPair] = []
        self._protocols: dict[str, list[ucx_log.Protocol]] = {}
        try:
            if offer["plugin"] != setup.options.nixl_backend.upper():
                raise RunError(f"the target uses NIXL's {offer['plugin']} plugin; give both sides one --nixl-backend")
            for lane in range(setup.lanes):
                agent = Agent(region, setup)
                self.cleanup.callback(agent.close)
                self._lanes.append(_AgentPair(agent, offer, lane, setup.peer_seg))
                self._try_out(lane)
                self._protocols = ucx_log.of_this_process().take_protocols(agent.name)
        except BaseException:
            self.close()
            raise
        self._complaints = [f"UCX: {each}" for each in ucx_log.of_this_process().take_complaints()]
        used = {name for table in self._protocols.values() for each in table for name in _transports(each)}
        if used == {f"tcp/{network.interface_of(address := single_data_address(setup))}"}:
            self.interface_address = address

    def _try_out(self, lane: int) -> None:
        """UCX connects, and chooses how to read and write, on first use. Fetch a byte, and put the same one back."""
        first_byte = np.zeros((1, 1), np.uint64)
        for op in ("read", "write"):
            job = Job(op, Blocks(1, first_byte, first_byte))
            with contextlib.closing(_Requests("", self._lanes[lane], job)) as transfer:
                transfer.post(0)
                deadline_s = time.monotonic() + self._timeout_s
                while not transfer.poll():
                    if time.monotonic() > deadline_s:
                        raise nixl_agent.failure("reaching the target through NIXL", TimeoutError("no answer in time"))

    def prepare(self, job: Job) -> Transfer:
        lane = self._lanes[job.lane]
        protocol = self._protocol_for(job)
        how = f"{' + '.join(_transports(protocol))}, {protocol.method}" if protocol else "transport not known"
        kind = _MadeOnTheClock if job.blocks.slots > _MAX_KEPT_REQUESTS else _Requests if job.depth > 1 else _OneAtATime
        transfer = kind(f"NIXL {lane.agent.plugin}, {how}", lane, job)
        transfer.traits = self._traits(job, protocol)
        transfer.warnings += self._complaints
        if job.op == "read" and self._segs == ("vram", "vram") and transfer.traits.emulated_by:
            transfer.warnings.append(_SLOW_READ_WARNING)
        return transfer

    def _traits(self, job: Job, protocol: ucx_log.Protocol | None) -> Traits:
        method = protocol.method if protocol else ""
        names = _transports(protocol) if protocol else []  # such as "rc_mlx5/mlx5_0:1"
        transports = {name.partition("/")[0] for name in names}
        reads_vram = job.op == "read" and self._segs == ("vram", "vram")
        return Traits(
            fills_link="rdma",
            waits="in post" if "tcp" in transports else "polling",
            target_spins=self._has_progress_thread,
            over_sockets="tcp" in transports,
            over_rdma=self._lanes[job.lane].agent.plugin == "LIBFABRIC"
            or any(name.partition("_")[0] in _RDMA_TRANSPORTS for name in transports),
            rdma_ports=tuple(port for name in names for port in re.findall(r"/([\w.-]+:\d+)", name)),
            over_gpu_ipc="cuda_ipc" in transports,
            staged=any(word in method for word in ("staged", "staging")),
            emulated_by="UCX" if "emulation" in method else None,
            local_remedy=_SLOW_READ_REMEDY if reads_vram and "zero-copy" not in method else None,
        )

    def _protocol_for(self, job: Job) -> ucx_log.Protocol | None:
        fitting = [each for each in self._protocols.get(job.op, ()) if each.from_bytes <= job.blocks.block_bytes]
        return fitting[-1] if fitting else None

    def reregister(self) -> None:
        for lane in self._lanes:
            lane.agent.reregister()


def _transports(protocol: ucx_log.Protocol) -> list[str]:
    return re.findall(r"\w+/[\w.:@-]+", protocol.transports) or [protocol.transports]


class Nixl(Backend):
    options = NixlOptions
    # No ping-pong: to answer, the target would load the peer's metadata, which can name any process and address.

    def probe(self, route: Route) -> None:
        nixl_agent.find_package()

    def load(self, setup: Setup) -> dict[str, str]:
        nixl_agent.bindings()
        return {"nixl": metadata.version(nixl_agent.find_package())}

    def expose(self, region: Region, setup: Setup) -> Exposure:
        with contextlib.ExitStack() as undo:
            agents = [undo.enter_context(contextlib.closing(Agent(region, setup))) for _ in range(setup.lanes)]
            with nixl_agent.failing_as("describing the target's NIXL agent"):
                described = [base64.b64encode(agent.raw.getLocalMD()).decode() for agent in agents]
            exposure = Exposure(
                {"plugin": agents[0].plugin, "agents": described, "address": region.address, "device": agents[0].device}
            )
            exposure.cleanup = undo.pop_all()
        return exposure

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        return _NixlLink(region, offer, setup)
