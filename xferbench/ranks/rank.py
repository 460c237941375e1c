"""One rank of a command. A second thread works, so that this one can leave even if that one is stuck."""

import dataclasses
import importlib
import json
import os
import sys
import threading
import time

import xferbench
from xferbench import interrupts, tracebacks
from xferbench.control.launchers import Seat
from xferbench.control.messages import Failure
from xferbench.ranks import messages
from xferbench.ranks.link import Link
from xferbench.ranks.options import RankOptions
from xferbench.system import processes
from xferbench.system.address import Address

BRIEFING_VARIABLE = "XFERBENCH_RANK"
_START_ALLOWANCE_S = 120.0  # for torch to load from a cold disk, and for a driver to wake eight GPUs
_WATCH_INTERVAL_S = 0.02


def briefing(seat: Seat, token: str | None, options: RankOptions) -> str:
    """What a spawned rank needs. It goes in the environment, which other users cannot read, unlike the arguments."""
    kind = type(options)
    place = [seat.rank, seat.size, seat.local_rank]
    return json.dumps([place, seat.address, token, kind.__module__, kind.__name__, options.changed()])


def take_part(seat: Seat, token: str | None, options: RankOptions) -> messages.Stop:
    """Gives the hub's last word, which for a job that ran is the exit status of rank 0."""
    agreed = dataclasses.replace(options, rendezvous=None, ranks=None)
    link = Link(seat, token, options.timeout, ["xferbench", xferbench.__version__, options.kind, *agreed.arguments()])
    threading.Thread(target=_work, args=(link, options), name="rank", daemon=True).start()
    while link.stop is None:
        if interrupts.take():
            link.send(messages.Interrupted())
            link.close()
            raise KeyboardInterrupt
        time.sleep(_WATCH_INTERVAL_S)
    return link.stop


def _work(link: Link, options: RankOptions) -> None:
    try:
        with link.doing("starting", _START_ALLOWANCE_S):
            import torch

            from xferbench.ranks.campaign import run_cases
            from xferbench.ranks.group import Group
            from xferbench.results.host import loaded_libraries

            group = Group(link, options)
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(max(1, min(torch.get_num_threads(), int(group.cores_per_rank))))
            # Each workload keeps its `plan` in a module `case` beside its options.
            workload = importlib.import_module(f"{type(options).__module__.rpartition('.')[0]}.case")
            cases = workload.plan(group, options)
            group.host.libraries = loaded_libraries()
            link.send(messages.Described(group.host))
            group.barrier()
        with link.doing("planning"):
            run_cases(group, cases, options)
        link.send(messages.Finished())
    except Exception as error:
        tracebacks.show(tracebacks.of(error), f"On rank {link.seat.rank}:\n")
        link.send(Failure.of(error))


if __name__ == "__main__":
    processes.die_with_parent()
    _place, _address, _token, _module, _class, _values = json.loads(os.environ.pop(BRIEFING_VARIABLE))
    _options = getattr(importlib.import_module(_module), _class)(**_values)
    _stop = take_part(Seat(_place[0], _place[1], _place[2], Address(*_address)), _token, _options)
    sys.stderr.flush()
    os._exit(_stop.exit_status)
