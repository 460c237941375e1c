"""A rank's connection to the group server, and the messages that the two exchange."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from xferbench.control.launchers import MAX_RANKS
from xferbench.control.liveness import JOIN_ALLOWANCE_S, PING_INTERVAL_S
from xferbench.control.member import Member
from xferbench.control.messages import MAX_MESSAGE_BYTES, Bye, Failure, Message, Name, decode, encode
from xferbench.errors import PeerLost, RunError
from xferbench.system.address import Address

T = TypeVar("T")


class Join(Message):
    rank: Annotated[int, Meta(ge=0, lt=MAX_RANKS)] | None  # None lets the server assign any rank but 0
    size: int
    settings: dict[Name, str]  # the server refuses ranks whose settings differ from rank 0's


class Status(Message):
    """Reports a rank's progress to the group server, and serves as its ping."""

    steps: int  # counts the collectives entered, so the rank that the others wait for has the fewest
    doing: Annotated[str, Meta(max_length=1000)]
    allowance_s: Annotated[float, Meta(ge=0)]  # how far the current activity may exceed the timeout


class Gather(Message):
    body: bytes
    ranks: int  # how many ranks take part, counted from rank 0


class Put(Message):
    key: Name
    value: bytes


class Fetch(Message):
    """Asks for a value from the group's key-value store. The reply comes once some rank has put the key."""

    key: Name


class Interrupted(Message):
    pass


class Finished(Message):
    pass


class AllJoined(Message):
    """Tells a rank that the rendezvous is complete, as every rank has joined."""

    rank: int
    own_ip: str  # the address at which the other ranks can reach the receiver


class Gathered(Message):
    bodies: list[bytes]


class Fetched(Message):
    value: bytes


class Stop(Message):
    exit_status: Annotated[int, Meta(ge=0, le=255)]
    error: str = ""
    is_refusal: bool = False  # joining again would end the same way
    failed_rank: int | None = None  # the rank whose reported error stopped the group, if that is the cause


ToServer = Join | Status | Gather | Put | Fetch | Failure | Interrupted | Finished | Bye
FromServer = AllJoined | Gathered | Fetched | Stop


def ping_interval_of(ranks: int) -> float:
    """Returns the seconds between pings. They grow in a large group, as one process must hear from every rank."""
    return PING_INTERVAL_S * max(1, ranks / 256)


class _GroupStopped(PeerLost):
    def __init__(self, stop: Stop) -> None:
        super().__init__(stop.error or "the job has ended")
        self.stop = stop


class GroupClient(Member[FromServer]):
    """A rank's connection to the group server. A background thread sends pings and notices when the group stops."""

    hub_name = hub_role = "rank 0"

    rank: int  # `begin` sets this and `own_ip`
    own_ip: str

    def __init__(
        self,
        address: Address,
        token: str | None,
        timeout_s: float,
        join: Join,
        check: Callable[[], None] = lambda: None,
        allowance_s: float = JOIN_ALLOWANCE_S,
    ) -> None:
        """Connects and sends `join`. `check` is called while waiting for the server, and may raise to give up."""
        self.size, self.max_message_bytes = join.size, MAX_MESSAGE_BYTES * join.size
        self.steps, self.ping_interval_s = 0, ping_interval_of(join.size)
        self._activity = ("starting", 0.0)
        super().__init__(address, token, timeout_s, FromServer, check, allowance_s)
        self._check_stop = lambda: None  # later waits are each given their own `check`
        self.send(join)
        self._closing = threading.Event()
        self._ping_thread = threading.Thread(target=self._ping_until_closed, name="group client", daemon=True)
        self._ping_thread.start()

    @property
    def stop(self) -> Stop | None:
        """Returns why the group stopped or the connection was lost, or None while the group runs."""
        if (lost := self._lost) is None:
            return None
        if isinstance(lost, _GroupStopped):
            return lost.stop
        return Stop(lost.exit_status, str(lost), is_refusal=not isinstance(lost, PeerLost))

    @property
    def activity(self) -> str:
        return self._activity[0]

    @contextlib.contextmanager
    def doing(self, activity: str, allowance_s: float = 0.0) -> Iterator[None]:
        """Names the work in the block for error messages, and lets it take `allowance_s` beyond the timeout."""
        outer, self._activity = self._activity, (activity, allowance_s)
        yield
        self._activity = outer  # skipped after an error, whose report should name the activity

    def check(self) -> None:
        """Raises PeerLost if the group has stopped."""
        if self._lost is not None:
            raise PeerLost(str(self._lost))

    def send(self, message: Message) -> None:
        with self._lock:
            self._send(self._ping())
            self._send(message)

    def begin(self, check: Callable[[], None] = lambda: None) -> None:
        """Waits until all ranks have joined. The group server times out this wait, as it does every other."""
        joined = self._expect(AllJoined, check)
        self.rank, self.own_ip = joined.rank, joined.own_ip

    def gather(
        self, value: Any, kind: Any, ranks: int | None = None, check: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """All-gathers `value` among all ranks, or the first `ranks`. Returns the values, of type `kind`, by rank."""
        self.steps += 1
        self.send(Gather(encode(value), ranks or self.size))
        return [decode(body, kind) for body in self._expect(Gathered, check).bodies]

    def put(self, key: str, value: bytes) -> None:
        self.send(Put(key, value))

    def fetch(self, key: str) -> bytes:
        self.send(Fetch(key))
        return self._expect(Fetched).value

    def await_stop(self, check: Callable[[], None] = lambda: None) -> Stop:
        while (stop := self.stop) is None:
            try:
                self.receive(check)
            except RunError:
                if self._lost is None:
                    raise
        return stop

    def close(self, failure: str | None = None) -> None:
        self._closing.set()
        self._ping_thread.join()
        super().close(failure)

    def _expect(self, kind: type[T], check: Callable[[], None] = lambda: None) -> T:
        if not isinstance(reply := self.receive(check), kind):
            raise RunError(f"rank 0 sent {type(reply).__name__} out of turn")
        return reply

    def _ping_until_closed(self) -> None:
        with contextlib.suppress(RunError):  # the `stop` property reports the error
            while not self._closing.wait(self.ping_interval_s / 2):
                self.keep_alive()

    def _ping(self) -> Message:
        return Status(self.steps, *self._activity)

    def _deliver(self, message: FromServer) -> None:
        if isinstance(message, Stop):
            raise _GroupStopped(message)
        super()._deliver(message)
