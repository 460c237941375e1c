"""Chooses one backend, memory type and set of sizes for all hosts, so that their rates can be compared."""

import itertools
from collections.abc import Callable, Mapping
from statistics import median

from xferbench import backends
from xferbench.errors import UsageError
from xferbench.kinds.cluster import schedule
from xferbench.kinds.cluster.inventory import HostInventory, Inventory
from xferbench.kinds.cluster.messages import MeasurePair
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.tasks import Fleet, Task, TaskMaker
from xferbench.results.cluster_point import ClusterPoint, PairTest
from xferbench.units import KIB, MIB

_LATENCY_BYTES = 64
# The bandwidth test's size, by the GB/s that a probe must reach. The steps are wide, so reruns pick the same size.
_LARGE_BYTES = {0.0: 256 * KIB, 0.25: 4 * MIB, 5.0: 64 * MIB}
_PROBE_TRANSFERS = 8

Probed = list[tuple[Task, ClusterPoint]]


def choose_transport(
    options: ClusterOptions, fleet: Fleet, inventories: Mapping[str, HostInventory], warn: Callable[[str], None]
) -> tuple[TaskMaker, int, Probed]:
    """Returns a maker of tasks with the chosen transport, the rounds that choosing took, and any wrong data seen."""
    request, rounds = MeasurePair(backends=options.backend, op="write"), 0
    hosts = [inventory.host for inventory in inventories.values()]
    choices = [options.backend]
    if backends.AUTO in options.backend:
        has_rdma = 2 * sum(bool(host.rdma_devices) for host in hosts) > len(hosts)
        names = ("verbs", "nixl", "tcp") if has_rdma else ("tcp",)
        choices = [tuple(name if given == backends.AUTO else given for given in options.backend) for name in names]
    if not (options.initiator_seg_type or options.target_seg_type):
        has_gpus = 2 * sum(bool(host.gpus) for host in hosts) > len(hosts)
        request.segs = ("vram", "vram") if has_gpus else ("dram", "dram")
    probed: Probed = []
    for choice in choices:
        request.backends, is_last = choice, choice == choices[-1]
        try:
            inventory = Inventory(inventories, options.device_list, {"tcp", "torch"}.isdisjoint(choice))
        except UsageError:
            if is_last:
                raise
            continue
        maker = TaskMaker(options, fleet, inventory, request)
        if is_last and options.has_sizes:
            break
        probed, cause = _probe(maker, fleet, options.op_type[0])
        rounds += 1
        if probed or is_last:
            break
        warn(f"{backends.AUTO} passed over {choice[options.backend.index(backends.AUTO)]}: {cause}")
    if options.has_sizes:
        request.sizes = options.block_sizes()
    else:
        rate_gb_s = median([point.bandwidth_gb_s for _, point in probed if point.bandwidth_gb_s] or [0])
        large_bytes = max(size for least, size in _LARGE_BYTES.items() if rate_gb_s >= least)
        request.sizes = (_LATENCY_BYTES, large_bytes)
    return maker, rounds, [(task, point) for task, point in probed if point.mismatch]


def _probe(maker: TaskMaker, fleet: Fleet, op: str) -> tuple[Probed, str | None]:
    """Runs a brief transfer in each pair of one round. Returns the points that moved data, and the first error."""
    rails, rounds = maker.inventory.rails, schedule.pair_rounds([*maker.inventory.hosts], is_quick=True)
    # In a small fleet, one NIC that is down can leave a round with no test that can run.
    for pairs, first_rail in itertools.product(rounds, range(len(rails))):
        tests = [PairTest(*pair, rails[number % len(rails)]) for number, pair in enumerate(pairs, first_rail)]
        if tasks := [maker.task(test, op, "survey") for test in tests if maker.can_run(test)]:
            break
    for task in tasks:
        task.request.sizes, task.request.count = (_LARGE_BYTES[0],), _PROBE_TRANSFERS
    outcomes = [(task, done) for task, done in zip(tasks, fleet.measure(tasks), strict=True) if done]
    probed = [(task, p) for task, done in outcomes for p in done.points if p.bandwidth_gb_s or p.mismatch]
    causes = (done.error or next((p.reason for p in done.points if p.reason), None) for _, done in outcomes)
    return probed, next(filter(None, causes), None)
