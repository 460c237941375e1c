"""From the points so far to the suspects, and to the jobs that must run before more can be named."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from xferbench.kinds.cluster.blame_gpus import blame_gpus
from xferbench.kinds.cluster.blame_network import NetworkBlame
from xferbench.kinds.cluster.inventory import Inventory
from xferbench.kinds.cluster.point import ClusterPoint
from xferbench.kinds.cluster.schedule import Job
from xferbench.kinds.cluster.standards import RETESTS, History, Standards, gpus_of, job_of, share_of_limit
from xferbench.present.verdict.health import is_under_its_limit
from xferbench.results.model import Suspect


@dataclass(frozen=True)
class Blame:
    suspects: list[Suspect]
    retests: list[Job]
    forgiven: int  # jobs that were bad at first, and passed alone


def blame(points: Sequence[ClusterPoint], inventory: Inventory, standards: Standards, lost: Collection[str]) -> Blame:
    """What a `lost` host did badly is left out, as it cannot be measured again."""
    histories = {
        job: history
        for job, history in standards.histories(points).items()
        if not (history.fault and (job.sender in lost or job.receiver in lost))
    }
    suspects, retests = blame_gpus({job: each for job, each in histories.items() if job.gpus}, inventory, standards)
    # A GPU's slow way to its host explains whatever is slow through it.
    slow_gpus = {
        (job.sender, gpu)
        for job, history in histories.items()
        if job.gpus and None in job.gpus and history.fault
        for gpu in job.gpus
        if gpu is not None
    }
    between = {
        job: history
        for job, history in histories.items()
        if not job.gpus and not (history.fault and slow_gpus.intersection(_gpu_ends(history.fault)))
    }
    working = {point.initiator_nic for point in points if point.status == "ok" and point.sender != point.receiver}
    suspects += _dead_rails(between, working)
    network = NetworkBlame(
        {job: each for job, each in between.items() if job.nic in working}, inventory, standards, lost
    )
    suspects += network.suspects
    retests += network.retests
    for found in _under_the_limit(points, standards, lost):
        if isinstance(found, Suspect):
            suspects.append(found)
        else:
            retests.append(found)
    forgiven = sum(any(history.faults) and not history.fault for history in histories.values())
    return Blame([*inventory.lacking(), *suspects], retests, forgiven)


def _gpu_ends(point: ClusterPoint) -> Iterator[tuple[str, int | None]]:
    return zip((point.initiator_host, point.target_host), gpus_of(point), strict=True)


def _dead_rails(histories: dict[Job, History], working: Collection[str | None]) -> list[Suspect]:
    reasons = {job.nic: each.fault.reason for job, each in histories.items() if job.nic not in working and each.fault}
    return [
        Suspect(kind="link", nic=nic, evidence=f"no pair works{_on(nic)}, so no host can be singled out ({reason})")
        for nic, reason in reasons.items()
    ]


def _under_the_limit(
    points: Sequence[ClusterPoint], standards: Standards, lost: Collection[str]
) -> Iterator[Suspect | Job]:
    """Hosts that are all slow agree with each other. Their median pair runs alone, as a thin fabric is no fault."""
    retested = [point for point in points if point.stage == "retest"]
    named = set()
    for key, alike in standards.peers.items():
        alike = [p for p in alike if p.stage == "survey" and p.sender not in lost and p.receiver not in lost]
        if not (usual := [point for point in alike if not standards.is_bad(point)]):
            continue
        typical = sorted(usual, key=lambda point: point.bandwidth_gb_s or 0)[len(usual) // 2]
        job = job_of(typical)
        if not is_under_its_limit(typical):
            continue
        again = [point for point in retested if job_of(point) == job and standards.class_of(point) == key]
        if not all(map(is_under_its_limit, again)):
            continue
        in_all = set(job[:2]).intersection(*({point.sender, point.receiver} for point in alike))
        host = in_all.pop() if len(in_all) == 1 else None
        if len(again) < RETESTS:
            yield job
        elif (host, job.nic) not in named:
            named.add((host, job.nic))
            who = f"{host}, which is like no other host," if host else "the whole fleet"
            evidence = f"{who} runs at {share_of_limit(typical)}{_on(job.nic)}, and so does a pair alone"
            kind = "link" if host is None else "nic" if job.nic else "host"
            yield Suspect(kind=kind, host=host, nic=job.nic, evidence=evidence)  # type: ignore[arg-type]


def _on(nic: str | None) -> str:
    return f" on {nic}" if nic else ""
