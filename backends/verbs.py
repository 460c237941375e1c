"""The verbs backend: RDMA writes and reads on reliable connections, through libibverbs and nothing else."""

import ctypes
import time
from collections.abc import Callable
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p

import msgspec
import numpy as np
from msgspec import structs

from xferbench import core
from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.support.verbs_connection import (
    MAX_QPS,
    QpReply,
    QpRequest,
    RdmaEndpoint,
    RegionOffer,
    VerbsOptions,
    decode,
    qp_numbers,
)
from xferbench.backends.support.verbs_ports import usable_ports
from xferbench.core.transfer import Blocks, NativeTransfer
from xferbench.errors import RunError, Unavailable
from xferbench.memory.region import Region
from xferbench.system import verbs_abi as abi
from xferbench.traits import Traits
from xferbench.units import KIB, MIB

_ROCE_TRAFFIC_CLASS = 106  # DSCP 26 with ECN, the customary lossless class, which is also UCX's default
_PIECE_BYTES = MIB  # a larger block is split, so that all QPs share it
_MAX_LIST_LENGTH = 32  # as in verbs.c
_LIST_BYTES = 128 * KIB  # beyond this, a doorbell and a completion cost nothing beside the data
_LISTS_IN_FLIGHT = 4  # with fewer, the NIC would idle while a completed list is replaced
_MIN_QUEUE_DEPTH, _LANE_REQUESTS = 128, 1024
_GID_TYPES = {abi.IBV_GID_TYPE_ROCE_V1: "RoCE v1", abi.IBV_GID_TYPE_ROCE_V2: "RoCE v2"}
_FIRST_BYTE = Blocks(1, np.zeros((1, 1), np.uint64), np.zeros((1, 1), np.uint64))
_COMPLETION_ERRORS = {  # the cause and the remedy, by ibv_wc_status
    4: ("local protection error, as the NIC could not reach this side's memory", "check ACS and the IOMMU"),
    5: ("the connection was shut down, as after a reset of the NIC", "see dmesg"),
    9: ("the peer's NIC found the request invalid", "check that both ports have the same MTU"),
    10: ("remote access error, as the peer's NIC refused the memory", "the peer may have freed it"),
    11: ("remote operation error, as the peer's NIC could not reach its memory", "check ACS and the IOMMU there"),
    12: (
        "retries exceeded, as the peer's NIC did not answer",
        "check that both ports are up and on one network, and the switches' MTU, --gid-index and --traffic-class",
    ),
}


class _VerbsQueues(ctypes.Structure):
    _fields_ = (
        ("post_send", c_void_p),
        ("poll_cq", c_void_p),
        ("name", c_char_p),
        ("cq", c_void_p),
        ("qps", c_void_p * MAX_QPS),
        *((name, c_uint32) for name in ("qp_count", "queue_depth", "failed_status", "vendor_error")),
    )


class _VerbsContext(ctypes.Structure):
    _fields_ = (
        ("lane", c_void_p),
        *((name, core.BlockTable) for name in ("near", "far")),
        *((name, c_uint64) for name in ("piece_bytes", "requests_per_transfer")),
        *((name, c_uint32) for name in ("opcode", "lkey", "rkey", "list_length", "may_wait")),
        *((name, c_uint64) for name in ("in_flight", "oldest_end")),
    )


_LANE_BYTES = ctypes.c_size_t.from_address(core.address_of("xb_verbs_lane_bytes")).value


class _VerbsTransfer(NativeTransfer):
    def cause_and_remedy(self) -> tuple[str, ...]:
        """Explains the call that has just failed. Only a failed completion has a remedy of its own."""
        queues = _VerbsQueues.from_address(self.context.lane)
        if not queues.failed_status:
            return (str(core.last_error()),)
        cause, remedy = _COMPLETION_ERRORS.get(queues.failed_status, ("the NIC reported an error", "see dmesg"))
        codes = f"status {queues.failed_status}, vendor error {queues.vendor_error:#x}"
        return f"RDMA {queues.name.decode()}: {cause} ({codes})", remedy

    def last_error(self) -> RunError:
        return RunError("; ".join(self.cause_and_remedy()))


class _VerbsExposure(Exposure):
    def __init__(self, region: Region, setup: Setup) -> None:
        super().__init__({})
        with self.closing_on_error():
            self._own = own = RdmaEndpoint(region, setup, self.cleanup, None)
        offer = RegionOffer(own.address, region.address, region.size_bytes, own.keys.rkey, own.gpudirect)
        self.offer = msgspec.to_builtins(offer)
        self._lanes_left = setup.lanes

    def accept(self, request: Offer) -> Offer:
        asked, options = decode(request, QpRequest), self._own.options
        if len(asked.qp_numbers) != self._lanes_left:
            raise RunError("the initiator's queue pairs do not match the connection's threads")
        self._lanes_left = 0
        if options.traffic_class is not None:
            asked.traffic_class = options.traffic_class
        if options.service_level is not None:
            asked.service_level = options.service_level
        lanes = [self._own.create_qps(len(numbers), queue_depth=1)[1] for numbers in asked.qp_numbers]
        self._own.connect(lanes, asked.port, asked.qp_numbers, asked)
        return structs.asdict(QpReply(qp_numbers(lanes)))


class _VerbsLink(Link):
    def __init__(self, region: Region, offer: Offer, setup: Setup) -> None:
        super().__init__()
        self._setup, self._far = setup, decode(offer, RegionOffer)
        with self.closing_on_error():
            self._own = RdmaEndpoint(region, setup, self.cleanup, self._far.port)
        self._qp_count, limits = self._own.options.num_qps, self._own.device.limits
        wanted_depth = max(_MIN_QUEUE_DEPTH, _LANE_REQUESTS // self._qp_count)
        self._queue_depth = min(wanted_depth, limits.max_qp_wr, limits.max_cqe // self._qp_count)
        self._name = f"{self._own.address.name} to {self._far.port.name}".encode()
        self._lanes: list[ctypes.Array[ctypes.c_char]] = []  # each lane's state in verbs.c

    def join(self, ask_target: Callable[[Offer], Offer]) -> None:
        own, options = self._own, self._own.options
        operations, lanes = abi.IbvContext.from_address(own.device.context), []
        for _ in range(self._setup.lanes):
            cq, qps = own.create_qps(self._qp_count, self._queue_depth)
            queues = _VerbsQueues(
                operations.post_send, operations.poll_cq, self._name, cq, tuple(qps), len(qps), self._queue_depth
            )
            self._lanes.append(ctypes.create_string_buffer(bytes(queues), _LANE_BYTES))
            lanes.append(qps)
        labels, default_class = [0], 0
        if own.address.is_roce:
            labels = list(options.flow_label or range(1, MAX_QPS + 1))[: self._qp_count]
            default_class = _ROCE_TRAFFIC_CLASS
        traffic_class = default_class if options.traffic_class is None else options.traffic_class
        request = QpRequest(own.address, qp_numbers(lanes), labels, traffic_class, options.service_level or 0)
        reply = decode(ask_target(msgspec.to_builtins(request)), QpReply)
        own.connect(lanes, self._far.port, reply.qp_numbers, request)
        self._path = self._describe_path(request)
        self._traits = Traits(
            fills_link="rdma",
            over_rdma=True,
            rdma_ports=(own.address.name,),
            target_rdma_ports=(self._far.port.name,),
            flow_labels=tuple(labels) if own.address.is_roce else (),
        )
        self._read_first_byte()

    def _describe_path(self, request: QpRequest) -> str:
        own, far = self._own, self._far
        words = [f"{_GID_TYPES.get(own.gid.gid_type, 'InfiniBand')} {self._name.decode()}"]
        words += [f"{self._qp_count} QP{'s' if self._qp_count > 1 else ''}"]
        words += [f"MTU {128 << min(own.address.mtu, far.port.mtu)}"]
        if own.address.is_roce:
            words += [f"GID {own.gid.gid_index}", f"traffic class {request.traffic_class}"]
        if methods := dict.fromkeys(filter(None, (own.gpudirect, far.gpudirect))):
            words.append(f"VRAM by {' and '.join(methods)}")
        return ", ".join(words)

    def _read_first_byte(self) -> None:
        """Raises Unavailable if the two ports cannot reach each other, which connecting alone does not show."""
        transfer, deadline_s = self.prepare(Job("read", _FIRST_BYTE)), time.monotonic() + self._setup.timeout_s
        try:
            transfer.post(0)
            while not (is_done := transfer.poll()) and time.monotonic() < deadline_s:
                time.sleep(1e-4)
        except RunError:
            raise Unavailable(*transfer.cause_and_remedy()) from None
        if not is_done:
            raise Unavailable(f"RDMA {self._name.decode()}: no answer came", "check that both are on one network")

    def prepare(self, job: Job) -> _VerbsTransfer:
        own, far, blocks = self._own, self._far, job.blocks
        piece_bytes = min(blocks.block_bytes, own.address.max_message_bytes, far.port.max_message_bytes)
        if self._qp_count > 1:
            piece_bytes = min(piece_bytes, _PIECE_BYTES)
        requests = blocks.batch * -(-blocks.block_bytes // piece_bytes)
        transfers_per_list = max(1, job.depth // _LISTS_IN_FLIGHT)
        longest = min(_MAX_LIST_LENGTH, _LIST_BYTES // piece_bytes, self._queue_depth // _LISTS_IN_FLIGHT)
        context = _VerbsContext(
            lane=ctypes.cast(self._lanes[job.lane], c_void_p),
            near=blocks.local_table(own.region),
            far=blocks.remote_table(far),
            piece_bytes=piece_bytes,
            requests_per_transfer=requests,
            opcode=abi.IBV_WR_RDMA_WRITE if job.op == "write" else abi.IBV_WR_RDMA_READ,
            lkey=own.keys.lkey,
            rkey=far.rkey,
            list_length=max(1, min(longest, transfers_per_list * requests)),
            may_wait=transfers_per_list > 1,
        )
        transfer = _VerbsTransfer(self._path, context, "xb_verbs_post", "xb_verbs_poll")
        transfer.traits = self._traits
        if not own.address.is_roce and (own.options.flow_label or own.options.traffic_class):
            transfer.warnings.append("within an InfiniBand subnet, --flow-label and --traffic-class have no effect")
        return transfer

    def reregister(self) -> None:
        self._own.register()


class Verbs(Backend):
    options = VerbsOptions

    def probe(self, route: Route) -> None:
        usable_ports(route.initiator.host.ports, "initiator", route.options.device_list)
        usable_ports(route.target.host.ports, "target")

    def expose(self, region: Region, setup: Setup) -> Exposure:
        return _VerbsExposure(region, setup)

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        return _VerbsLink(region, offer, setup)
