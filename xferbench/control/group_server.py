"""The rendezvous server beside rank 0. It assigns ranks, relays small messages and names dead or stalled ranks."""

import collections
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xferbench.control import group_client as m
from xferbench.control.hub import Client, Hub, Loss
from xferbench.control.liveness import DIED, JOIN_ALLOWANCE_S, PING_INTERVAL_S
from xferbench.control.messages import BadMessage, Bye, Failure, Message, Ping, encode
from xferbench.control.secret import TOKEN_VARIABLE
from xferbench.errors import PeerLost, RunError, Unavailable, UsageError, XferbenchError
from xferbench.system.address import is_loopback

# Stalls and errors are reported this late, as a frozen or dead rank may be their real cause and should be named.
_GRACE_S = 0.4
_CLOSE_S = 4.0


class RankInterrupted(RunError):
    pass


@dataclass
class _ConnectedRank:
    client: Client
    join: m.Join
    status: m.Status = field(default_factory=lambda: m.Status(0, "starting", 0))
    rank: int = -1  # -1 until a rank is assigned


class GroupServer:
    def __init__(
        self,
        listener: socket.socket,
        token: str | None,
        size: int,
        timeout_s: float,
        *,
        reports: Any = m.ToServer,
        may_idle: bool = False,
        join_allowance_s: float = JOIN_ALLOWANCE_S,
    ) -> None:
        """`reports` is the union of the further messages that ranks may send, which `serve` passes on.

        `may_idle` lets ranks work by themselves for any time, as long as none waits for another.
        """
        self._hub: Hub[Message] = Hub(listener, token, m.ToServer | reports)
        self.address, self._hub.ping_interval_s = self._hub.address, m.ping_interval_of(size)
        self._size, self._timeout_s, self._may_idle = size, timeout_s, may_idle
        self._join_limit_s = timeout_s + join_allowance_s
        self._peers: dict[Client, _ConnectedRank] = {}
        self._ranks: dict[int, _ConnectedRank] = {}
        self._finished: set[int] = set()
        self._bodies: dict[int, bytes] = {}
        self._values: dict[str, bytes] = {}
        self._fetchers: dict[str, list[Client]] = collections.defaultdict(list)
        self._failure: tuple[int, XferbenchError, float] | None = None  # the first report's rank, error and time
        self._failed_rank: int | None = None  # set once that error has stopped the group
        self._progress_s = self._watched_s = time.monotonic()

    @property
    def present(self) -> int:
        return len(self._peers)

    @property
    def is_finished(self) -> bool:
        return len(self._finished) == self._size

    def doing(self, rank: int) -> str:
        return self._ranks[rank].status.doing if rank in self._ranks else "starting"

    def serve(self, report: Callable[[int, Any], None] = lambda rank, message: None) -> None:
        """Waits briefly for messages and handles them, passing reports to `report`. Raises if the group must stop."""
        self._hub.wait()
        for client, event in self._hub.events():
            if (peer := self._peers.get(client)) is None:
                if isinstance(event, m.Join):
                    self._admit(client, event)
                elif isinstance(event, BadMessage):
                    self._hub.send(client, m.Stop(event.exit_status, str(event), is_refusal=True))
            elif isinstance(event, Loss | Bye):
                self._lose(peer, event.cause if isinstance(event, Loss) else DIED)
            elif isinstance(event, BadMessage):
                raise event
            elif isinstance(event, m.ToServer):
                self._handle(peer, event)
            else:
                report(peer.rank, event)
        if time.monotonic() - self._watched_s >= PING_INTERVAL_S:
            self._check_deadlines()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Serves in a background thread until the ranks finish or the block ends, and then closes the server."""
        leaving = threading.Event()

        def serve_to_the_end() -> None:
            try:
                while not self.is_finished:
                    if leaving.is_set():
                        raise PeerLost("rank 0 left")
                    self.serve()
            except XferbenchError as error:
                self.close(error.exit_status, str(error))
            else:
                self.close(0)

        thread = threading.Thread(target=serve_to_the_end, name="group server", daemon=True)
        thread.start()
        try:
            yield
        finally:
            leaving.set()
            thread.join(_CLOSE_S)

    def check_alive(self) -> None:
        """Raises PeerLost at once if a rank is lost, which `serve` would only report a moment later."""
        for client, loss in self._hub.ping_members():
            self._lose(self._peers[client], loss.cause)

    def close(self, exit_status: int, error: str = "") -> None:
        is_refusal = exit_status == UsageError.exit_status
        self._broadcast(self._peers, m.Stop(exit_status, error, is_refusal, self._failed_rank))
        self._hub.close()

    def _admit(self, client: Client, join: m.Join) -> None:
        if join.rank in self._ranks:
            refusal = f"another process is already rank {join.rank} there; give each job its own --rendezvous"
            self._hub.send(client, m.Stop(UsageError.exit_status, refusal, is_refusal=True))
        elif not self._has_room(join):
            self._hub.send(client, m.Stop(RunError.exit_status, f"another run holds {self.address}"))
        elif self._hub.admit(client, self._timeout_s):
            self._peers[client] = peer = _ConnectedRank(client, join)
            self._progress_s = time.monotonic()
            if join.rank is not None:
                peer.rank, self._ranks[join.rank] = join.rank, peer
            if 0 in self._ranks:  # the checks wait for rank 0, so that it too hears of a mismatch
                for unchecked in self._peers.values() if join.rank == 0 else [peer]:
                    self._check_settings(unchecked.join)
                if self.present >= self._size:
                    self._begin()

    def _has_room(self, join: m.Join) -> bool:
        """Returns whether the process may join. One that asks for any rank is turned away once the group is full."""
        places = self._size if 0 in self._ranks else self._size - 1
        if len(self._ranks) < self._size and self.present + 1 >= places:
            for peer in self._unassigned():
                if not self._hub.send(peer.client, Ping()):  # a crashed one must not take its successor's rank
                    self._lose(peer, DIED)
        return join.rank is not None or self.present < places

    def _check_settings(self, join: m.Join) -> None:
        own, who = self._ranks[0].join.settings, "another" if join.rank is None else f"rank {join.rank}"
        differences = [
            f"{name} is {own.get(name)} on rank 0 and {join.settings.get(name)} on {who}"
            for name in own | join.settings
            if own.get(name) != join.settings.get(name)
        ]
        if differences:
            raise UsageError(
                f"the ranks need the same release and options, but have different settings: {'; '.join(differences)}"
            )
        if join.size != self._size or (join.rank or 0) >= self._size:
            raise UsageError(f"{who} expects {join.size} ranks, and rank 0 expects {self._size}")

    def _begin(self) -> None:
        for rank, peer in zip(self._missing(), self._unassigned(), strict=False):
            peer.rank, self._ranks[rank] = rank, peer
        # Ranks on the server's host may have come over loopback, which is no address to give to other hosts.
        public_ip = next((client.hub_ip for client in self._peers if not is_loopback(client.ip)), None)
        for rank, peer in self._ranks.items():
            own_ip = peer.client.ip
            self._hub.send(peer.client, m.AllJoined(rank, public_ip if public_ip and is_loopback(own_ip) else own_ip))

    def _unassigned(self) -> list[_ConnectedRank]:
        return [peer for peer in self._peers.values() if peer.rank < 0]

    def _missing(self) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self._ranks]

    def _lose(self, peer: _ConnectedRank, cause: str) -> None:
        if peer.rank >= 0:
            raise PeerLost(f"rank {peer.rank} {cause}, while {peer.status.doing}")
        del self._peers[peer.client]
        self._hub.drop(peer.client)
        self._hub.send(peer.client, m.Stop(RunError.exit_status, f"it {cause}"))  # it may wake up and join again

    def _handle(self, peer: _ConnectedRank, message: m.ToServer) -> None:
        rank = peer.rank
        if isinstance(message, m.Status):
            if message != peer.status:
                peer.status, self._progress_s = message, time.monotonic()
        elif isinstance(message, m.Gather):
            self._bodies[rank] = message.body
            if len(self._bodies) == message.ranks:
                clients = [self._ranks[sender].client for sender in self._bodies]
                self._broadcast(clients, m.Gathered([body for _, body in sorted(self._bodies.items())]))
                self._bodies = {}
        elif isinstance(message, m.Put | m.Fetch):
            if isinstance(message, m.Put):
                self._values[message.key] = message.value
            else:
                self._fetchers[message.key].append(peer.client)
            if message.key in self._values:
                self._broadcast(self._fetchers.pop(message.key, []), m.Fetched(self._values[message.key]))
        elif isinstance(message, m.Finished):
            self._finished.add(rank)
        elif isinstance(message, m.Interrupted):
            raise RankInterrupted(f"rank {rank} was interrupted")
        elif isinstance(message, Failure):
            self._failure = self._failure or (rank, self._error(rank, message), time.monotonic())

    def _error(self, rank: int, failure: Failure) -> XferbenchError:
        if failure.kind == "usage":
            return UsageError(failure.cause)
        if failure.kind == "unavailable":
            return Unavailable(failure.cause, failure.remedy)
        return RunError(f"rank {rank} failed while {self.doing(rank)}: {failure.cause}")

    def _broadcast(self, clients: Iterable[Client], message: Message) -> None:
        body = encode(message)
        for client in clients:
            self._hub.send(client, body)

    def _check_deadlines(self) -> None:
        self._watched_s = now_s = time.monotonic()
        if self._failure is not None:
            rank, error, reported_s = self._failure
            if now_s - reported_s > _GRACE_S:
                self._failed_rank = rank
                raise error
        elif missing := self._missing():
            if now_s - self._progress_s > self._join_limit_s:
                raise PeerLost(
                    f"{_name_ranks(missing)} did not reach {self.address} within {self._join_limit_s:g} s; "
                    f"check the address, any firewall, and that all ranks have the same {TOKEN_VARIABLE}"
                )
        else:
            self._check_progress(now_s)

    def _check_progress(self, now_s: float) -> None:
        statuses = {rank: peer.status for rank, peer in sorted(self._ranks.items())}
        fewest_steps = min(status.steps for status in statuses.values())
        behind = [rank for rank, status in statuses.items() if status.steps == fewest_steps]
        limit_s = self._timeout_s + max(statuses[rank].allowance_s for rank in behind)
        if self._may_idle and len(behind) == self._size:
            self._progress_s = now_s
        elif now_s - self._progress_s > limit_s + _GRACE_S:
            raise PeerLost(
                f"{_name_ranks(behind)} stalled while {self.doing(behind[0])}: "
                f"no progress for {limit_s:g} s (see --timeout)"
            )


def _name_ranks(ranks: list[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}"
