"""The types of a verdict, and the rules that turn evidence into the statuses of parts and into an outcome."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from xferbench.results.grouping import grouped

Status = Literal["pass", "warn", "fail", "untested"]
Outcome = Literal["pass", "fail", "inconclusive"]
PartKind = Literal["host", "gpu", "nic", "link", "switch", "path"]


@dataclass(frozen=True)
class Part:
    """Something that can be repaired or replaced. A device's own links and memory count as that device."""

    host: str
    kind: PartKind
    name: str  # such as "GPU 5", "mlx5_3" or "eth1"
    status: Status = "untested"
    reason: str = ""
    remedy: str = ""
    address: str = ""  # on the PCI bus
    serial: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        """Identifies the part. Two processes may number one GPU differently, so a GPU goes by its address."""
        return self.host, self.kind, (self.kind == "gpu" and self.address) or self.name


@dataclass(frozen=True)
class Evidence:
    """One observation about one part. With the status "untested", it says what could not be tested, and why."""

    part: Part
    status: Status
    seen: str  # reads after the part's name, such as "PCIe link is x8 of x16"
    remedy: str = ""
    code: str = ""  # with a code, a warning or a failure is also listed as a Finding, for scripts
    title: str = ""  # that Finding's title
    blocks_pass: bool = False  # it leaves in doubt whether the part is healthy, whatever else speaks for it
    slows: tuple[Part, ...] = ()  # other parts whose transfers it slows, such as the devices below a PCIe switch


@dataclass(frozen=True)
class Finding:
    code: str  # an identifier that scripts can rely on
    title: str
    evidence: str
    remedy: str
    about_hardware: bool = False  # it rules out a pass; if false, it is about the run's settings or other load
    repeats_parts: bool = False  # the verdict's parts already say all of it


@dataclass(frozen=True)
class Verdict:
    """What a result, or a description of hosts, shows about the hardware."""

    outcome: Outcome
    parts: list[Part]
    findings: list[Finding]
    not_tested: list[Evidence] = field(default_factory=list)  # the checks that could not be made
    measured: list[Part] = field(default_factory=list)  # the parts that the command set out to measure
    is_sound: bool = True  # the run ended well, and all that it measured was verified


def decide(
    parts: Iterable[Part],
    evidence: Iterable[Evidence],
    findings: Iterable[Finding] = (),
    measured: Iterable[Part] = (),
    is_sound: bool = True,
) -> Verdict:
    """Gives each part the worst status of its evidence, and the whole an outcome."""
    wanted, observations = {part.key: part for part in measured}, list(dict.fromkeys(evidence))
    named = grouped([*parts, *wanted.values(), *(one.part for one in observations)], lambda part: part.key)
    by_part = grouped(observations, lambda one: one.part.key)
    judged = [_judged(same[0], by_part.get(key, [])) for key, same in named.items()]
    # A part with a warning about its design still counts as passed, if it also showed that it works.
    passed = {key for key, own in by_part.items() if _has_passed(own)}
    listed = _merged([*findings, *_as_findings(observations, len({part.host for part in judged}) > 1)])
    is_in_doubt = any(one.blocks_pass for one in observations) or any(finding.about_hardware for finding in listed)
    outcome: Outcome = "inconclusive"
    if any(part.status == "fail" for part in judged):
        outcome = "fail"
    elif is_sound and passed and passed >= wanted.keys() and not is_in_doubt:
        outcome = "pass"
    not_tested = [one for one in observations if one.status == "untested"]
    return Verdict(outcome, judged, listed, not_tested, [part for part in judged if part.key in wanted], is_sound)


def _has_passed(evidence: Sequence[Evidence]) -> bool:
    return any(one.status == "pass" for one in evidence) and not any(one.blocks_pass for one in evidence)


def _judged(part: Part, evidence: Sequence[Evidence]) -> Part:
    statuses = {one.status for one in evidence}
    status: Status = "pass" if _has_passed(evidence) else "untested"
    status = "fail" if "fail" in statuses else "warn" if "warn" in statuses else status
    deciding = [one for one in evidence if one.status == status]
    reason = "; ".join(dict.fromkeys(one.seen for one in deciding)) or "not measured"
    remedies = dict.fromkeys(one.remedy for one in deciding if one.remedy and status != "pass")
    return replace(part, status=status, reason=reason, remedy="; ".join(remedies))


def _as_findings(evidence: Sequence[Evidence], names_hosts: bool) -> Iterable[Finding]:
    for one in evidence:
        if one.code and one.status in ("warn", "fail"):
            name = f"{one.part.name} on {one.part.host}" if names_hosts and one.part.kind != "host" else one.part.name
            yield Finding(one.code, one.title, f"{name}: {one.seen}", one.remedy, one.status == "fail", True)


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """Merges findings with the same code and title, and numbers their evidence and remedies where those differ."""
    by_code = grouped(dict.fromkeys(findings), lambda finding: (finding.code, finding.title))
    return [
        replace(
            alike[0],
            evidence=_numbered([finding.evidence for finding in alike]),
            remedy=_numbered([finding.remedy for finding in alike]),
            about_hardware=any(finding.about_hardware for finding in alike),
            repeats_parts=all(finding.repeats_parts for finding in alike),
        )
        for alike in by_code.values()
    ]


def _numbered(texts: Sequence[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else "; ".join(f"({n}) {text}" for n, text in enumerate(texts, 1))
