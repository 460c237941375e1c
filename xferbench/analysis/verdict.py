"""Whether a result can be trusted, what it reaches, and what holds it back."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from xferbench.analysis import conditions, gaps, topology
from xferbench.analysis.headlines import headlines_of
from xferbench.analysis.subject import Finding, Subject
from xferbench.results.model import Result
from xferbench.views.sheet import Sheet
from xferbench.views.text import counted, printable

_MAX_PRINTED_ROWS = 16
_ENDINGS = {"failed": "the run failed", "interrupted": "the run was interrupted", "running": "the run did not finish"}

# What makes the figures doubtful comes before what explains them.
_CHECKS = (
    conditions.find_debug_build,
    conditions.find_throttling,
    conditions.find_busy_machine,
    conditions.find_unstable_rate,
    topology.find_shared_gpu,
    topology.find_no_peer_access,
    topology.find_slow_pcie,
    topology.find_remote_numa,
    topology.find_slow_pair,
    topology.find_lopsided,
    gaps.find_gaps,
)


@dataclass(frozen=True)
class Verdict:
    summary: str
    is_sound: bool  # the run ended well, and all that it measured was verified
    headlines: Sheet
    findings: list[Finding]

    def lines(self, with_headlines: bool = True) -> list[str]:
        lines = [f"Verdict: {self.summary}"]
        if with_headlines and (rows := self.headlines.rows):
            lines += [f"  {line}" for line in replace(self.headlines, rows=rows[:_MAX_PRINTED_ROWS]).lines()]
            if hidden := len(rows[_MAX_PRINTED_ROWS:]):
                lines.append(f"  and {hidden} more, which `xferbench report -o FILE.html` lists")
        for finding in self.findings:
            lines += ["", *finding_lines(finding)]
        return list(map(printable, lines))


def finding_lines(finding: Finding) -> list[str]:
    return [f"Finding: {finding.title}", f"  evidence: {finding.evidence}", f"  remedy: {finding.remedy}"]


def assess(result: Result[Any]) -> Verdict:
    subject = Subject(result)
    findings = [finding for check in _CHECKS for finding in check(subject)]
    verified = sum(point.verified for point in subject.measured)
    counts = {"verified": verified, "measured but not verified": len(subject.measured) - verified}
    counts |= Counter(point.status for point in result.points if point.status != "ok")
    parts = [
        _ENDINGS.get(result.status, ""),
        ", ".join(f"{counted(count, 'point')} {state}" for state, count in counts.items() if count) or "no points",
        counted(len(findings), "finding") if findings else "no findings" * bool(subject.transfers),
        "no ceiling to judge by" if subject.transfers and not any(p.ceiling_gb_s for p in subject.transfers) else "",
    ]
    is_sound = result.status == "ok" and 0 < verified == len(subject.measured) and "failed" not in counts
    return Verdict("; ".join(filter(None, parts)), is_sound, headlines_of(subject), findings)
