"""The hub, a thread of rank 0. It gives out ranks, compares settings, keeps pairs in step and gives the verdict."""

import socket
import threading
import time
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from xferbench.control import messages as m
from xferbench.control.server import Incoming, Server
from xferbench.errors import RunError
from xferbench.nixlbench.plan import Plan
from xferbench.nixlbench.study import Figures

_CLOSE_S = 4.0


class Join(m.Message):
    settings: dict[m.Name, m.Name]
    addresses: Annotated[list[m.Name], Meta(max_length=64)]  # one for each pair it would serve as a target
    runs_hub: bool


class Seat(m.Message):
    """All have come."""

    rank: int
    target_addresses: list[str]  # by pair


class Full(m.Message):
    """This run has its processes. The sender of the Join belongs to the next."""


class Step(m.Message):
    """From an initiator whose pairs have all reached a step, and back once every initiator's have."""

    name: m.Name
    figures: list[Figures]


def _decode(body: bytes, kinds: Any) -> Any:
    try:
        return msgspec.msgpack.decode(body, type=kinds)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise m.BadMessage(f"the other process is not `xferbench nixlbench` of this release: {error}") from None


class Done(m.Message):
    pass


Reply = Seat | Full | Step | Done | m.Failure


@dataclass
class _Member:
    join: Join
    descriptor: int
    heard_s: float
    received_bytes: bytes = b""
    step: Step | None = None
    is_done: bool = False


class Hub:
    def __init__(self, listener: socket.socket, token: str | None, plan: Plan) -> None:
        self._server = Server(listener, token)
        self.address = self._server.address
        self._plan = plan
        self._members: dict[bytes, _Member] = {}  # by rank, once all are seated
        self._is_seated = self._is_over = False
        self._thread = threading.Thread(target=self._serve, name="hub", daemon=True)
        self._thread.start()

    @property
    def present(self) -> int:
        return len(self._members)

    def close(self) -> None:
        self._is_over = True
        self._thread.join(_CLOSE_S)

    def _serve(self) -> None:
        watched_s = 0.0
        try:
            while not self._is_over:
                incoming, _ = self._server.wait([], m.PING_INTERVAL_S)
                if incoming is not None:
                    self._receive(incoming)
                if time.monotonic() - watched_s >= m.PING_INTERVAL_S and not self._is_over:
                    self._watch()
                    watched_s = time.monotonic()
        except RunError as error:
            self._tell_all(m.Failure(str(error), "ended"))
        finally:
            self._server.close()

    def _receive(self, incoming: Incoming) -> None:
        try:
            message = _decode(m.body_of(incoming.frames), m.Ping | Join | Step | m.Bye)
        except m.BadMessage as error:
            self._send(incoming.sender, m.Failure(str(error), "ended"))
            return
        if (member := self._members.get(incoming.sender)) is None:
            if isinstance(message, Join):
                self._admit(incoming, message)
            return
        member.heard_s = time.monotonic()
        if isinstance(message, m.Bye):
            self._see_off(incoming.sender, message.failure)
        elif isinstance(message, Step):
            member.step = message
        if self._is_seated and not self._is_over:
            self._release_step()

    def _admit(self, incoming: Incoming, join: Join) -> None:
        self._watch()  # a crashed process must not take its successor's rank
        guests = sum(not member.join.runs_hub for member in self._members.values())
        if self._is_seated or (not join.runs_hub and guests == self._plan.processes - 1):
            self._send(incoming.sender, Full())
            return
        self._members[incoming.sender] = _Member(join, incoming.descriptor, time.monotonic())
        if any(member.join.runs_hub for member in self._members.values()):  # or rank 0 would miss the news
            self._compare_settings()
            if len(self._members) == self._plan.processes:
                self._seat()

    def _compare_settings(self) -> None:
        own = self._plan.shared_settings()
        for member in self._members.values():
            theirs = member.join.settings
            differences = [
                f"--{name} is {own.get(name)} on rank 0 and {theirs.get(name)} on another"
                for name in own | theirs
                if own.get(name) != theirs.get(name)
            ]
            if differences:
                raise RunError(f"the processes have different settings: {'; '.join(differences)}")

    def _seat(self) -> None:
        self._members = dict(sorted(self._members.items(), key=lambda item: not item[1].join.runs_hub))
        targets = [*self._members.values()][self._plan.initiators :]
        addresses = [address for member in targets for address in member.join.addresses]
        self._is_seated = True
        for rank, identity in enumerate(self._members):
            self._send(identity, Seat(rank, addresses))

    def _release_step(self) -> None:
        initiators = [*self._members.items()][: self._plan.initiators]
        steps = [member.step for _, member in initiators if member.step is not None]
        if not steps or not all(member.step or member.is_done for _, member in initiators):
            return
        if len(steps) < len(initiators) or any(step.name != steps[0].name for step in steps):
            raise RunError(f"not all initiators reached {steps[0].name}")
        released = Step(steps[0].name, [figures for step in steps for figures in step.figures])
        for identity, member in initiators:
            member.step = None
            self._send(identity, released)

    def _see_off(self, identity: bytes, failure: str | None) -> None:
        if not self._is_seated:
            del self._members[identity]
        elif failure is not None:
            raise RunError(f"rank {[*self._members].index(identity)}: {failure}")
        else:
            self._members[identity].is_done = True
            if all(member.is_done for member in self._members.values()):
                self._tell_all(Done())

    def _watch(self) -> None:
        timeout_s = self._plan.sweep.timeout
        for rank, (identity, member) in enumerate([*self._members.items()]):
            if (received_bytes := self._server.received_bytes(member.descriptor)) != member.received_bytes:
                member.received_bytes, member.heard_s = received_bytes, time.monotonic()
            if not self._send(identity, m.Ping()):
                cause = "it closed the connection or died"
            elif time.monotonic() - member.heard_s > timeout_s:
                cause = f"silent for {timeout_s:g} s, so frozen or cut off"
            else:
                continue
            if self._is_seated:
                raise RunError(f"lost rank {rank}: {cause}")
            del self._members[identity]
            self._send(identity, Full())  # if it wakes up, it queues again

    def _tell_all(self, verdict: m.Message) -> None:
        for identity in self._members:
            self._send(identity, verdict)
        self._is_over = True

    def _send(self, identity: bytes, message: m.Message) -> bool:
        return self._server.send(identity, m.encode(message))
