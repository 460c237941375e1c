"""How a sweep is shown. Kinds whose points extend SweepPoint can start from these parts."""

from collections.abc import Sequence

from xferbench.present.text import MISSING, format_limit_share, format_number, format_share
from xferbench.present.timeline import strip
from xferbench.present.view import Column, Figure, Option, View
from xferbench.results.model import Latency, Share, SweepPoint
from xferbench.results.yardsticks import interfaces, limit_gb_s, limit_path, reference_gb_s
from xferbench.sweep.options import Sweep
from xferbench.units import format_size

# A calibrated pass ends well before this; a longer one was asked for, to find stalls.
_SOAK_SECONDS = 1.0


def _memory(point: SweepPoint) -> str:
    sides = [(point.initiator_seg, point.initiator_device), (point.target_seg, point.target_device)]
    numbered = any(device for seg, device in sides if seg == "vram")
    return "/".join(f"{seg}{device}" if numbered and seg == "vram" else seg for seg, device in sides)


def _block(point: SweepPoint) -> str:
    return format_size(point.block_bytes)


def _percentile(latency: Latency | None, name: str) -> str:
    return format_number(getattr(latency, name) if latency else None)


def _typical_us(point: SweepPoint) -> float | None:
    latency = point.latency_us
    return None if latency is None else latency.mean if latency.p50 is None else latency.p50


def _spread(point: SweepPoint) -> str:
    rates = point.repeats_gb_s
    return format_share(max(rates) - min(rates), point.bandwidth_gb_s) if len(rates) > 1 else MISSING


def _ping_pong(point: SweepPoint) -> bool:
    return point.traffic == "ping-pong" or point.round_trip_us is not None


def _may_have_reference(point: SweepPoint) -> bool:
    if point.status != "ok" or point.bandwidth_gb_s is not None:
        return reference_gb_s(point) is not None
    # Merely planned. Left to choose, a run copies one block just as the reference does.
    return point.backend != "auto" or point.engine is not None or point.batch > 1


def _via(point: SweepPoint) -> str:
    return f"via {' to '.join(names)}" if (names := interfaces(point)) else ""


def _path(point: SweepPoint) -> str:
    return ", ".join(filter(None, [point.path, _via(point)])) or MISSING


def without_limit(points: Sequence[SweepPoint]) -> str:
    """Names what has no known limit."""
    names = (f"{p.initiator_seg}/{p.target_seg} {_via(p)}".strip() for p in points if not limit_gb_s(p))
    return ", ".join(dict.fromkeys(names))


def notes(points: Sequence[SweepPoint]) -> list[str]:
    limits = (f"{format_number(limit)} GB/s is {limit_path(p)}" for p in points if (limit := limit_gb_s(p)))
    parts = [*dict.fromkeys(limits), f"none is known for {unknown}" if (unknown := without_limit(points)) else ""]
    lines = [f"Limit: {'; '.join(filter(None, parts))}."] if points else []
    if any(map(reference_gb_s, points)):
        lines.append("Reference copy: the same bytes in one piece, by other code. A slow link slows it too.")
    homes: dict[str, dict[str, None]] = {}
    for point in points:
        for role, side in point.placement.items():
            if side.bound_to:
                homes.setdefault(role, {})[side.bound_to] = None
    return lines + [f"NUMA: the {role} kept to {'; '.join(nodes)}." for role, nodes in homes.items()]


def _share(share: Share, with_devices: bool) -> str:
    devices = f", devices {share.initiator_device}/{share.target_device}" if with_devices else ""
    active = f" ({format_number(share.active_gb_s)} until done)" if with_devices and share.active_gb_s else ""
    return f"{share.op}{devices}: {format_number(share.bandwidth_gb_s)} GB/s{active}"


def details(point: SweepPoint) -> list[str]:
    several_pairs = len({(share.initiator_device, share.target_device) for share in point.shares}) > 1
    shares = [_share(share, several_pairs) for share in point.shares] if len(point.shares) > 1 else []
    return ["; ".join(shares[start : start + 2]) for start in range(0, len(shares), 2)] + soak_details(point)


def soak_details(point: SweepPoint) -> list[str]:
    lines = []
    if point.worst_window_gb_s is not None and point.seconds >= _SOAK_SECONDS * max(1, len(point.repeats_gb_s)):
        lines.append(
            f"worst of {point.windows} windows in {format_number(point.seconds)} s: "
            f"{format_number(point.worst_window_gb_s)} GB/s"
        )
    if point.timeline[1:]:
        lines.append(strip(point.timeline))
    return lines


OPTIONS: tuple[Option[SweepPoint], ...] = (
    Option("backend", lambda p: p.backend, undecided="auto", width=len("cuda-ipc")),
    Option("engine", lambda p: p.engine or "fastest", "{} engine", usual="fastest"),
    Option("init/target", _memory),
    Option("scheme", lambda p: p.scheme or MISSING, "{} scheme", usual=MISSING),
    Option("op", lambda p: p.op),
    Option("layout", lambda p: p.layout),
    Option("cache", lambda p: p.cache, "{} cache"),
    Option("traffic", lambda p: p.traffic, usual="stream"),
    Option("renew", lambda p: p.renew or "nothing", "renew {}", usual="nothing"),
    Option("block", _block, "block {}", always_column=True, number=lambda p: p.block_bytes),
    Option("batch", lambda p: str(p.batch), "batch {}", always_column=True, number=lambda p: p.batch),
    Option("threads", lambda p: str(p.threads), "threads {}", usual="1", number=lambda p: p.threads),
    Option("depth", lambda p: str(p.depth), "depth {}", usual="1", number=lambda p: p.depth),
)  # fmt: skip

COLUMNS: tuple[Column[SweepPoint], ...] = (
    Column("GB/s", lambda p: format_number(p.bandwidth_gb_s), 6),
    Column("range", _spread, needs_repeats=True),
    Column("limit", lambda p: format_number(limit_gb_s(p)), 6),
    Column("share", lambda p: format_limit_share(p.bandwidth_gb_s, limit_gb_s(p))),
    Column("reference", lambda p: format_number(reference_gb_s(p)), when=_may_have_reference),
    Column("p50 us", lambda p: _percentile(p.latency_us, "p50")),
    Column("p99 us", lambda p: _percentile(p.latency_us, "p99")),
    Column("trip p50", lambda p: _percentile(p.round_trip_us, "p50"), when=_ping_pong),
    Column("trip p99", lambda p: _percentile(p.round_trip_us, "p99"), when=_ping_pong),
    Column("verified", lambda p: "yes" if p.verified else "no", left=True),
    Column("path", _path, left=True),
)

BANDWIDTH: Figure[SweepPoint] = Figure(
    "Bandwidth",
    "GB/s",
    lambda p: p.bandwidth_gb_s,
    repeats=lambda p: p.repeats_gb_s,
    limit=limit_gb_s,
    reference=reference_gb_s,
    ceiling=lambda p: p.ceiling_gb_s,
    repeat_ceilings=lambda p: p.repeats_ceiling_gb_s,
)
LATENCY: Figure[SweepPoint] = Figure(
    "Latency of one transfer, p50 or else mean", "µs", _typical_us, higher_is_better=False
)

VIEW = View(
    settings=Sweep,
    options=OPTIONS,
    columns=COLUMNS,
    figures=(BANDWIDTH, LATENCY),
    details=details,
    notes=notes,
)  # fmt: skip
