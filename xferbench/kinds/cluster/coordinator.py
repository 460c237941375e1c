"""The coordinator, which tracks the members that have joined or are lost, and sends requests to many at once."""

import contextlib
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import structs

from xferbench import interrupts
from xferbench.control.host_launcher import HostLauncher
from xferbench.control.hub import Client, Hub, Loss
from xferbench.control.liveness import DIED, JOIN_ALLOWANCE_S
from xferbench.control.messages import BadMessage, Bye, Failure, Message, ProtocolMismatch, decode
from xferbench.errors import RunError, UsageError, XferbenchError
from xferbench.judge.fleet_setup import Broadcasts
from xferbench.kinds.cluster import member
from xferbench.kinds.cluster import messages as m
from xferbench.kinds.cluster.inventory import HostInventory
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.outage import OutageWatch
from xferbench.kinds.cluster.retest import RetestScheduler, read_earlier
from xferbench.kinds.cluster.scheduler import ClusterScheduler
from xferbench.kinds.cluster.tasks import Task
from xferbench.kinds.cluster.topology import read_topology
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.kinds import Invocation
from xferbench.results.model import Result
from xferbench.results.recorder import Recorder
from xferbench.system import descriptors
from xferbench.system.address import is_loopback, listen
from xferbench.version import __version__, describe_mismatch

_INVENTORY_ALLOWANCE_S = 60.0  # a driver takes many seconds to initialise eight GPUs
_FILES_PER_LOGIN = 2  # each host started through ssh takes a pipe, and a file for ssh's errors
_OWN_FILES = 64
_MOST_ANNOUNCERS = 32
_RELEASE_CHARACTERS = 32


class _CoordinatorInterrupted(Exception):
    pass


def run(options: ClusterOptions, invocation: Invocation) -> Result[Any] | int:
    command, earlier = ["xferbench", "cluster", *options.arguments()], None
    if options.retest:
        earlier, options = read_earlier(options)
    launcher = HostLauncher(options, invocation.token)
    if options.hosts is None:
        options.require_packages()
    descriptors.raise_limit()
    with interrupts.held():
        if launcher.own is not None:
            return member.run_member(launcher.own)
        switches = read_topology(options.topology) if options.topology else None
        files_per_host = 1 if options.hosts is None else 1 + _FILES_PER_LOGIN
        descriptors.require_spare(files_per_host * launcher.size + _OWN_FILES, f"{launcher.size} hosts", UsageError)
        recorder = Recorder.start("cluster", command, invocation, options.texts(), options.seed)
        with contextlib.closing(launcher), contextlib.closing(Coordinator(launcher, options)) as fleet:
            arguments = options, fleet, recorder
            scheduler = ClusterScheduler(*arguments) if earlier is None else RetestScheduler(*arguments, earlier)
            fleet.while_waiting = scheduler.save_progress
            try:
                scheduler.run(fleet.gather(), switches)
            except _CoordinatorInterrupted:
                # A launcher passes Ctrl-C on to every rank, and some hear of it before this one.
                fleet.lost = {name: cause for name, cause in fleet.lost.items() if cause != m.INTERRUPTED}
                scheduler.conclude(interrupted=True)
            except XferbenchError as error:
                if error.exit_status != 1:
                    recorder.discard()
                    raise
                scheduler.conclude(str(error))
            else:
                scheduler.conclude()
        return recorder.result


class Coordinator:
    def __init__(self, launcher: HostLauncher, options: ClusterOptions) -> None:
        self.lost: dict[str, str] = {}  # why each lost host was lost, by its name
        self.while_waiting: Callable[[], None] = lambda: None
        self._launcher, self._options = launcher, options
        self._hub: Hub[m.Report] = Hub(listen(launcher.listen_address), launcher.token, m.Report)
        self._hub.ping_interval_s = m.ping_interval_s(options.timeout)
        self._joined: dict[int, tuple[Client, str]] = {}  # each member's connection and host name, by rank
        self._absent: dict[int, str] = {}  # why a member will never join, by rank
        self._names: dict[Client, str] = {}
        self._clients: dict[str, Client] = {}
        self._points: dict[str, dict[int, ClusterPoint]] = defaultdict(dict)  # by initiator, then point index
        self._is_gathering = True
        self._outage_watch = OutageWatch(options.timeout)

    def gather(self) -> dict[str, HostInventory]:
        """Starts the members, waits until all have joined or joining has stalled, and returns their inventories."""
        launcher, limit_s = self._launcher, self._options.timeout + JOIN_ALLOWANCE_S
        launcher.start(member.__name__, self._hub.address.port)
        joined_s, causes = time.monotonic(), dict[Client, str]()
        while True:
            self._absent = launcher.losses() | self._absent
            for client, event in self._events():
                if isinstance(event, m.JoinCluster) and self._admit(client, event):
                    joined_s = time.monotonic()
                elif isinstance(event, ProtocolMismatch):
                    self._refuse_foreign(client, event.body)
                elif isinstance(event, Loss | Bye):
                    causes.setdefault(client, _cause_of(event))
            waited_s = min(time.monotonic() - joined_s, limit_s)
            self.lost = self._missing(causes, waited_s)
            if self.lost and (outage := self._outage_watch.recent_outage()):
                self.lost = {}
                raise RunError(outage)
            if len(self._joined.keys() | self._absent.keys()) == launcher.size or waited_s == limit_s:
                break
        self._is_gathering = False
        for rank, name in enumerate(self._unique_names()):
            if name not in self.lost:
                client = self._joined[rank][0]
                self._names[client], self._clients[name] = name, client
        request = m.GetInventory(next((client.hub_ip for client in self._names if not is_loopback(client.ip)), None))
        replies = self.ask(dict.fromkeys(self._clients, request), self._options.timeout + _INVENTORY_ALLOWANCE_S)
        inventories = {}
        for name in self._clients:
            if isinstance(reply := replies.get(name), HostInventory):
                inventories[name] = reply
            elif reply is not None:
                self._lose(name, f"could not describe itself ({getattr(reply, 'error', None)})")
        return inventories

    def measure(self, tasks: Sequence[Task]) -> list[m.PairDone | None]:
        """Runs all tasks at once, each on a different initiator. A task's outcome is None if a host of it is lost."""
        self._points.clear()
        results: dict[str, Message] = {}
        probed, by_target = self._probe(tasks), defaultdict(list)
        for task in tasks:
            report = probed.get(task.initiator)
            if report and (error := _blockage(task, report)):
                results[task.initiator] = m.PairDone([], error)
                continue
            if report and task.is_tcp:
                task.request.source_port = report.ports[0]
            by_target[task.target].append(task)
        serve = {
            name: m.StartTargets(own[0].target_nic, len(own), bool(own[0].request.source_port))
            for name, own in by_target.items()
        }
        requests: dict[str, Message] = {}
        for name, reply in self.ask(serve, self._options.timeout).items():
            for number, task in enumerate(by_target[name]):
                if isinstance(reply, m.TargetsStarted):
                    requests[task.initiator] = structs.replace(task.request, target=reply.addresses[number])
                elif isinstance(reply, Failure):
                    results[task.initiator] = m.PairDone([], str(reply.error()))
        while requests:
            replies = self.ask(requests)
            results |= replies
            requests = {name: m.BarrierOpen() for name, reply in replies.items() if isinstance(reply, m.AtBarrier)}
        done = {name: reply for name, reply in results.items() if isinstance(reply, m.PairDone)}
        for name, outcome in done.items():
            outcome.points, outcome.probed = self._points_of(name), probed.get(name)
        # A pair notices a dead or frozen target before the hub does, so the target of each failed pair is checked.
        failed = [task for task in tasks if task.initiator in done and done[task.initiator].error]
        checks = {task.target: m.StartTargets(task.target_nic, 1) for task in failed}
        self.ask(checks, self._options.timeout)
        void = {task.initiator for task in failed if task.target in self.lost}
        return [None if task.initiator in void else done.get(task.initiator) for task in tasks]

    def _probe(self, tasks: Sequence[Task]) -> dict[str, m.FlowReport]:
        """Probes the flows of the tasks that ask for it. Returns the reports, by initiator."""
        plans = [(task, task.probe) for task in tasks if task.probe]
        opening = {task.target: m.OpenPort(task.target_nic, plan.target_interface) for task, plan in plans}
        opened = self.ask(opening, self._options.timeout)
        requests = {
            task.initiator: m.ProbeFlow(reply, plan.interface, task.flow, task.request.flow_label, plan.with_hops)
            for task, plan in plans
            if isinstance(reply := opened.get(task.target), m.PortOpen)
        }
        return {name: reply for name, reply in self.ask(requests).items() if isinstance(reply, m.FlowReport)}

    def check_cables(self, interfaces: Mapping[str, dict[str, str]]) -> Broadcasts:
        nonce, timeout_s, names = secrets.token_hex(8), self._options.timeout, list(interfaces)
        port = self._hub.address.port
        self.ask({name: m.ListenOnRails(name, own, port, nonce) for name, own in interfaces.items()}, timeout_s)
        self.ask(dict.fromkeys(names[:: math.ceil(len(names) / _MOST_ANNOUNCERS)], m.SendBroadcasts()), timeout_s)
        replies = self.ask(dict.fromkeys(names, m.GetBroadcasts()), timeout_s)
        return {name: reply.by_rail for name, reply in replies.items() if isinstance(reply, m.BroadcastsReport)}

    def link_drops(self, nics: Mapping[str, list[str]]) -> dict[str, dict[str, dict[str, int]]]:
        replies = self.ask({name: m.GetLinkDrops(own) for name, own in nics.items() if own}, self._options.timeout)
        return {name: reply.by_nic for name, reply in replies.items() if isinstance(reply, m.LinkDrops)}

    def check_hosts(self, names: Sequence[str]) -> dict[str, m.CheckDone]:
        replies = self.ask(dict.fromkeys(names, m.CheckHost()))
        return {
            name: reply if isinstance(reply, m.CheckDone) else m.CheckDone(None, [], getattr(reply, "error", None))
            for name, reply in replies.items()
        }

    def points_so_far(self, initiator: str) -> list[ClusterPoint]:
        """Returns the points that passed or had wrong data. Other failures may yet prove to be a lost host."""
        return [point for point in self._points_of(initiator) if point.status == "ok" or point.mismatch]

    def close(self) -> None:
        for client, _ in self._joined.values():
            self._hub.send(client, m.Shutdown())
        self._hub.close()

    def _points_of(self, initiator: str) -> list[ClusterPoint]:
        return [point for _, point in sorted(self._points[initiator].items())]

    def _unique_names(self) -> list[str]:
        """Returns the hosts' names in rank order, with "#RANK" added to those that occur more than once."""
        names = self._launcher.name_ranks({rank: joined[1] for rank, joined in self._joined.items()})
        counts = Counter(names)
        return [name if counts[name] == 1 else f"{name}#{rank}" for rank, name in enumerate(names)]

    def _missing(self, causes: Mapping[Client, str], waited_s: float) -> dict[str, str]:
        """Returns why each missing host is missing, by its name. One that may still be starting is not included."""
        missing = {}
        for rank, name in enumerate(self._unique_names()):
            if rank in self._joined:
                if cause := causes.get(self._joined[rank][0]):
                    missing[name] = cause
            elif rank in self._absent or waited_s > JOIN_ALLOWANCE_S:
                missing[name] = f"never joined ({self._absent.get(rank, f'not within {round(waited_s, 1):g} s')})"
        return missing

    def _refuse_foreign(self, client: Client, body: bytes) -> None:
        """Tells a member of another protocol version which side to upgrade, and stops waiting for it."""
        with contextlib.suppress(BadMessage):  # it was no request to join
            request = decode(body, m.ForeignJoin)
            if (refusal := _release_mismatch(request)) and 0 <= request.rank < self._launcher.size:
                self._absent[request.rank] = refusal
                self._hub.send(client, m.VersionRefusal(refusal))

    def _admit(self, client: Client, request: m.JoinCluster) -> bool:
        own = self._options.shared_digests()
        if differing := [name for name in own | request.settings if own.get(name) != request.settings.get(name)]:
            refusal = f"{request.name} and the coordinator need the same {', '.join(differing)}"
            refusal = _release_mismatch(request) or refusal
            if 0 <= request.rank < self._launcher.size:
                self._absent[request.rank] = refusal
        elif (
            request.rank in self._joined or request.size != self._launcher.size or not 0 <= request.rank < request.size
        ):
            refusal = f"another job holds {self._hub.address}; give each its own --rendezvous"
        elif not self._is_gathering:
            # The run has begun without this host, which the result lists as unreachable. Its options are not at fault,
            # so it is told to exit without an error.
            refusal = None
        elif self._hub.admit(client, self._options.timeout):
            self._joined[request.rank] = client, request.name
            return True
        else:
            return False
        self._hub.send(client, m.Shutdown(refusal))
        return False

    def ask(self, requests: Mapping[str, Message], within_s: float = math.inf) -> dict[str, Message]:
        """Sends each host its request, and returns the replies of those that are not lost.

        A host that takes over `within_s` is lost. A measurement needs no such limit, as members have watchdogs.
        """
        awaited = {name for name in requests if name not in self.lost}
        for name in awaited:
            self._hub.send(self._clients[name], requests[name])
        replies: dict[str, Message] = {}
        deadline_s = time.monotonic() + within_s
        while awaited:
            for client, event in self._events():
                if (name := self._names.get(client, "")) in self.lost:
                    continue
                if not name:
                    if isinstance(event, m.JoinCluster):
                        self._admit(client, event)
                elif isinstance(event, Loss | Bye | BadMessage):
                    self._lose(name, _cause_of(event))
                elif isinstance(event, m.PointsReport):
                    self._points[name] |= event.points
                    self._hub.send(client, m.PointsAck())
                    continue
                elif name in awaited:
                    replies[name] = event
                awaited.discard(name)
            while awaited and time.monotonic() > deadline_s:
                self._lose(awaited.pop(), f"did not answer for {within_s:g} s, so frozen or cut off")
        return replies

    def _events(self) -> list[tuple[Client, m.Report | BadMessage | Loss]]:
        self.while_waiting()
        self._hub.wait()
        if interrupts.take():
            raise _CoordinatorInterrupted
        silences_s = self._hub.silences_s()
        events = list(self._hub.events())
        self._outage_watch.update(silences_s)
        return events

    def _lose(self, name: str, cause: str) -> None:
        if cause != m.INTERRUPTED and (outage := self._outage_watch.recent_outage()):
            raise RunError(outage)
        self.lost[name] = cause
        self._hub.send(self._clients[name], m.Shutdown())  # so that a frozen member exits if it resumes
        self._hub.drop(self._clients[name])
        # With under two hosts left, the run would fail before Ctrl-C reached this process, and blame interrupted hosts.
        if cause == m.INTERRUPTED and len(self._clients.keys() - self.lost.keys()) < 2:
            raise _CoordinatorInterrupted


def _release_mismatch(request: m.JoinCluster | m.ForeignJoin) -> str | None:
    release = request.settings.get("release", __version__)
    return None if release == __version__ else describe_mismatch(request.name, release[:_RELEASE_CHARACTERS])


def _blockage(task: Task, report: m.FlowReport) -> str | None:
    """Returns why the task cannot run, if it cannot. RDMA may well work where a firewall stops the probe's TCP."""
    if report.blocked == "large frames":
        return "small packets arrive and full-sized ones do not, so the MTU is smaller somewhere on the way"
    if report.blocked and task.is_tcp:
        return f"cannot connect: {report.error}; check any firewall, as the hosts must reach each other on any port"
    return None


def _cause_of(event: Loss | Bye | BadMessage) -> str:
    if isinstance(event, Bye):
        return event.failure or DIED
    return event.cause if isinstance(event, Loss) else f"sent a {event}"
