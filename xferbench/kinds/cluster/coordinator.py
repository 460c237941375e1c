"""The coordinator's hold on the members: who has joined, who is lost, and one request to many at once."""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import structs

from xferbench import interrupts
from xferbench.control.hub import Caller, Hub, Loss
from xferbench.control.liveness import DIED, JOIN_ALLOWANCE_S
from xferbench.control.messages import BadMessage, Bye, Failure, Message
from xferbench.control.muster import Muster
from xferbench.errors import XferbenchError
from xferbench.kinds.cluster import member
from xferbench.kinds.cluster import messages as m
from xferbench.kinds.cluster.campaign import Campaign, Task
from xferbench.kinds.cluster.inventory import Stock
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.results.kinds import Invocation
from xferbench.results.model import Result
from xferbench.results.recorder import Recorder
from xferbench.system import descriptors
from xferbench.system.address import is_loopback, listen

_DESCRIBING_S = 60.0  # a driver takes many seconds to wake eight GPUs


class _CtrlC(Exception):
    pass


def run(options: ClusterOptions, invocation: Invocation) -> Result[Any] | int:
    muster = Muster(options, invocation.token)
    descriptors.raise_limit()
    with interrupts.held():
        if muster.own is not None:
            return member.attend(muster.own)
        command = ["xferbench", "cluster", *options.arguments()]
        recorder = Recorder.start("cluster", command, invocation, options.texts(), options.seed)
        with contextlib.closing(muster), contextlib.closing(Coordinator(muster, options, recorder.catch_up)) as fleet:
            campaign = Campaign(options, fleet, recorder)
            try:
                campaign.run(fleet.gather())
            except _CtrlC:
                # A launcher passes Ctrl-C on to every rank, and some hear of it before this one.
                fleet.lost = {name: cause for name, cause in fleet.lost.items() if cause != m.INTERRUPTED}
                campaign.conclude(interrupted=True)
            except XferbenchError as error:
                if error.exit_status != 1:
                    raise
                campaign.conclude(str(error))
            else:
                campaign.conclude()
        return recorder.result


class Coordinator:
    def __init__(self, muster: Muster, options: ClusterOptions, while_waiting: Callable[[], None]) -> None:
        self.lost: dict[str, str] = {}  # by name, why
        self._muster, self._options, self._while_waiting = muster, options, while_waiting
        self._hub: Hub[m.Report] = Hub(listen(muster.listen_address), muster.token, m.Report)
        self._hub.ping_interval_s = m.ping_interval_s(options.timeout)
        self._joined: dict[int, tuple[Caller, str]] = {}  # by rank
        self._absent: dict[int, str] = {}  # by rank, why it will not join
        self._names: dict[Caller, str] = {}
        self._callers: dict[str, Caller] = {}
        self._public_ip: str | None = None

    def gather(self) -> dict[str, Stock]:
        """Starts the members, and waits until all have joined or none has for too long."""
        muster, limit_s = self._muster, self._options.timeout + JOIN_ALLOWANCE_S
        muster.start(member.__name__, self._hub.address.port)
        joined_s, causes = time.monotonic(), dict[Caller, str]()
        while len(self._joined.keys() | self._absent.keys()) < muster.size and time.monotonic() < joined_s + limit_s:
            self._absent = muster.losses() | self._absent
            for caller, event in self._events():
                if isinstance(event, m.Enlist) and self._admit(caller, event):
                    joined_s = time.monotonic()
                elif isinstance(event, Loss | Bye):
                    causes.setdefault(caller, _cause_of(event))
        names = [self._joined[rank][1] if rank in self._joined else name for rank, name in enumerate(muster.names)]
        counts = Counter(names)
        for rank, given in enumerate(names):
            name = given if counts[given] == 1 else f"{given}#{rank}"
            if rank not in self._joined:
                self.lost[name] = f"never joined ({self._absent.get(rank, f'not within {limit_s:g} s')})"
            elif (caller := self._joined[rank][0]) in causes:
                self.lost[name] = causes[caller]
            else:
                self._names[caller], self._callers[name] = name, caller
        self._public_ip = next((caller.hub_ip for caller in self._names if not is_loopback(caller.ip)), None)
        replies = self._ask(dict.fromkeys(self._callers, m.TakeStock()), self._options.timeout + _DESCRIBING_S)
        for name, reply in replies.items():
            if not isinstance(reply, m.StockTaken):
                self._lose(name, f"could not describe itself ({getattr(reply, 'error', None)})")
        return {name: each.stock for name in self._callers if isinstance(each := replies.get(name), m.StockTaken)}

    def measure(self, tasks: Sequence[Task]) -> list[m.OrderDone | None]:
        """All at once. No host is the initiator of two. A task gives None if one of its hosts is lost."""
        guests = defaultdict(list)
        for task in tasks:
            guests[task.target].append(task)
        serve = {name: m.BeTarget(each[0].order.nic, len(each), self._public_ip) for name, each in guests.items()}
        results: dict[str, Message] = {}
        orders: dict[str, Message] = {}
        for name, reply in self._ask(serve, self._options.timeout).items():
            for number, task in enumerate(guests[name]):
                if isinstance(reply, m.Serving):
                    orders[task.initiator] = structs.replace(task.order, target=reply.addresses[number])
                elif isinstance(reply, Failure):
                    results[task.initiator] = m.OrderDone([], str(reply.error()))
        while orders:
            results |= (replies := self._ask(orders))
            orders = {name: m.Go() for name, reply in replies.items() if isinstance(reply, m.Waiting)}
        measured = [each if isinstance(each := results.get(task.initiator), m.OrderDone) else None for task in tasks]
        # A pair notices a dead or frozen host before the hub does. That is no fault of the pair's.
        failed = [task for task, each in zip(tasks, measured, strict=True) if each and each.error]
        self._ask(
            {task.target: m.BeTarget(task.order.nic, 1, self._public_ip) for task in failed}, self._options.timeout
        )
        return [
            None if each and each.error and task.target in self.lost else each
            for task, each in zip(tasks, measured, strict=True)
        ]

    def close(self) -> None:
        for caller, _ in self._joined.values():
            self._hub.send(caller, m.Dismiss())
        self._hub.close()

    def _admit(self, caller: Caller, request: m.Enlist) -> bool:
        own = self._options.shared_texts()
        if differing := [name for name in own | request.settings if own.get(name) != request.settings.get(name)]:
            refusal = f"{request.name} and the coordinator need the same {', '.join(differing)}"
            if 0 <= request.rank < self._muster.size:
                self._absent[request.rank] = refusal
        elif request.rank in self._joined or request.size != self._muster.size or not 0 <= request.rank < request.size:
            refusal = f"another job holds {self._hub.address}; give each its own --rendezvous"
        elif self._callers or self.lost:
            refusal = None  # it is too late, and already counts as unreachable
        elif self._hub.admit(caller, self._options.timeout):
            self._joined[request.rank] = caller, request.name
            return True
        else:
            return False
        self._hub.send(caller, m.Dismiss(refusal))
        return False

    def _ask(self, requests: Mapping[str, Message], within_s: float = math.inf) -> dict[str, Message]:
        """The replies of those that are not lost. A member's own watchdogs bound a measurement."""
        awaited = {name for name in requests if name not in self.lost}
        for name in awaited:
            self._hub.send(self._callers[name], requests[name])
        replies: dict[str, Message] = {}
        deadline_s = time.monotonic() + within_s
        while awaited:
            for caller, event in self._events():
                if (name := self._names.get(caller, "")) in self.lost:
                    continue
                if not name:
                    if isinstance(event, m.Enlist):
                        self._admit(caller, event)
                elif isinstance(event, Loss | Bye | BadMessage):
                    self._lose(name, _cause_of(event))
                elif name in awaited:
                    replies[name] = event
                awaited.discard(name)
            while awaited and time.monotonic() > deadline_s:
                self._lose(awaited.pop(), f"did not answer for {within_s:g} s, so frozen or cut off")
        return replies

    def _events(self) -> list[tuple[Caller, m.Report | BadMessage | Loss]]:
        self._while_waiting()
        self._hub.wait()
        if interrupts.take():
            raise _CtrlC
        return list(self._hub.events())

    def _lose(self, name: str, cause: str) -> None:
        self.lost[name] = cause
        self._hub.send(self._callers[name], m.Dismiss())  # in case it wakes up
        self._hub.drop(self._callers[name])
        # With no pair left, the run would end before the launcher's Ctrl-C came here, and blame all who had it first.
        if cause == m.INTERRUPTED and len(self._callers.keys() - self.lost.keys()) < 2:
            raise _CtrlC


def _cause_of(event: Loss | Bye | BadMessage) -> str:
    if isinstance(event, Bye):
        return event.failure or DIED
    return event.cause if isinstance(event, Loss) else f"sent a {event}"
