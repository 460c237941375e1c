"""Keeps one run of xferbench open, and measures its one case again for each line of input."""

import json
import signal
import sys

import xferbench
from xferbench.measure.initiator import run_study
from xferbench.results.kinds import Invocation
from xferbench.results.model import Point, SweepPoint
from xferbench.results.observer import Observer
from xferbench.sweep.case import Case
from xferbench.sweep.routes import Hosts
from xferbench.sweep.study import SweepStudy

_MAX_TURNS = 1000


class _RepeatedStudy(SweepStudy):
    def cases(self, hosts: Hosts) -> list[Case]:
        return super().cases(hosts) * _MAX_TURNS


class _TurnTaker(Observer):
    is_over = False

    def recorded(self, index: int, point: Point) -> None:
        if self.is_over or point.status != "ok":
            return
        assert isinstance(point, SweepPoint)
        if point.latency_us is None:  # only a part of a long point
            return
        turn_s = point.seconds / point.transfers
        figures = {"gb_s": point.bandwidth_gb_s, "latency_us": point.latency_us.p50}
        print(json.dumps(figures | {"turn_us": turn_s * 1e6, "turn_ns": turn_s * 1e9}), flush=True)
        if not sys.stdin.readline():
            self.is_over = True
            signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    study = _RepeatedStudy(xferbench.Sweep(**json.loads(sys.argv[1])))
    sys.exit(run_study(study, Invocation(observer=_TurnTaker(), may_fork=True)).error)
