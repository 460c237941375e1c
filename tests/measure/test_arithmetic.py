"""The real loop and the real sums, under a clock that only the transfers advance."""

import ctypes
import threading
import time

import pytest

from xferbench.core.loop import Burst, Loop, by_round, wall_seconds
from xferbench.core.transfer import Transfer
from xferbench.errors import RunError
from xferbench.measure import statistics
from xferbench.measure.samples import PointSamples
from xferbench.results.model import SweepPoint
from xferbench.sweep.case import Case, Flow

MS = 1_000_000


class FakeClock:
    """Each thread has a time of its own that starts at 0, as if they ran side by side."""

    def __init__(self):
        self.now_ns = {}
        self.reads = 0
        self._callback = ctypes.CFUNCTYPE(ctypes.c_uint64)(self._read)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _read(self):
        self.reads += 1
        return self.now_ns[threading.get_ident()]

    def advance(self, ns):
        self.now_ns[threading.get_ident()] += ns


class FakeTransfer(Transfer):
    def __init__(self, clock, post_ns, wait_ns=0):
        super().__init__("fake")
        self.clock, self.post_ns, self.wait_ns = clock, post_ns, wait_ns
        self.slots, self.in_flight, self.most_in_flight = [], 0, 0

    def enter_thread(self):
        self.clock.now_ns[threading.get_ident()] = 0

    def post(self, slot):
        self.clock.advance(self.post_ns)
        self.slots.append(slot)
        self.in_flight += bool(self.wait_ns)
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        return not self.wait_ns

    def poll(self):
        self.clock.advance(self.wait_ns)
        self.in_flight -= 1
        return True


def measure(lane_times_ns, count=100, flows=1, **shape):
    case = Case(
        backend="fake", op="write", initiator_seg="dram", target_seg="dram",
        flows=tuple(Flow(n, n) for n in range(flows)), **shape,
    )  # fmt: skip
    lanes, clock = case.lanes(), FakeClock()
    transfers = [FakeTransfer(clock, *times) for times in lane_times_ns]
    loop, tally, point = Loop(clock.address), PointSamples(case), SweepPoint(**case.point_fields())
    tally.begin_repeat()
    tally.add_window([count] * len(lanes), loop.run([Burst(each, 1, 0, count) for each in transfers]))
    timed = loop.run([Burst(each, 1, 0, count, time_each=True) for each in transfers])
    tally.add_latencies(timed, timed, [5000])
    tally.fill_in(point)
    return point


def test_a_billion_bytes_in_a_second_is_one_gb_s():
    point = measure([(10 * MS,)], block_bytes=2_500_000, batch=4)
    assert (point.transfers, point.bytes, point.seconds, point.bandwidth_gb_s) == (100, 10**9, 1.0, 1.0)
    assert (point.latency_us.p50, point.prepare_us) == (10_000, 5)


def test_a_queued_transfers_time_includes_its_wait_behind_the_others():
    clock = FakeClock()
    transfer = FakeTransfer(clock, post_ns=1, wait_ns=10)
    (timing,) = Loop(clock.address).run([Burst(transfer, 1, 0, 4, depth=2, time_each=True)])
    assert (timing.post_ns.tolist(), timing.total_ns.tolist()) == ([1, 1, 1, 1], [12, 22, 22, 21])


def test_four_threads_keep_the_latency_and_quadruple_the_bandwidth():
    one, four = measure([(MS,)], block_bytes=10**6), measure([(MS,)] * 4, block_bytes=10**6, threads=4)
    assert one.latency_us.mean == four.latency_us.mean == 1000
    assert (one.bandwidth_gb_s, four.bandwidth_gb_s, four.latency_us.samples) == (1, 4, 400)


def test_two_pairs_total_all_bytes_over_the_shared_wall_time():
    point = measure([(MS,), (4 * MS,)], flows=2, block_bytes=10**6)
    assert point.bandwidth_gb_s == pytest.approx(0.5)
    assert [share.bandwidth_gb_s for share in point.shares] == pytest.approx([0.25, 0.25])


def test_the_clock_stops_at_completion_rather_than_at_the_post():
    point = measure([(1000, 9000)], block_bytes=10_000)
    assert (point.bandwidth_gb_s, point.latency_us.p99, point.post_us) == (pytest.approx(1), 10, 1)


def test_ping_pong_reports_the_round_trip_and_its_half():
    point = measure([(2 * MS,)], block_bytes=10**6, traffic="ping-pong")
    assert (point.round_trip_us.p50, point.latency_us.p50, point.transfers, point.bandwidth_gb_s) == (
        2000,
        1000,
        200,
        1,
    )


def test_a_burst_reads_the_clock_twice_keeps_to_its_depth_and_rotates():
    clock = FakeClock()
    transfer = FakeTransfer(clock, 1, 1)
    (timing,) = Loop(clock.address).run([Burst(transfer, slots=4, first_slot=3, count=7, depth=3)])
    assert (clock.reads, timing.done, transfer.most_in_flight, transfer.in_flight) == (2, 7, 3, 0)
    assert transfer.slots == [3, 0, 1, 2, 3, 0, 1]


def test_each_round_lasts_until_its_transfers_are_done_and_no_time_is_left_out():
    clock = FakeClock()
    timings = Loop(clock.address).run([Burst(FakeTransfer(clock, MS, 4 * MS), 1, 0, count=2, rounds=3)])
    assert wall_seconds(timings) == 0.03
    assert [wall_seconds(lanes) for lanes in by_round(timings)] == [0.01] * 3


def test_stop_ends_an_endless_native_burst():
    from xferbench.core.transfer import NativeTransfer

    loop = Loop()
    threading.Timer(0.05, loop.stop).start()  # runs only because the loop has let go of the GIL
    with pytest.raises(RunError, match="stopped"):
        loop.run([Burst(NativeTransfer("", None, "xb_null_post"), 1, 0, count=1 << 60)])


def test_percentiles_are_exact_and_absent_without_enough_samples():
    latency = statistics.latency_of([1000 * n for n in range(200, 0, -1)])
    assert (latency.p50, latency.p99, latency.max, latency.mean) == (100, 198, 200, 100.5)
    assert statistics.latency_of([1000] * 99).p99 is None
    assert statistics.latency_of([1000] * 2).p50 is None


def test_a_step_is_unstable_and_one_hiccup_is_not():
    assert statistics.is_unstable([10] * 5 + [5] * 5)
    assert not statistics.is_unstable([10] * 9 + [1])
    assert statistics.is_quiet([10, 10.1, 9.9, 10, 10])
    assert not statistics.is_quiet([10, 12, 8, 10, 10])


def test_a_point_counts_the_context_switches_on_the_clock_once():
    class Sleeper(Transfer):
        def enter_thread(self):
            for _ in range(50):
                time.sleep(1e-4)

        def post(self, slot):
            time.sleep(1e-3)
            return True

    case = Case(
        backend="fake", op="write", initiator_seg="dram", target_seg="dram", block_bytes=1, batch=1, flows=(Flow(0, 0),)
    )  # fmt: skip
    samples, point = PointSamples(case), SweepPoint(**case.point_fields())
    samples.begin_repeat()
    for timings in by_round(Loop().run([Burst(Sleeper(""), 1, 0, count=4, rounds=3)])):
        samples.add_window([4], timings)
    samples.fill_in(point)
    assert 6 <= point.context_switches - point.preemptions < 24  # twelve sleeps, give or take a loaded machine
