"""Chooses the transport and page size that serve most requests within --max-p99-ms, and says what bounds them."""

from collections.abc import Callable, Sequence

from xferbench.kinds.kv.point import KvPoint
from xferbench.measure.serving import meets_bound
from xferbench.present.text import format_number, format_share

_AS_GOOD_SHARE = 0.9  # a search does not resolve rates that are closer than this
_FULL_LINK_SHARE = 0.8
_PREPARING_SHARE = 0.5
_ONE_PIECE_SHARE = 0.7


def rate_within_bound(point: KvPoint) -> float:
    """Returns the point's requests a second if they met its bound, and else 0."""
    stream = point.stream
    return stream.offered_per_s if stream and point.max_p99_ms and meets_bound(stream, point.max_p99_ms) else 0


def is_untold(point: KvPoint) -> bool:
    """Whether the point served too few requests to have a p99, and so neither met its bound nor missed it."""
    return bool(point.stream and point.stream.latency_ms.p99 is None and not point.stream.saturated)


def choose(points: Sequence[KvPoint]) -> KvPoint:
    """Returns the point with the smallest page among those about as good as the best, or the fastest if none passed."""
    if not (best_per_s := max(map(rate_within_bound, points))):
        return min(points, key=lambda point: point.ms_per_request or 0)
    as_good = [point for point in points if rate_within_bound(point) >= _AS_GOOD_SHARE * best_per_s]
    return min(as_good, key=lambda point: (point.page_size, -rate_within_bound(point)))


def bottleneck(point: KvPoint) -> str:
    """Says what limits the point's longest request, and what would help."""
    gb_s, limit, one_piece = point.bandwidth_gb_s or 0, point.limit_gb_s, point.one_piece_gb_s
    if limit and gb_s >= _FULL_LINK_SHARE * limit:
        return f"the link, at {format_share(gb_s, limit)} of its limit; only a faster link or a smaller cache helps"
    prepare_ms, latency_ms = point.request_prepare_ms, point.request_latency_ms
    if prepare_ms and latency_ms and prepare_ms >= _PREPARING_SHARE * latency_ms:
        return (
            f"preparing descriptors, {format_number(prepare_ms)} of {format_number(latency_ms)} ms; larger pages help"
        )
    if one_piece and gb_s < _ONE_PIECE_SHARE * one_piece:
        return f"the cost of each block, as pages reach {format_share(gb_s, one_piece)} of one piece; larger pages help"
    return f"the transport's bandwidth, {format_number(gb_s)} GB/s; larger pages would gain little"


def describe(points: Sequence[KvPoint], name_of: Callable[[KvPoint], str]) -> list[str]:
    """Returns the decision among points that serve the same requests, as lines of text."""
    point = choose(points)
    stream, bound = point.stream, f"p99 within {point.max_p99_ms:g} ms"
    assert stream is not None
    if not (per_s := rate_within_bound(point)):
        if any(map(is_untold, points)):
            return [f"Too few requests to tell whether any choice keeps {bound}."]
        alone = f"its longest request alone takes {format_number(point.request_latency_ms)} ms"
        lines = [f"No choice kept {bound} at any rate tried.", f"The fastest is {name_of(point)}; {alone}."]
    else:
        lines = [f"Take {name_of(point)}: it keeps {bound} at {per_s:g} requests/s."]
        if any(rate_within_bound(other) > per_s for other in points):
            lines.append("Larger pages are within the noise of it, and waste more memory.")
        if stream.missed_per_s:
            again = f"--rate {per_s:g} --num-iter {stream.requests // len(point.repeats_gb_s)}"
            lines.append(f"It missed the bound at {stream.missed_per_s:g} requests/s. To run it again, add {again}.")
    return [*lines, f"It is bound by {bottleneck(point)}."]
