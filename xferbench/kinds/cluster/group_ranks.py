"""One host's ranks in the groups of `--pattern allreduce`. They stay up between rounds, as torch is slow to load."""

import contextlib
import os
import select
from collections.abc import Callable

import msgspec

from xferbench.control.children import Child
from xferbench.control.group_client import Stop
from xferbench.control.group_server import GroupServer
from xferbench.control.launchers import RankInfo
from xferbench.control.messages import MAX_CAUSE_CHARACTERS
from xferbench.errors import XferbenchError
from xferbench.kinds.cluster import messages as m
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.collective.options import Collective
from xferbench.ranks import messages as reports
from xferbench.ranks import rank
from xferbench.results.model import CollectivePoint
from xferbench.system import network
from xferbench.system.address import Address, listen

_CALLS = 10
_END_S = 1.0  # a rank that has not ended its last group after this long is replaced


class GroupRanks:
    def __init__(self, options: ClusterOptions, token: str | None) -> None:
        self._options, self._token = options, token
        self._children: list[Child] = []
        self._server: GroupServer | None = None

    def close(self) -> None:
        self._close_server("the run has ended")
        self._end_children()

    def open(self, ip: str, request: m.OpenGroup) -> m.GroupReply:
        self._close_server("the group was given up")
        listener = listen(Address(ip, 0))
        self._server = GroupServer(listener, self._token, request.ranks, self._options.timeout, reports=reports.Report)
        return m.GroupReply(address=(ip, self._server.address.port))

    def join(self, group: m.JoinGroup, keep_alive: Callable[[], None]) -> m.GroupReply:
        """Sends this host's ranks to the group. Only its first host waits for the end, and returns the point."""
        if not all(map(_has_ended_well, self._children)):
            self._end_children()
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **_nic_variables(group.nics)}
        self._children += [
            Child(rank.__name__, env=environment) for _ in range(group.local_ranks - len(self._children))
        ]
        own = self._options
        options = Collective(
            minbytes=group.size_bytes, maxbytes=group.size_bytes, device=group.device, num_iter=own.num_iter or _CALLS,
            warmup_iter=1 if own.warmup_iter is None else own.warmup_iter, repeats=own.repeats, seed=own.seed,
            timeout=own.timeout, link_gbit_s=own.link_gbit_s,
        )  # fmt: skip
        for local_rank, child in enumerate(self._children):
            rank_info = RankInfo(group.first_rank + local_rank, group.ranks, local_rank, Address(group.ip, group.port))
            child.pipe.send(rank.RankArguments(rank_info, self._token, options))
        return self._serve(keep_alive) if group.first_rank == 0 else m.GroupReply()

    def _serve(self, keep_alive: Callable[[], None]) -> m.GroupReply:
        assert self._server is not None
        done = m.GroupReply()

        def keep_point(_rank: int, report: reports.Report) -> None:
            if isinstance(report, reports.Measured) and report.is_final:
                (done.point,) = msgspec.msgpack.decode(report.points, type=list[CollectivePoint])

        while not (self._server.is_finished or done.error):
            keep_alive()
            try:
                self._server.serve(keep_point)
            except XferbenchError as error:
                done.error = str(error)[:MAX_CAUSE_CHARACTERS]
        self._close_server(done.error)
        return done

    def _close_server(self, error: str | None) -> None:
        if self._server is not None:
            self._server.close(1 if error else 0, error or "")
        self._server = None

    def _end_children(self) -> None:
        for child in self._children:
            child.kill()
        while self._children:
            self._children.pop().end()


def _has_ended_well(child: Child) -> bool:
    with contextlib.suppress(OSError):
        return bool(select.select([child.pipe], [], [], _END_S)[0]) and child.pipe.receive(Stop).exit_status == 0
    return False


def _nic_variables(nics: tuple[str, ...]) -> dict[str, str]:
    """Returns the variables that keep NCCL and gloo to these NICs."""
    if not nics:
        return {}
    if nics[0].partition(":")[0] in network.rdma_devices():
        return {"NCCL_IB_HCA": f"={','.join(nics)}"}
    return {"NCCL_SOCKET_IFNAME": f"={','.join(nics)}", "GLOO_SOCKET_IFNAME": nics[0]}
