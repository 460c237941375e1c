"""The timed loop as a queue, on a clock that only the test moves."""

import collections
import ctypes
import math

import numpy as np
import pytest

from xferbench.backends.contract import Job
from xferbench.core.loop import Burst, Loop
from xferbench.core.transfer import Blocks, Transfer
from xferbench.kinds.kv.load import poisson_demand
from xferbench.kinds.kv.options import KvOptions
from xferbench.measure import passes
from xferbench.measure.serving import StreamSamples, find_rate, meets_bound, serve_in_parts
from xferbench.sweep.arrivals import Draws, jobs_by_request

SERVICE_NS = 10_000


class FixedService(Transfer):
    """Each transfer takes SERVICE_NS, however many are in flight."""

    def __init__(self, due_ns):
        super().__init__("fixed")
        self.now_ns, self.ends_ns, self.waiting_ns, self.looks = 1, collections.deque(), collections.deque(due_ns), 0
        self.clock = ctypes.CFUNCTYPE(ctypes.c_uint64)(self.read_clock)

    def read_clock(self):
        self.looks += 1
        if self.looks > 2 and self.waiting_ns and not self.ends_ns:  # the loop is idle
            self.now_ns = max(self.now_ns, 1 + self.waiting_ns[0])
        return self.now_ns

    def post(self, slot):
        assert self.now_ns >= 1 + self.waiting_ns.popleft()
        self.ends_ns.append(self.now_ns + SERVICE_NS)
        return False

    def poll(self):
        self.looks = 0
        if self.waiting_ns and self.now_ns < 1 + self.waiting_ns[0] < self.ends_ns[0]:
            self.now_ns = 1 + self.waiting_ns[0]
            return False
        self.now_ns = self.ends_ns.popleft()
        return True


def serve(load, count, depth=1, part_sizes=None):
    demand = poisson_demand((1,), load * 1e9 / SERVICE_NS, KvOptions(model="any", num_iter=count, seed=1))
    due_ns = (demand.due_s * 1e9).astype(np.int64)

    def serve_part(_, part_due_ns):
        service, size = FixedService(part_due_ns.tolist()), len(part_due_ns)
        burst = Burst(service, size, 0, size, depth, time_each=True, due_ns=part_due_ns.astype(np.uint64))
        if part_sizes is not None:
            part_sizes.append(size)
        return Loop(ctypes.cast(service.clock, ctypes.c_void_p).value).run([burst])

    *_, latencies_ns = serve_in_parts(due_ns, np.full(count, SERVICE_NS / depth), serve_part)
    tally = StreamSamples(depth)
    tally.add(due_ns, latencies_ns, demand.per_s, depth * 1e9 / SERVICE_NS)
    return tally.stream()


def share_of_waits_within(load, wait):
    """Erlang's formula for M/D/1, with the wait in service times."""
    terms = ((load * (k - wait)) ** k / math.factorial(k) * math.exp(load * (wait - k)) for k in range(int(wait) + 1))
    return (1 - load) * math.fsum(terms)


@pytest.mark.parametrize(("load", "count", "tolerance"), [(0.5, 20_000, 0.03), (0.9, 100_000, 0.1)])
def test_latencies_match_the_theory_of_a_queue_with_fixed_service(load, count, tolerance):
    stream = serve(load, count)
    mean, p50, p99 = (getattr(stream.latency_ms, name) * 1e6 / SERVICE_NS for name in ("mean", "p50", "p99"))
    assert mean == pytest.approx(1 + load / (2 * (1 - load)), rel=tolerance)  # Pollaczek and Khinchine
    assert share_of_waits_within(load, p50 - 1) == pytest.approx(0.5, abs=tolerance / 3)
    # Erlang's sum loses its digits in the far tail, where the exponential limit is exact.
    decay = {0.5: 1.25643, 0.9: 0.207147}[load]  # solves load * (e^decay - 1) = decay
    weight = (1 - load) / (load * math.exp(decay) - 1)
    assert p99 == pytest.approx(1 + math.log(weight / 0.01) / decay, rel=2 * tolerance)
    assert stream.load_percent == pytest.approx(100 * load)
    assert stream.completed_per_s == pytest.approx(stream.offered_per_s, rel=0.001)
    assert not stream.saturated


@pytest.mark.parametrize("services", [2.5, 5, 20, 1000])
def test_the_rate_found_meets_the_bound_and_a_quarter_more_does_not(services):
    tried = []

    def passes_at(load):
        tried.append(load)
        return meets_bound(serve(load, 400), services * SERVICE_NS / 1e6)

    missed = find_rate(passes_at, 0.7, 0.05)
    found = tried[-1]
    assert len(tried) <= 10 and found < missed < 1.25 * found
    assert passes_at(found) and passes_at(1.05 * found) and not passes_at(1.25 * found)


@pytest.mark.parametrize("stalled", range(8))
def test_a_stall_during_one_trial_does_not_lower_the_rate_found(stalled):
    tried = []
    missed = find_rate(lambda per_s: tried.append(per_s) or (per_s <= 100 and len(tried) != stalled + 1), 70, 5)
    assert tried[-1] <= 100 < missed < 1.25 * tried[-1]


def test_a_search_steps_down_when_its_answer_fails_and_gives_up_at_the_lowest_rate():
    tried = []
    find_rate(lambda per_s: tried.append(per_s) or per_s <= (100 if len(tried) < 6 else 80), 70, 5)
    assert 70 < tried[-1] <= 80
    tried.clear()
    assert find_rate(lambda per_s: bool(tried.append(per_s)), 80, 15) == 20
    assert tried == [80, 40, 20]


def test_an_overload_is_saturated_and_its_latency_counts_the_queue():
    stream = serve(2, 1000)
    assert stream.saturated
    assert stream.completed_per_s == pytest.approx(1e9 / SERVICE_NS, rel=0.01)
    assert stream.latency_ms.max == pytest.approx(500 * SERVICE_NS / 1e6, rel=0.01)


@pytest.mark.parametrize(("load", "depth"), [(0.5, 1), (0.95, 1), (2, 1), (1.5, 4)])
def test_a_stream_in_parts_has_the_latencies_of_a_whole_one(monkeypatch, load, depth):
    whole, part_sizes = serve(load, 2000, depth), []
    monkeypatch.setattr(passes, "PART_S", 100 * SERVICE_NS / 1e9)
    assert serve(load, 2000, depth, part_sizes) == whole
    assert len(part_sizes) > 10 and max(part_sizes) <= 100 * depth + 1


def test_arrivals_do_not_wait_for_completions():
    stream = serve(8, 1000, depth=64)
    assert stream.latency_ms.max == SERVICE_NS / 1e6
    assert not stream.saturated


def test_each_request_draws_the_next_blocks_of_each_area():
    ring = np.arange(6, dtype=np.uint64).reshape(2, 3)
    parts = [Job("write", Blocks(size, ring, ring + 100)) for size in (8, 16)]
    jobs = jobs_by_request(parts, [Draws(1, [2, 1, 3]), Draws(0, [1, 0, 2])])
    assert [[job.blocks.local.tolist() for job in jobs(request)] for request in range(3)] == [
        [[[1, 2]], [[0]]],
        [[[3]]],
        [[[4, 5, 0]], [[1, 2]]],
    ]
    assert jobs(2)[0].blocks.remote.tolist() == [[104, 105, 100]]
