"""Runs one rank of a command. The work is on a second thread, so that the main one can exit even if that hangs."""

import contextlib
import dataclasses
import os
import threading
import time
from pkgutil import resolve_name
from typing import NamedTuple

from xferbench import interrupts, tracebacks
from xferbench.control import children
from xferbench.control.children import Pipe
from xferbench.control.group_client import Finished, GroupClient, Interrupted, Join, Stop
from xferbench.control.launchers import RankInfo
from xferbench.control.messages import Failure
from xferbench.errors import RunError
from xferbench.ranks import messages
from xferbench.ranks.options import GroupOptions
from xferbench.results.kinds import KINDS
from xferbench.version import __version__

_START_ALLOWANCE_S = 120.0  # for torch to load from a cold disk, and for a driver to wake eight GPUs
_WATCH_INTERVAL_S = 0.02


class RankArguments(NamedTuple):
    rank_info: RankInfo
    token: str | None
    options: GroupOptions


def main(parent: Pipe) -> int:
    children.die_with_parent()
    interrupts.watch_for_resumption()
    with contextlib.suppress(ConnectionError):  # the parent closed the pipe
        while (stop := run_rank(*parent.receive(RankArguments))).exit_status == 0:
            parent.send(stop)
        return stop.exit_status
    return 0


def join_group(rank_info: RankInfo, token: str | None, options: GroupOptions) -> GroupClient:
    def check() -> None:
        if interrupts.take():
            raise KeyboardInterrupt

    agreed = dataclasses.replace(options, rendezvous=None, ranks=None, no_auth=False)
    command = " ".join([options.kind or "join_ranks", *agreed.arguments()])
    settings = {"the release": __version__, "the command": f"`{command}`"}
    return GroupClient(rank_info.address, token, options.timeout, Join(rank_info.rank, rank_info.size, settings), check)


def run_rank(rank_info: RankInfo, token: str | None, options: GroupOptions) -> Stop:
    """Joins the group and runs the workload. Returns the Stop message, which holds the whole job's exit status.

    A job that ended well leaves nothing open, so that this process can join another.
    """
    try:
        group_client = join_group(rank_info, token, options)
    except RunError as error:
        return Stop(error.exit_status, str(error))
    worker = threading.Thread(target=_work, args=(group_client, rank_info, options), name="rank", daemon=True)
    worker.start()
    while group_client.stop is None:
        if interrupts.take():
            group_client.send(Interrupted())
            group_client.close()
            raise KeyboardInterrupt
        time.sleep(_WATCH_INTERVAL_S)
    stop = group_client.stop
    if stop.exit_status == 0:
        worker.join()
        group_client.close()
    return stop


def _work(group_client: GroupClient, rank_info: RankInfo, options: GroupOptions) -> None:
    try:
        with group_client.doing("starting", _START_ALLOWANCE_S):
            import torch

            from xferbench.ranks.case_loop import run_cases
            from xferbench.ranks.group import Group
            from xferbench.results.host import loaded_libraries

            group = Group(group_client, rank_info.local_rank, options)
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(max(1, min(torch.get_num_threads(), int(group.cores_per_rank))))
            cases = resolve_name(str(KINDS[options.kind].rank_cases))(group, options)
            group.host.libraries = loaded_libraries()
            group_client.send(messages.Described(group.host))
            group.barrier()
        with group_client.doing("planning"):
            run_cases(group, cases, options)
            group_client.gather(None, None)  # closing would break a collective that another rank is still in
            group.close()
        group_client.send(Finished())
    except Exception as error:
        tracebacks.show(tracebacks.of(error), f"On rank {rank_info.rank}:\n")
        group_client.send(Failure.of(error))
