"""Compares one point's rate with what a healthy link of its kind carries."""

from xferbench.judge import thresholds as t
from xferbench.judge.result_index import rate_gb_s, transfer_bytes
from xferbench.judge.verdict import Status
from xferbench.results.link_limits import GPU_KINDS, uses_nics
from xferbench.results.model import Placement, SweepPoint
from xferbench.results.yardsticks import exceeds
from xferbench.system.facts import THROTTLED_BY_POWER_CAP
from xferbench.wording import format_number, format_share


def judge_point(point: SweepPoint) -> Status | None:
    """Returns "pass", "warn" or "fail" for the point's link, or None if the point does not test it."""
    if point.status != "ok" or not tests_its_link(point):
        return None
    if relative_speed(point) >= 1:
        return "pass"
    return "warn" if rate_gb_s(point) >= _expected_gb_s(point, _shares(point).slow) else "fail"


def is_in_doubt(point: SweepPoint) -> bool:
    return judge_point(point) in ("warn", "fail")


def tests_its_link(point: SweepPoint) -> bool:
    """Whether only the link should limit the point's rate, and not the backend, small blocks or a busy core."""
    return why_not_a_test(point) is None


def why_not_a_test(point: SweepPoint) -> str | None:
    """Says why the point's rate shows nothing about its link's health, or returns None if it does."""
    if not point.limit_gb_s or point.limit_kind not in t.LINK_SHARES:
        return "no limit is known"
    # A NIC that loops back is not bound by its port.
    if exceeds(point.bandwidth_gb_s, point.limit_gb_s) and (point.crosses_network or not point.traits.over_rdma):
        return "the rate is above the limit"
    at_limit_s = transfer_bytes(point) / point.limit_gb_s / 1e9
    if point.block_bytes < t.LARGE_BLOCK_BYTES.value or at_limit_s < _start_s(point):
        return "the transfers are too small to fill the link"
    if point.renew or point.traffic == "ping-pong" or point.beside or point.traits.max_sms:
        return "this traffic is not meant to fill the link"
    sides, fills_link = point.placement.values(), point.traits.fills_link
    if point.limit_kind in GPU_KINDS and any(map(_may_be_held_back, sides)):
        return "the run was throttled"
    if fills_link == "ip" and point.limit_kind in ("ethernet", "given"):
        lanes = point.threads * max(1, len(point.shares))
        is_saturated = any((side.cpu_cores or 0) >= t.BUSY_CORES.value * lanes for side in sides)
        is_bound = is_saturated or point.limit_gb_s > t.SOCKET_GB_S.value * lanes
        return "the CPU may be the bound" if is_bound else None
    if is_rdma(point) or (fills_link == "gpu" and point.limit_kind in GPU_KINDS):
        return None
    return f"{point.backend} is not expected to fill this link"


def _may_be_held_back(side: Placement) -> bool:
    """Whether throttling excuses a slow rate. The power cap counts only if the GPU was not checked for other work."""
    was_watched = any(state.resting_wait_us is not None for state in side.gpus)
    return any(reason != THROTTLED_BY_POWER_CAP or not was_watched for reason in side.throttled)


def is_rdma(point: SweepPoint) -> bool:
    """Whether a NIC moves the bytes by itself, so that the narrowest of the ports and the PCIe links is the bound."""
    if point.traits.fills_link != "rdma" or point.traits.emulated_by:
        return False
    by_nic_alone = point.traits.over_rdma and point.traits.copies_once and uses_nics(point)
    return point.limit_kind == "rdma" or by_nic_alone


def relative_speed(point: SweepPoint) -> float:
    """Returns the point's rate divided by the lowest rate that would pass."""
    return rate_gb_s(point) / _expected_gb_s(point, _shares(point).marginal)


def describe_shortfall(name: str, point: SweepPoint) -> str:
    healthy_gb_s = _expected_gb_s(point, _shares(point).healthy)
    return f"{describe_rate(name, point)}, where healthy is {format_number(healthy_gb_s)} or more"


def describe_rate(name: str, point: SweepPoint) -> str:
    share = format_share(rate_gb_s(point), point.limit_gb_s)
    limit = f"{format_number(point.limit_gb_s)} of {point.limit_path}"
    return f"{name} {format_number(point.bandwidth_gb_s)} GB/s, {share} of the {limit}"


def _expected_gb_s(point: SweepPoint, share: float) -> float:
    """Returns the rate of a link that gives `share` of the limit, at the point's size and with its cost of starting."""
    size_gb = transfer_bytes(point) / 1e9
    return size_gb / (_start_s(point) + size_gb / (share * (point.limit_gb_s or 0)))


def _start_s(point: SweepPoint) -> float:
    if is_rdma(point):
        return t.RDMA_START_S.value * point.batch / min(point.depth, t.MOST_OVERLAP.value)
    if point.limit_kind in GPU_KINDS:
        return t.GPU_START_S.value * point.batch
    return t.SOCKET_START_S.value


def _shares(point: SweepPoint) -> t.LinkShares:
    """Returns the shares for the point's kind of link, lowered for traffic that reaches less on healthy links."""
    kind, factor = point.limit_kind or "", 1.0
    if point.traffic == "bidirectional":
        factor *= (t.BOTH_WAYS_C2C if kind == "c2c" else t.BOTH_WAYS).value
    if point.traits.fills_link == "gpu" and point.engine not in (None, "copy"):
        factor *= t.SM_COPIES.value
    if kind in ("pcie", "c2c"):
        if len({(part.initiator_device, part.target_device) for part in point.shares}) > 1:
            factor *= t.SEVERAL_PAIRS.value
        if point.initiator_seg == point.target_seg and not point.traits.leaves_the_gpus:
            factor *= t.PCIE_PEERS.value
    healthy, marginal, slow, source = t.LINK_SHARES["rdma" if kind == "given" and is_rdma(point) else kind]
    return t.LinkShares(factor * healthy, factor * marginal, factor * slow, source)
