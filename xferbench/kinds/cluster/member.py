"""Runs one host's member of a cluster run, whose initiator and target worker are children that outlive each round.

It runs no backend itself, so it keeps answering the coordinator whatever they do.
"""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xferbench import interrupts
from xferbench.backends.tcp import TcpOptions
from xferbench.control import children
from xferbench.control.children import Child, Pipe
from xferbench.control.host_launcher import JoinInfo
from xferbench.control.launchers import LOOPBACK
from xferbench.control.liveness import JOIN_ALLOWANCE_S, PING_INTERVAL_S, Liveness
from xferbench.control.member import Member
from xferbench.control.messages import MAX_CAUSE_CHARACTERS, MAX_MESSAGE_BYTES, Failure, Message, encode
from xferbench.errors import PeerLost, RunError, UsageError, XferbenchError
from xferbench.kinds.cluster import initiator, probes
from xferbench.kinds.cluster import messages as m
from xferbench.kinds.cluster.group_ranks import GroupRanks
from xferbench.kinds.cluster.inventory import HostInventory
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.measure import worker
from xferbench.measure.target import Target
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.link_limits import find_port
from xferbench.sweep.options import TargetOptions
from xferbench.system import descriptors, network
from xferbench.system.address import Address, is_loopback, listen
from xferbench.wording import printable

_PROGRESS_INTERVAL_S = 1.0
_PROGRESS_BYTES = MAX_MESSAGE_BYTES // 4  # a batch may pass this by one point and still fit in a message
_ACK_POLL_S = 0.005


class _MemberStopped(Exception):
    """A signal has arrived, or the process that started this one has exited."""


class _CoordinatorClient(Member[m.Command]):
    hub_name, hub_role = "the coordinator", "coordinator"

    def __init__(self, join_info: JoinInfo, timeout_s: float, check_stop: Callable[[], None]) -> None:
        self.ping_interval_s = m.ping_interval_s(timeout_s)
        super().__init__(join_info.address, join_info.token, timeout_s, m.Command, check_stop, JOIN_ALLOWANCE_S)
        self.unsent_points: dict[int, ClusterPoint] = {}
        self._awaits_ack = False
        self._next_progress_s = 0.0

    @property
    def has_answered(self) -> bool:
        return self._liveness.was_heard

    def keep_alive(self) -> None:
        super().keep_alive()
        self._check_stop()
        if time.monotonic() >= self._next_progress_s:
            self._send_some_points()

    def send_all_points(self) -> None:
        self._send_some_points()
        while self.unsent_points:
            time.sleep(_ACK_POLL_S)
            self.keep_alive()
            self._send_some_points()

    def _send_some_points(self) -> None:
        if self._awaits_ack or not self.unsent_points:
            return
        points, size_bytes = {}, 0
        for index in list(self.unsent_points):
            points[index] = self.unsent_points.pop(index)
            if (size_bytes := size_bytes + len(encode(points[index]))) > _PROGRESS_BYTES:
                break
        self.send(m.PointsReport(points))
        self._awaits_ack, self._next_progress_s = True, time.monotonic() + _PROGRESS_INTERVAL_S

    def _deliver(self, message: m.Command) -> None:
        if isinstance(message, m.Shutdown):
            raise _ShutdownRequested(message.refusal)
        if isinstance(message, m.PointsAck):
            self._awaits_ack = False
        else:
            super()._deliver(message)


class _ShutdownRequested(RunError):
    pass


class _Workers:
    """The processes that measure. One that has failed may be stuck in a backend, so it is replaced."""

    def __init__(self, options: ClusterOptions, token: str | None) -> None:
        self._options, self._token = options, token
        self._group_ranks = GroupRanks(options, token)
        fork = children.can_fork()
        self._workers = [Child(worker.__name__, fork=fork)]
        self._initiator = self._start_initiator(fork)
        self._ip = LOOPBACK  # where this host listens; the request for the inventory settles it
        self._nic: str | None = None
        self._may_use_nccl = False  # it is set once the inventory shows the host's GPUs
        self._may_rename = False  # the host lacks a NIC that --device-list names, and may have it by another name
        # This socket never listens. It only keeps other programs from being given the port between two tests.
        self._port_holder = socket.socket()
        self._port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_holder.bind(("", 0))
        self._data_port = options.part(TcpOptions).data_port or self._port_holder.getsockname()[1]
        self._serving = contextlib.ExitStack()  # ends the targets, or closes the port that probes connect to
        self._cable_check: probes.CableCheck | None = None

    def answer(self, command: m.Command, coordinator: _CoordinatorClient) -> Message:
        match command:
            case m.GetInventory(public_ip):
                own_ip = coordinator.local_address
                self._ip = public_ip if public_ip and is_loopback(own_ip) else own_ip
            case m.StartTargets() | m.OpenPort():
                try:
                    return self.serve(command) if isinstance(command, m.StartTargets) else self._open_port(command)
                except (XferbenchError, OSError) as error:
                    return Failure.of(error)
            case m.OpenGroup():
                return self._group_ranks.open(self._ip, command)
            case m.JoinGroup():
                self._require_named(*command.nics)
                return self._group_ranks.join(command, coordinator.keep_alive)
            case m.CheckAlive():
                return m.GroupReply()
            case m.GetLinkDrops(nics):
                return m.LinkDrops({nic: probes.link_drops(nic) for nic in nics})
            case m.ListenOnRails():
                self._cable_check = probes.CableCheck(command)
                return m.BroadcastsReport({})
            case m.SendBroadcasts() if self._cable_check:
                self._cable_check.announce()
                return m.BroadcastsReport({})
            case m.GetBroadcasts() if self._cable_check:
                return m.BroadcastsReport(self._cable_check.finish())
        return self._ask_initiator(command, coordinator)

    def _open_port(self, request: m.OpenPort) -> m.PortOpen:
        """Listens on the data port. The kernel answers a probe by itself, so no connection is ever accepted."""
        self._serving.close()
        self._change_rail(request.nic)
        ip = (request.nic and request.interface and network.address_of(request.interface)) or self._ip
        self._serving.enter_context(listen(Address(ip, self._data_port)))
        return m.PortOpen(ip, self._data_port)

    def serve(self, request: m.StartTargets) -> m.TargetsStarted:
        self._serving.close()
        self._change_rail(request.nic)
        while len(self._workers) > request.count:
            self._workers.pop().end()
        self._workers = [child for child in self._workers if child.poll() is None]
        self._workers += [Child(worker.__name__) for _ in range(request.count - len(self._workers))]
        options = replace(TargetOptions.for_one_run(self._options), device_list=(request.nic,) if request.nic else ())
        if request.pins_port:
            pinned: dict[str, Any] = {"data_port": self._data_port}
            options = TargetOptions(**options.changed() | pinned)
        lifeline, cutter = map(self._serving.enter_context, socket.socketpair())
        addresses = []
        for child in self._workers:
            listener = listen(Address(self._ip, 0))
            addresses.append(str(Address(*listener.getsockname()[:2])))
            target = Target(listener, self._token, options, worker=child, keeps_worker=True)
            thread = threading.Thread(target=target.serve, args=[lifeline.fileno()], daemon=True)
            thread.start()
            self._serving.callback(thread.join)
            self._serving.callback(cutter.shutdown, socket.SHUT_WR)  # runs before the join, and ends all targets
        return m.TargetsStarted(addresses)

    def _ask_initiator(self, command: m.Command, coordinator: _CoordinatorClient) -> Message:
        if isinstance(command, m.MeasurePair):
            self._change_rail(command.nic)
        child = self._initiator
        child.pipe.send(command)
        try:
            while isinstance(reply := self._receive_from_initiator(coordinator), m.PointsReport):
                coordinator.unsent_points |= reply.points
                coordinator.keep_alive()
        except OSError as error:
            child.end(PING_INTERVAL_S)
            cause = str(error) if isinstance(error, TimeoutError) else children.describe_exit(child.poll() or 0)
            reply = m.PairDone([], f"the initiator's process {cause}")
        if isinstance(reply, HostInventory):
            self._may_use_nccl = self._options.may_use_nccl(reply.host)
            self._may_rename = not all(find_port(reply.host, nic) for nic in self._options.device_list)
        elif isinstance(reply, m.PairDone):
            coordinator.send_all_points()
            if reply.error and not reply.is_all_skipped:
                child.end()
                self._initiator = self._start_initiator()
            return m.PairDone([], reply.error and reply.error[:MAX_CAUSE_CHARACTERS], reply.warnings)
        return reply

    def close(self) -> None:
        self._group_ranks.close()
        self._initiator.end()
        self._serving.close()
        for child in self._workers:
            child.end()

    def _receive_from_initiator(self, coordinator: _CoordinatorClient) -> Message:
        """Returns the initiator process's next message. Raises OSError if that process dies or freezes."""
        child, liveness = self._initiator, Liveness(self._options.timeout)
        while not select.select([child.pipe], [], [], PING_INTERVAL_S)[0]:
            coordinator.keep_alive()
            if not children.is_stopped(child.pid):
                liveness.hear()
            elif silence := liveness.silence():
                raise TimeoutError(silence)
        return child.pipe.receive(Message)

    def _start_initiator(self, fork: bool = False) -> Child:
        child = Child(initiator.__name__, fork=fork)
        child.pipe.send((self._options, self._token))
        return child

    def _require_named(self, *nics: str | None) -> None:
        for nic in nics:
            if nic and not ({nic, "all"} & {*self._options.device_list} or self._may_rename):
                raise RunError(f"the coordinator asked for {nic}, which this host's --device-list does not name")

    def _change_rail(self, nic: str | None) -> None:
        """Switches to `nic`. Under NCCL this restarts the processes, as it chooses its interface once per process."""
        self._require_named(nic)
        if nic and self._nic not in (None, nic) and self._may_use_nccl:
            self.close()
            self._initiator = self._start_initiator()
        self._nic = nic or self._nic


def run_member(join_info: JoinInfo, lifeline: Pipe | None = None) -> int:
    """Answers the coordinator until the run ends. It returns 0 even for a failed run, lest a launcher kill rank 0."""

    def check_stop() -> None:
        if interrupts.pending() or (lifeline is not None and select.select([lifeline], [], [], 0)[0]):
            raise _MemberStopped

    options = join_info.options
    assert isinstance(options, ClusterOptions)
    options.require_packages()
    descriptors.raise_limit()
    with contextlib.closing(_Workers(options, join_info.token)) as workers, contextlib.suppress(_MemberStopped):
        coordinator = _CoordinatorClient(join_info, options.timeout, check_stop)
        try:
            coordinator.send(m.JoinCluster(join_info.rank, join_info.size, join_info.name, options.shared_digests()))
            while True:
                coordinator.send(workers.answer(coordinator.receive(), coordinator))
        except _ShutdownRequested as shutdown:
            if refusal := shutdown.args[0]:
                raise UsageError(refusal) from None
        except PeerLost as error:
            advice = "" if coordinator.has_answered else "; it never answered, so upgrade it if it has xferbench 0.1.0"
            raise PeerLost(f"{join_info.name}: {error}{advice}") from None
        finally:
            coordinator.close(m.INTERRUPTED if interrupts.pending() else None)
    return 0


def main(parent: Pipe) -> int:
    interrupts.hold()
    try:
        return run_member(parent.receive(JoinInfo), parent)
    except XferbenchError as error:
        os.write(2, f"error: {printable(str(error))}\n".encode(errors="replace"))
        return error.exit_status
