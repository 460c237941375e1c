"""One side of a verbs connection: its port, its registered region, and its queue pairs (QPs)."""

import contextlib
import random
from ctypes import byref, c_uint64
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from xferbench.backends.contract import Offer, Setup
from xferbench.backends.support.verbs_ports import address_in, choose_gid, choose_port
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver, gpudirect
from xferbench.memory.region import Region
from xferbench.settings import Settings, integer, many, setting
from xferbench.system import verbs_abi as abi
from xferbench.system.verbs import RdmaDevice

T = TypeVar("T")
Byte = Annotated[int, Meta(ge=0, le=255)]
Number24 = Annotated[int, Meta(ge=0, lt=1 << 24)]

MAX_QPS = 64  # as in verbs.c
MAX_FLOW_LABEL = (1 << 20) - 1
REMOTE_ACCESS = abi.IBV_ACCESS_REMOTE_WRITE | abi.IBV_ACCESS_REMOTE_READ
_ACK_TIMEOUT = 16  # 4.096 us x 2^16 is 0.27 s, so that a dead path fails in a few seconds
_RETRIES = 6  # soft-RoCE takes 7, the most, for no limit
_RNR_TIMER = 12  # required, though only sends can find a receiver not ready
_HOP_LIMIT = 255
_SUBNET_PREFIX_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class VerbsOptions(Settings):
    help_title = "RDMA verbs"

    num_qps: int = setting(8, integer(1, MAX_QPS), "N", "verbs: queue pairs per thread. Default: 8.")
    gid_index: int | None = setting(
        None, integer(0, 255), "N", "verbs: this side's GID. Default: RoCE v2, by address.", changes="place"
    )
    traffic_class: int | None = setting(
        None, integer(0, 255), "N", "verbs: DSCP x 4, plus ECN. Default: 106 on RoCE, else 0."
    )
    service_level: int | None = setting(None, integer(0, 15), "N", "verbs: the service level. Default: 0.")
    flow_label: tuple[int, ...] = setting(
        (),
        many(integer(1, MAX_FLOW_LABEL)),
        "N,...",
        "verbs: RoCE flow labels, which the queue pairs take in turn. Default: 1, 2, 3 and so on.",
        changes="place",
    )


class PortAddress(Struct):
    """What one side must know of the other's port to reach it."""

    name: Annotated[str, Meta(pattern=r"^[!-~]{1,80}\Z")]
    is_roce: bool
    lid: Annotated[int, Meta(ge=0, lt=1 << 16)]
    gid: Annotated[bytes, Meta(min_length=16, max_length=16)]
    needs_gid: bool  # packets must carry a global route header, as they always do on RoCE
    mtu: Annotated[int, Meta(ge=abi.IBV_MTU_256, le=abi.IBV_MTU_4096)]
    max_message_bytes: Annotated[int, Meta(ge=1)]
    max_reads: Byte  # how many reads each of its QPs can serve at once
    first_psn: Number24  # the first packet sequence number of each of its QPs


class RegionOffer(Struct):
    port: PortAddress
    address: Annotated[int, Meta(ge=0)]
    size_bytes: int
    rkey: int
    gpudirect: Annotated[str, Meta(pattern=r"^(dma-buf|peermem)\Z")] | None  # how VRAM is registered


class QpRequest(Struct):
    """The initiator's QPs, and the marks that its packets carry, which the target's answers carry too."""

    port: PortAddress
    qp_numbers: list[Annotated[list[Number24], Meta(min_length=1, max_length=MAX_QPS)]]  # a list for each lane
    flow_labels: Annotated[list[Annotated[int, Meta(ge=0, le=MAX_FLOW_LABEL)]], Meta(min_length=1)]
    traffic_class: Byte
    service_level: Annotated[int, Meta(ge=0, le=15)]


class QpReply(Struct):
    qp_numbers: list[list[Number24]]


def decode(message: Offer, kind: type[T]) -> T:
    try:
        return msgspec.convert(message, kind)
    except msgspec.ValidationError as error:
        raise RunError(f"the peer's RDMA address is not valid: {error}") from None


def qp_numbers(lanes: list[list[int]]) -> list[list[int]]:
    return [[abi.IbvQp.from_address(qp).qp_num for qp in qps] for qps in lanes]


class RdmaEndpoint:
    """Opens this side's port and registers its region, which only the target opens to remote access."""

    def __init__(self, region: Region, setup: Setup, cleanup: contextlib.ExitStack, peer: PortAddress | None) -> None:
        self.region, self.options = region, setup.options.part(VerbsOptions)
        self._access = REMOTE_ACCESS if setup.role == "target" else 0
        if peer is None:
            port = choose_port(setup)
        else:
            port = choose_port(setup, "Ethernet" if peer.is_roce else "InfiniBand", peer.name)
        device_name, _, number = port.name.partition(":")
        self.device, self._port_number = RdmaDevice(device_name, cleanup), int(number)
        attributes, gids = self.device.port(self._port_number), self.device.gids(self._port_number)
        self.gid = choose_gid(gids, port, setup, self.options.gid_index, peer.gid if peer else None)
        is_roce = attributes.link_layer == abi.IBV_LINK_LAYER_ETHERNET
        if peer and peer.is_roce != is_roce:
            raise Unavailable(
                f"of {port.name} and the target's {peer.name}, one is InfiniBand and the other RoCE",
                "give both sides a --device-list on one network",
            )
        self.address = PortAddress(
            name=port.name,
            is_roce=is_roce,
            lid=attributes.lid,
            gid=bytes(self.gid.gid),
            needs_gid=is_roce or bool(attributes.flags & abi.IBV_QPF_GRH_REQUIRED) or self.gid.gid_index > 0,
            mtu=attributes.active_mtu,
            max_message_bytes=attributes.max_msg_sz,
            max_reads=min(self.device.limits.max_qp_rd_atom, 255),
            first_psn=random.SystemRandom().getrandbits(24),
        )
        self._registration = cleanup.enter_context(contextlib.ExitStack())
        self.gpudirect: str | None = None
        self.register()

    def register(self) -> None:
        """Registers the region, in place of any earlier registration."""
        self._registration.close()
        arguments = (self.region.address, self.region.size_bytes, self._access, self._registration)
        if self.region.seg == "vram":
            self.keys, self.gpudirect = gpudirect.register(self.device, driver.device(self.region.device), *arguments)
        else:
            self.keys = self.device.register(*arguments)

    def create_qps(self, count: int, queue_depth: int) -> tuple[int, list[int]]:
        """Returns a new completion queue, and `count` QPs that report to it."""
        device, context = self.device, self.device.context
        cq = device.create(
            "make a completion queue", "ibv_create_cq", "ibv_destroy_cq", context, count * queue_depth, None, None, 0
        )
        wanted = abi.IbvQpInitAttr(send_cq=cq, recv_cq=cq, qp_type=abi.IBV_QPT_RC, max_send_wr=queue_depth)
        wanted.max_send_sge = wanted.max_recv_wr = wanted.max_recv_sge = 1
        copies = [abi.IbvQpInitAttr.from_buffer_copy(wanted) for _ in range(count)]  # the call overwrites its sizes
        return cq, [
            device.create("make a reliable connection", "ibv_create_qp", "ibv_destroy_qp", device.domain, byref(copy))
            for copy in copies
        ]

    def connect(
        self, lanes: list[list[int]], peer: PortAddress, peer_qp_numbers: list[list[int]], marks: QpRequest
    ) -> None:
        """Connects each lane's QPs to the peer's, and makes them ready to send."""
        own = self.address
        is_routed = own.gid[:_SUBNET_PREFIX_BYTES] != peer.gid[:_SUBNET_PREFIX_BYTES]
        route = abi.IbvAhAttr(
            dgid=(c_uint64 * 2).from_buffer_copy(peer.gid),
            sgid_index=self.gid.gid_index,
            hop_limit=_HOP_LIMIT,
            traffic_class=marks.traffic_class,
            dlid=peer.lid,
            sl=marks.service_level,
            is_global=own.needs_gid or peer.needs_gid or is_routed,
            port_num=self._port_number,
        )
        attributes = abi.IbvQpAttr(
            port_num=self._port_number,
            qp_access_flags=self._access,
            ah_attr=route,
            path_mtu=min(own.mtu, peer.mtu),
            rq_psn=peer.first_psn,
            sq_psn=own.first_psn,
            max_dest_rd_atomic=own.max_reads,
            max_rd_atomic=min(self.device.limits.max_qp_init_rd_atom, peer.max_reads),
            min_rnr_timer=_RNR_TIMER,
            timeout=_ACK_TIMEOUT,
            retry_cnt=_RETRIES,
        )
        doing = f"connect from {address_in(own.gid)} to {peer.name} at {address_in(peer.gid)}"
        remedy = "give both sides a --device-list on one network, and check --gid-index and the IP route"
        for qps, numbers in zip(lanes, peer_qp_numbers, strict=True):
            for index, (qp, number) in enumerate(zip(qps, numbers, strict=True)):
                attributes.dest_qp_num = number
                attributes.ah_attr.flow_label = marks.flow_labels[index % len(marks.flow_labels)]
                for state, mask in _TRANSITIONS.items():
                    attributes.qp_state = state
                    self.device.call(doing, "ibv_modify_qp", qp, byref(attributes), mask, remedy=remedy)


# Maps each state of a QP, in order, to the attributes that entering it requires.
_TRANSITIONS = {
    abi.IBV_QPS_INIT: abi.IBV_QP_STATE | abi.IBV_QP_PKEY_INDEX | abi.IBV_QP_PORT | abi.IBV_QP_ACCESS_FLAGS,
    abi.IBV_QPS_RTR: abi.IBV_QP_STATE | abi.IBV_QP_AV | abi.IBV_QP_PATH_MTU | abi.IBV_QP_DEST_QPN | abi.IBV_QP_RQ_PSN
    | abi.IBV_QP_MAX_DEST_RD_ATOMIC | abi.IBV_QP_MIN_RNR_TIMER,
    abi.IBV_QPS_RTS: abi.IBV_QP_STATE | abi.IBV_QP_SQ_PSN | abi.IBV_QP_TIMEOUT | abi.IBV_QP_RETRY_CNT
    | abi.IBV_QP_RNR_RETRY | abi.IBV_QP_MAX_QP_RD_ATOMIC,
}  # fmt: skip
