"""Writes a plot's caption: where its figures come from, and what puts them in doubt."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from xferbench.judge.assess import find_doubts
from xferbench.present.hardware import SHARED_GPU, describe_setup
from xferbench.present.text import counted, printable
from xferbench.present.view import View
from xferbench.results.model import Result

_MAX_SENTENCES = 8  # for each of set-ups, suspects and findings
_MAX_RUNS_NAMED = 3

Runs = Sequence[tuple[str, Result[Any]]]


def describe_runs(view: View[Any], runs: Runs) -> list[str]:
    points = [point for _, result in runs for point in result.points if view.has_figures(point)]
    lines = _by_run(runs, lambda result: [_describe_run(view, result)], "set-up")
    lines += map(printable, view.notes(points))
    return [*lines, SHARED_GPU] if view.lacking_own_gpu(points) else lines


def describe_doubts(runs: Runs) -> list[str]:
    return _by_run(runs, _suspects, "suspect") + _by_run(runs, _findings, "finding")


def _describe_run(view: View[Any], result: Result[Any]) -> str:
    facts = [*describe_setup(result), result.started[:10]]
    if result.status != "ok":
        facts.append("unfinished" if result.status == "running" else f"run {result.status}")
    left_out = Counter(point.status for point in result.points if point.status != "ok")
    facts += [f"{counted(count, 'point')} {status}" for status, count in left_out.items()]
    if unverified := sum(view.has_figures(point) and not point.verified for point in result.points):
        facts.append(f"{counted(unverified, 'point')} not verified")
    return "; ".join(filter(None, facts))


def _suspects(result: Result[Any]) -> list[str]:
    return [f"Suspect: {suspect.evidence}" for suspect in result.suspects]


def _findings(result: Result[Any]) -> list[str]:
    return [f"In doubt, as {finding.title}: {finding.evidence}" for finding in find_doubts(result)]


def _by_run(runs: Runs, describe: Callable[[Result[Any]], list[str]], noun: str) -> list[str]:
    """Returns the first distinct sentences of `describe`. With several runs, each names those it is true of."""
    names_by_sentence: dict[str, list[str]] = {}
    for name, result in runs:
        for sentence in describe(result):
            names_by_sentence.setdefault(printable(sentence), []).append(name)
    lines = []
    for sentence, names in names_by_sentence.items():
        more = f" and {len(names) - _MAX_RUNS_NAMED} more" if names[_MAX_RUNS_NAMED:] else ""
        lines.append(f"{', '.join(names[:_MAX_RUNS_NAMED])}{more}: {sentence}" if len(runs) > 1 else sentence)
    if left_out := lines[_MAX_SENTENCES:]:
        lines[_MAX_SENTENCES:] = [f"The report names {counted(len(left_out), f'more {noun}')}."]
    return lines
