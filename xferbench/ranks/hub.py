"""The meeting point of a job's ranks. It relays their small messages, and names the rank that dies or stalls."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from xferbench.control.messages import PING_INTERVAL_S, BadMessage, Failure, Message, Ping, encode
from xferbench.control.secret import TOKEN_VARIABLE
from xferbench.control.server import Incoming, Server
from xferbench.errors import PeerLost, RunError, Unavailable, UsageError, XferbenchError
from xferbench.ranks import messages
from xferbench.ranks.messages import JOIN_ALLOWANCE_S, Status
from xferbench.system.address import Address, is_loopback, listen

_WAIT_S = 0.05
# A frozen rank also stalls, and a dead one breaks its peers' connections; the first cause says more.
_GRACE_S = 0.4


class RankInterrupted(RunError):
    pass


@dataclass
class _Member:
    sender: bytes
    descriptor: int
    ips: tuple[str, str]  # the hub's end of its connection, and its own
    heard_s: float = field(default_factory=time.monotonic)
    received: bytes = b""
    status: Status = field(default_factory=lambda: Status(0, "starting", 0))
    is_finished: bool = False


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


class Hub:
    def __init__(self, address: Address, token: str | None, size: int, timeout_s: float, *, may_idle: bool) -> None:
        """`may_idle` lets ranks work by themselves for any time, as long as none waits for another."""
        self._server = Server(listen(address), token)
        self.address = self._server.address
        self.warning = None
        if token is None and not is_loopback(self.address.host):
            self.warning = (
                f"rank 0 listens on {self.address} without a secret, so anyone who reaches it can join or end the job; "
                f"set {TOKEN_VARIABLE} for every rank"
            )
        self._size, self._timeout_s, self._may_idle = size, timeout_s, may_idle
        self._members: dict[int, _Member] = {}
        self._ranks: dict[bytes, int] = {}
        self._first_join: messages.Join | None = None
        self._bodies: dict[int, bytes] = {}
        self._values: dict[str, bytes] = {}
        self._fetches: dict[int, str] = {}
        self._failure: tuple[XferbenchError, float] | None = None
        self._progress_s = self._watched_s = time.monotonic()

    @property
    def is_finished(self) -> bool:
        return sum(member.is_finished for member in self._members.values()) == self._size

    def doing(self, rank: int) -> str:
        return self._members[rank].status.doing if rank in self._members else "starting"

    def serve(self, report: Callable[[int, messages.Report], None] = lambda rank, message: None) -> None:
        """Handles a message or waits a moment for one. Raises what ends the job."""
        incoming, _ = self._server.wait([], _WAIT_S)
        if incoming is not None:
            self._receive(incoming, report)
        if time.monotonic() - self._watched_s >= PING_INTERVAL_S:
            self._watch()

    def close(self, exit_status: int, error: str = "") -> None:
        for sender in self._ranks:
            self._server.send(sender, encode(messages.Stop(exit_status, error)))
        self._server.close()

    def _receive(self, incoming: Incoming, report: Callable[[int, messages.Report], None]) -> None:
        rank = self._ranks.get(incoming.sender)
        try:
            message = messages.from_rank(incoming.frames)
        except BadMessage:
            if rank is None:
                return  # a stranger
            raise
        if rank is None:
            if isinstance(message, messages.Join):
                self._admit(incoming, message)
        elif isinstance(message, messages.Report):
            report(rank, message)
        else:
            self._handle(rank, message)

    def _admit(self, incoming: Incoming, join: messages.Join) -> None:
        try:
            member = _Member(incoming.sender, incoming.descriptor, Server.addresses(incoming))
        except OSError:
            return
        if join.rank in self._members:
            refusal = f"another process is already rank {join.rank} there; give each job its own --rendezvous"
            self._server.send(incoming.sender, encode(messages.Stop(UsageError.exit_status, refusal)))
            return
        self._ranks[incoming.sender], self._members[join.rank] = join.rank, member
        first = self._first_join = self._first_join or join
        if join.size != self._size or join.rank >= self._size:
            raise UsageError(f"rank {join.rank} expects {join.size} ranks, and rank 0 expects {self._size}")
        if join.job != first.job:
            raise UsageError(
                f"the ranks need the same release and options, but rank {first.rank} runs `{' '.join(first.job)}` "
                f"and rank {join.rank} `{' '.join(join.job)}`"
            )
        self._progress_s = time.monotonic()
        if len(self._members) == self._size:
            self._welcome()

    def _welcome(self) -> None:
        """Ranks beside the hub may have come over loopback, which is no address to give to other hosts."""
        public = [hub_ip for hub_ip, own_ip in (each.ips for each in self._members.values()) if not is_loopback(own_ip)]
        for rank, member in self._members.items():
            self._send(rank, messages.Welcome(public[0] if public and is_loopback(member.ips[1]) else member.ips[1]))

    def _handle(self, rank: int, message: messages.FromRank) -> None:
        member = self._members[rank]
        if isinstance(message, Status):
            if message != member.status:
                member.status, self._progress_s = message, time.monotonic()
        elif isinstance(message, messages.Gather):
            self._bodies[rank] = message.body
            if len(self._bodies) == self._size:
                gathered = messages.Gathered([self._bodies.pop(each) for each in range(self._size)])
                for each in self._members:
                    self._send(each, gathered)
        elif isinstance(message, messages.Put):
            self._values[message.key] = message.value
            self._answer_fetches()
        elif isinstance(message, messages.Fetch):
            self._fetches[rank] = message.key
            self._answer_fetches()
        elif isinstance(message, messages.Finished):
            member.is_finished = True
        elif isinstance(message, messages.Interrupted):
            raise RankInterrupted(f"rank {rank} was interrupted")
        elif isinstance(message, Failure):
            self._failure = self._failure or (self._error(rank, message), time.monotonic())

    def _answer_fetches(self) -> None:
        for rank in [rank for rank, key in self._fetches.items() if key in self._values]:
            self._send(rank, messages.Fetched(self._values[self._fetches.pop(rank)]))

    def _error(self, rank: int, failure: Failure) -> XferbenchError:
        if failure.kind == "usage":
            return UsageError(failure.cause)
        if failure.kind == "unavailable":
            return Unavailable(failure.cause, failure.remedy)
        return RunError(f"rank {rank} failed while {self.doing(rank)}: {failure.cause}")

    def _send(self, rank: int, message: Message) -> None:
        if not self._server.send(self._members[rank].sender, encode(message)):
            raise PeerLost(f"rank {rank} died or closed its connection while {self.doing(rank)}")

    def check_alive(self) -> None:
        now_s = time.monotonic()
        for rank, member in sorted(self._members.items()):
            self._send(rank, Ping())
            # The connection's own heartbeats go on while an import or a compiler holds the rank's GIL.
            if (received := Server.received_bytes(member.descriptor)) != member.received:
                member.received, member.heard_s = received, now_s
            if now_s - member.heard_s > self._timeout_s:
                raise PeerLost(
                    f"rank {rank} was silent for {self._timeout_s:g} s while {self.doing(rank)}, so frozen or cut off"
                )

    def _watch(self) -> None:
        self._watched_s = now_s = time.monotonic()
        self.check_alive()
        if self._failure is not None:
            if now_s - self._failure[1] > _GRACE_S:
                raise self._failure[0]
        elif missing := sorted(set(range(self._size)) - set(self._members)):
            if now_s - self._progress_s > (limit_s := self._timeout_s + JOIN_ALLOWANCE_S):
                raise PeerLost(
                    f"{name_ranks(missing)} did not reach {self.address} within {limit_s:g} s; "
                    f"check the address, any firewall, and that all ranks have the same {TOKEN_VARIABLE}"
                )
        else:
            self._check_progress(now_s)

    def _check_progress(self, now_s: float) -> None:
        statuses = {rank: member.status for rank, member in sorted(self._members.items())}
        fewest_steps = min(status.steps for status in statuses.values())
        behind = [rank for rank, status in statuses.items() if status.steps == fewest_steps]
        limit_s = self._timeout_s + max(statuses[rank].allowance_s for rank in behind)
        if self._may_idle and len(behind) == self._size:
            self._progress_s = now_s
        elif now_s - self._progress_s > limit_s + _GRACE_S:
            raise PeerLost(
                f"{name_ranks(behind)} stalled while {self.doing(behind[0])}: "
                f"no progress for {limit_s:g} s (see --timeout)"
            )
