"""Derives facts about the fabric that are not faults: its leaf switches, oversubscription and changes in speed."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median

from xferbench.kinds.cluster.blame import Blame
from xferbench.kinds.cluster.topology import Topology
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.model import FabricFacts

_FEWEST_SHARED_PAIRS = 4  # fewer pairs that were slow only when run concurrently may be noise


def describe_fabric(found: Blame, topology: Topology, points: Sequence[ClusterPoint]) -> FabricFacts:
    baseline = found.baseline
    facts = FabricFacts(leaves=topology.leaves, is_inferred=not topology.leaves)
    facts.one_flow_share = min(baseline.crossing_shares.values(), default=None)
    facts.slowed_to = min(baseline.slowed_to.values(), default=None)
    by_leaf: dict[str, list[float]] = defaultdict(list)
    for point in points:
        if point.pattern == "uplinks" and (share := baseline.plain_share(point)):
            by_leaf[topology.leaf_of[point.sender]].append(share)
    if by_leaf:
        facts.oversubscription = round(max(1 / median(map(fmean, by_leaf.values())), 1), 1)
    if topology.leaves:
        return facts
    for rail in found.rails:
        if not facts.leaves and len(names := dict.fromkeys(rail.leaf_of.values())) > 1:
            facts.leaves = {
                f"leaf of {name}": [h for h, leaf in rail.leaf_of.items() if leaf == name] for name in names
            }
        if len(recovered := rail.recovered()) >= _FEWEST_SHARED_PAIRS:
            # Each step's flows are averaged, since ECMP hashing divides the uplinks unevenly among them.
            by_step: dict[int, list[float]] = {run.step: [] for run in recovered}
            for run in rail.runs:
                if run.step in by_step and run.fault and not run.fault.is_for_latency:
                    by_step[run.step].append(baseline.plain_share(run.fault) or 1)
            share = median([fmean(shares) for shares in by_step.values() if shares] or [1])
            facts.oversubscription = max(round(1 / share, 1), facts.oversubscription or 1)
    return facts
