"""Puts a verdict into words: the outcome, the parts that failed, and what was not tested."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xferbench.judge.assess import judge_result
from xferbench.judge.result_index import ResultIndex
from xferbench.judge.verdict import Finding, Part, Verdict
from xferbench.present.headlines import headlines_of
from xferbench.present.text import TextTable, counted, printable
from xferbench.results.grouping import grouped
from xferbench.results.model import Result

_MAX_PRINTED_ROWS = 16
_MAX_NAMED_PARTS = 3
_ENDINGS = {"failed": "the run failed", "interrupted": "the run was interrupted", "running": "the run did not finish"}
_NOUNS = {"gpu": "GPU", "nic": "NIC"}
_NO_HEADLINES = TextTable([], [])


@dataclass(frozen=True)
class VerdictText:
    """A verdict with the figures and the words that go with it."""

    verdict: Verdict
    extent: Sequence[str] = ()  # phrases that say how the run ended and how much it measured
    coverage: str = ""
    headlines: TextTable = _NO_HEADLINES
    findings_first: bool = False

    @property
    def summary(self) -> str:
        parts = self.verdict.parts
        failed = [part for part in parts if part.status == "fail"]
        hosts = list(dict.fromkeys(part.host for part in failed or parts if part.host))
        lead = f"{len(failed)} of {counted(len(parts), 'part')} failed"
        if self.verdict.outcome == "pass":
            lead = "no part failed"
        elif self.verdict.outcome == "inconclusive":
            unproven = [part for part in self.verdict.measured or parts if part.status != "pass"]
            is_partial = any(part.status in ("pass", "warn") for part in parts) or self.verdict.measured
            lead = f"{self._names(unproven)} not shown to be healthy" if is_partial else "no part could be tested"
            lead = lead if unproven and self.verdict.is_sound else "no part failed"
        where = f"{', '.join(hosts)}: " if 0 < len(hosts) <= _MAX_NAMED_PARTS else ""
        return "; ".join([f"{self.verdict.outcome.upper()}  {where}{lead}", *self.extent])

    @property
    def further_findings(self) -> list[Finding]:
        """The findings that add something to the parts."""
        return [finding for finding in self.verdict.findings if not finding.repeats_parts]

    @property
    def faults(self) -> list[tuple[str, Part]]:
        """The parts that failed and then those with a warning, each with its full name."""
        parts = [part for status in ("fail", "warn") for part in self.verdict.parts if part.status == status]
        return [(self._name(part, with_address=True), part) for part in parts]

    @property
    def scope(self) -> list[str]:
        """Lines that say what passed, what was not tested, and how much of the machine was measured."""
        parts = self.verdict.parts
        failed = {part.key for part in parts if part.status == "fail"}
        # A part's failure settles the doubts about it.
        still_open = (one for one in self.verdict.not_tested if not (one.blocks_pass and one.part.key in failed))
        by_reason = grouped(still_open, lambda one: one.seen)
        passed = _count([part for part in parts if part.status == "pass"])
        explained = {one.part.key for one in self.verdict.not_tested}
        rest = _count([p for p in parts if p.status == "untested" and p.kind != "host" and p.key not in explained])
        untested = [f"{self._names([one.part for one in alike])}: {reason}" for reason, alike in by_reason.items()]
        lines = [passed and f"passed: {passed}", *(f"not tested: {text}" for text in (*untested, rest) if text)]
        return list(filter(None, [*lines, self.coverage]))

    def fault_lines(self, bullet: str = "  ") -> Iterator[str]:
        for name, part in self.faults:
            yield f"{bullet}{name}  {'warning: ' if part.status == 'warn' else ''}{part.reason}"
            if part.remedy:
                yield f"    {bullet}remedy: {part.remedy}"

    def lines(self, with_headlines: bool = True) -> list[str]:
        lines = []
        if with_headlines and (rows := self.headlines.rows):
            lines += ["", *(f"  {line}" for line in replace(self.headlines, rows=rows[:_MAX_PRINTED_ROWS]).lines())]
            if hidden := len(rows[_MAX_PRINTED_ROWS:]):
                lines.append(f"  and {hidden} more, which `xferbench report -o FILE.html` lists")
        findings = [line for finding in self.further_findings for line in ("", *finding_lines(finding))]
        lines = findings + lines if self.findings_first else lines + findings
        scope = [f"  {line}" for line in self.scope]
        return list(map(printable, [f"Verdict: {self.summary}", *self.fault_lines(), *scope, *lines]))

    def _name(self, part: Part, with_address: bool = False) -> str:
        is_ambiguous = part.kind in _NOUNS and any(other.host != part.host for other in self.verdict.parts)
        name = f"{part.name} on {part.host}" if is_ambiguous else part.name
        address = "" if part.address in name else part.address
        details = ", ".join(filter(None, [address, part.serial and f"serial {part.serial}"]))
        return f"{name} ({details})" if with_address and details else name

    def _names(self, parts: Sequence[Part]) -> str:
        parts = list({part.key: part for part in parts}.values())
        return ", ".join(map(self._name, parts)) if len(parts) <= _MAX_NAMED_PARTS else _count(parts)


def _count(parts: Sequence[Part]) -> str:
    return ", ".join(counted(n, _NOUNS.get(kind, kind)) for kind, n in Counter(part.kind for part in parts).items())


def finding_lines(finding: Finding) -> list[str]:
    return [f"Finding: {finding.title}", f"  evidence: {finding.evidence}", f"  remedy: {finding.remedy}"]


def word_verdict(result: Result[Any]) -> VerdictText:
    index, verdict = ResultIndex(result), judge_result(result)
    verified = sum(point.verified for point in index.measured)
    counts = {"verified": verified, "measured but not verified": len(index.measured) - verified}
    counts |= Counter(point.status for point in result.points if point.status != "ok")
    points = ", ".join(f"{counted(count, 'point')} {state}" for state, count in counts.items() if count)
    is_fleet = index.view.fleet is not None
    extent = [
        counted(len(result.suspects), "suspect") if result.suspects else "",
        f"{counted(len(result.hosts), 'host')} joined" if is_fleet else "",
        _ENDINGS.get(result.status, ""),
        points or "no points",
    ]
    measured, gpus = (sum(part.kind == "gpu" for part in parts) for parts in (verdict.measured, verdict.parts))
    coverage = ""
    if measured < gpus and not is_fleet:
        coverage = f"{measured} of {counted(gpus, 'GPU')} measured; `xferbench check` tests them all"
    return VerdictText(verdict, list(filter(None, extent)), coverage, headlines_of(index), is_fleet)
