"""Builds the cases that serve a stream of requests, from Poisson arrivals or from a trace."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xferbench.errors import UsageError
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.planner import for_longest_request, read_kv_transfers, read_load_trace
from xferbench.kinds.kv.point import KvPoint
from xferbench.kinds.kv.study import KvCase, KvStudy
from xferbench.kinds.kv.trace import Trace
from xferbench.measure.initiator import run_study
from xferbench.measure.serving import RateSearch
from xferbench.results.kinds import Invocation
from xferbench.results.model import Result, Stream, SweepPoint
from xferbench.sweep.arrivals import MAX_REQUESTS, Arrivals, most_requests
from xferbench.sweep.bounds import MAX_POINTS
from xferbench.sweep.case import Case, Schedule
from xferbench.sweep.routes import Hosts

_USUAL_REQUESTS, _SHORTEST_S, _LONGEST_S = 400, 1.0, 10.0
_TRACE_S = 60.0
_MAX_DUE_S = 30 * 86400
_REQUESTS_FOR_P99 = 100
# A trial of a search has as many requests as fit in this time back to back, within these bounds. Fewer may hold no
# long burst, and then pass at a rate that cannot be kept up.
_TRIAL_S, _FEWEST_TRIAL_REQUESTS, _MOST_TRIAL_REQUESTS = 3.0, 4000, 20_000


@dataclass(frozen=True, eq=False)
class Demand:
    """Holds the arrival time and the prompt length of each request that one point serves."""

    due_s: NDArray[np.float64]
    tokens: NDArray[np.int64]
    per_s: float


def poisson_demand(lengths: tuple[int, ...], per_s: float, options: KvOptions) -> Demand:
    """Draws Poisson arrivals. Their count is fixed first, so that the rate and the mix of lengths are exact."""
    seconds = options.duration or min(max(_USUAL_REQUESTS / per_s, _SHORTEST_S), _LONGEST_S)
    count = min(options.num_iter or max(len(lengths), round(per_s * seconds)), MAX_REQUESTS)
    generator = np.random.default_rng(options.seed)
    due_s = np.sort(generator.uniform(0, count / per_s, count))
    return Demand(due_s - due_s[0], generator.permutation(np.resize(lengths, count)), per_s)


def traced_demand(trace: Trace, per_s: float | None, options: KvOptions) -> Demand:
    """Returns the trace's first requests, at their recorded times or rescaled to `per_s` requests a second."""
    seconds = options.duration or _TRACE_S
    within = round(per_s * seconds) if per_s else int(trace.seconds.searchsorted(seconds))
    count = min(max(1, options.num_iter or within), len(trace.seconds), MAX_REQUESTS)
    # The part lasts until the next request that comes later, or for one mean gap beyond the trace's end.
    following = trace.seconds.searchsorted(trace.seconds[count - 1], side="right")
    span_s = trace.seconds[following] if following < len(trace.seconds) else trace.seconds[-1] + 1 / trace.per_s
    own_per_s = count / float(span_s)
    tokens = np.minimum(trace.tokens[:count], max(options.tokens or options.isl, default=trace.tokens.max()))
    return Demand(trace.seconds[:count] * own_per_s / (per_s or own_per_s), tokens, per_s or own_per_s)


def _trial_options(options: KvOptions, capacity_per_s: float) -> KvOptions:
    """Returns the options with the number of requests that every trial of a search serves."""
    fewest = _REQUESTS_FOR_P99 if options.duration else _FEWEST_TRIAL_REQUESTS
    count = min(max(capacity_per_s * (options.duration or _TRIAL_S), fewest), _MOST_TRIAL_REQUESTS)
    return replace(options, duration=None, num_iter=options.num_iter or round(count))


@dataclass(frozen=True, kw_only=True)
class LoadCase(KvCase):
    """Serves a stream of requests. Its buffers and the point's size fields are those of the longest prompt."""

    rate: float | None
    source: str
    # This takes a rate. It is called when needed, as a sweep's demands together could be large.
    demand: Callable[[Any, KvOptions], Demand]
    options: KvOptions
    wanted_requests: int

    def arrivals(self) -> Arrivals | None:
        if self.is_in_one_piece:
            return None
        if self.rate or not self.options.max_p99_ms:
            return self._arrivals(self.demand(self.rate, self.options))

        def draw(per_s: float, capacity_per_s: float) -> Arrivals:
            return self._arrivals(self.demand(per_s, _trial_options(self.options, capacity_per_s)))

        return RateSearch(**vars(draw(1, 0)), max_p99_ms=self.options.max_p99_ms, draw=draw)

    def _arrivals(self, demand: Demand) -> Arrivals:
        count = most_requests(self.lanes())
        lengths, which = np.unique(demand.tokens[:count], return_inverse=True)
        batches = np.array([self._batches(tokens) for tokens in lengths.tolist()], np.int64)
        return Arrivals((demand.due_s[:count] * 1e9).astype(np.int64), batches[which], demand.per_s)

    def _batches(self, tokens: int) -> list[int]:
        pairs = replace(self, kv_transfer=self.kv_transfer.changed(tokens=tokens)).pairs
        return [block_group.batch for pair in pairs for block_group in pair.block_groups]

    def blank_point(self) -> KvPoint:
        point = super().blank_point()
        point.rate, point.arrivals = self.rate, self.source
        point.max_p99_ms = self.options.max_p99_ms
        return point

    def reference(self) -> Case | None:
        """Returns the case of the same bytes in one block, if --max-p99-ms needs it to explain the bottleneck."""
        return super().reference() if self.options.max_p99_ms else None

    def add_stream(self, point: SweepPoint, stream: Stream) -> None:
        assert isinstance(point, KvPoint)
        point.stream = stream
        if point.max_p99_ms and not point.rate:
            if stream.missed_per_s is None:
                point.warnings.append("the search was cut short, so a higher rate may meet the bound too")
            return
        served = stream.requests // len(point.repeats_gb_s)
        if stream.latency_ms.p99 is None:
            point.warnings.append("p99 needs 100 requests; raise --duration, or give --num-iter")
        if served < self.wanted_requests and not stream.saturated:
            point.warnings.append(f"the stream was cut short after {served} of {self.wanted_requests} requests")


class LoadStudy(KvStudy):
    def __init__(self, options: KvOptions, warn: Callable[[str], None]) -> None:
        lengths = options.tokens or options.isl
        if options.beside:
            raise UsageError("a stream of requests does not run beside a model's work; drop --beside")
        if options.trace and lengths[1:]:
            raise UsageError("with --trace, --tokens is the length at which prompts are cut; give one")
        self._rates: tuple[float | None, ...] = options.rate or (None,)
        self._trace = read_load_trace(options, warn)
        counts = [options.num_iter or math.inf, len(self._trace.tokens) if self._trace else math.inf]
        if options.max_p99_ms and min(counts) < _REQUESTS_FOR_P99:
            raise UsageError(f"--max-p99-ms needs at least {_REQUESTS_FOR_P99} requests, and has {min(counts)}")
        # A search's number of requests is not known yet, so memory is sized for the most that it may serve.
        self._longest_run = _trial_options(options, math.inf) if options.max_p99_ms and not options.rate else options
        if self._trace is not None:
            parts = [traced_demand(self._trace, rate, self._longest_run).tokens for rate in self._rates]
            lengths = (max(int(part.max()) for part in parts),)
            if (count := min(map(len, parts))) < (total := len(self._trace.tokens)):
                first = f"the first {count}" if self._longest_run is options else f"at most the first {count}"
                warn(f"a point replays {first} of the trace's {total} requests; --duration sets how many")
        super().__init__(options, read_kv_transfers(for_longest_request(options, lengths), warn))
        self._lengths = lengths
        self.size_advice = "lower --tokens, which also cuts a trace's prompts, or raise --tp"

    def cases(self, hosts: Hosts) -> list[KvCase]:
        single_cases = super().cases(hosts)
        if len(single_cases) * len(self._rates) > MAX_POINTS:
            raise UsageError(f"the sweep has more than {MAX_POINTS} points; shorten its lists")
        return [self._under_load(case, rate) for case in single_cases for rate in self._rates]

    def _under_load(self, case: KvCase, rate: float | None) -> LoadCase:
        options, lengths = self.options, self._lengths or (case.kv_transfer.deployment.tokens,)
        if self._trace is not None:
            source = f"trace {Path(str(options.trace)).name}"
            demand: Callable[[Any, KvOptions], Demand] = functools.partial(traced_demand, self._trace)
        else:
            source = "Poisson arrivals"
            if len(lengths) > 1:
                source += f" of {' or '.join(map(str, sorted(lengths)))} tokens"
            demand = functools.partial(poisson_demand, lengths)
        drawn = demand(rate or (1 if options.max_p99_ms else None), self._longest_run)
        if drawn.due_s[-1] > _MAX_DUE_S:
            raise UsageError(f"the {len(drawn.due_s)} requests would take over 30 days to arrive; raise --rate")
        # The pool holds two of the longest requests, so that no request reuses the pages of the one before it.
        two_requests_bytes = 2 * max(pair.total_bytes for pair in case.pairs) * case.pool_shares
        pool = case.pool
        if not pool.is_limit:
            pool = replace(pool, size_bytes=max(pool.size_bytes, two_requests_bytes))
        served = replace(
            case, renew="prepare", schedule=Schedule(options.measure_time), pool=pool, wants_reference=False
        )
        wanted = options.num_iter or (round(rate * options.duration) if rate and options.duration else len(drawn.due_s))
        available = len(self._trace.tokens) if self._trace else wanted
        return LoadCase(
            **vars(served),
            rate=rate,
            source=source,
            demand=demand,
            options=options,
            wanted_requests=min(wanted, available),
        )


def run(options: KvOptions, invocation: Invocation) -> Result[Any]:
    warn = invocation.observer.warn
    study = LoadStudy(options, warn) if options.has_load else KvStudy(options, read_kv_transfers(options, warn))
    return run_study(study, invocation)
