"""Finds a point's fastest engine by timing each candidate briefly."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from xferbench.errors import Unavailable
from xferbench.measure.pace import brief_rate_gb_s
from xferbench.measure.pairing import Pairing
from xferbench.measure.runner import BackendRunner
from xferbench.sweep.case import Case

# Hot engines differ by whole factors, and a neighbour on the core can halve one for milliseconds.
_HOT_ROUNDS = 3
_HOPELESS_RATIO = 3


@dataclass(frozen=True)
class Trial:
    winner: str | None  # None for a backend without engines
    plain_copies_gb_s: dict[str, float]  # of the candidates that ceilings are measured with


def try_engines(pairing: Pairing, candidates: Sequence[str], case: Case, renew: str | None, burst_s: float) -> Trial:
    """On the lanes that are arranged now. A lone candidate wins untried."""
    rates_gb_s: dict[str, float] = {}
    plain_copies_gb_s: dict[str, float] = {}
    rounds = 0 if len(candidates) < 2 else _HOT_ROUNDS if case.cache == "hot" else 1
    for engine in list(candidates) * rounds:
        if rates_gb_s.get(engine, math.inf) * _HOPELESS_RATIO < max(rates_gb_s.values(), default=0):
            continue
        with contextlib.suppress(Unavailable):
            runner = BackendRunner(pairing, engine, case.depth, renew)
            pairing.watchdog.enter(f"trying the {engine} engine", pairing.gpu_allowance_s)
            rates_gb_s[engine] = max(brief_rate_gb_s(runner, burst_s), rates_gb_s.get(engine, 0.0))
            if runner.transfers[0].is_plain_copy:
                plain_copies_gb_s[engine] = rates_gb_s[engine]
            runner.close()
    return Trial(max(candidates, key=lambda engine: rates_gb_s.get(engine, 0.0), default=None), plain_copies_gb_s)
