"""nixlbench's two runtimes, ETCD and ASIO. Each decides which process is rank 0, its address, and the secret."""

import abc
import contextlib
import socket
import time

from xferbench.control.secret import fresh_token, require_secret
from xferbench.errors import RunError, UsageError
from xferbench.nixlbench import etcd
from xferbench.nixlbench.flags import Flags
from xferbench.resources import Resource
from xferbench.system.address import Address, is_loopback, listen, parse_address

_POLL_INTERVAL_S = 0.3


class TryAgain(Exception):
    """The rendezvous must start over, for the reason given."""


class Runtime(Resource, abc.ABC):
    place: str  # where the processes look for each other, for error messages
    token: str | None  # the secret of the rank 0 that `find_hub` last returned

    @abc.abstractmethod
    def find_hub(self) -> socket.socket | Address:
        """Returns a listening socket if this process is to be rank 0, or else rank 0's address. May raise TryAgain."""

    def while_hosting(self) -> None:
        """Rank 0 calls this often while it waits for the others. It may raise TryAgain."""

    def note_refusal(self) -> None:
        """Tells the runtime that nothing listens at the address that `find_hub` last returned."""


def _asio_address(flags: Flags) -> Address:
    host = flags.asio_address.strip().strip("[]")
    try:
        return parse_address(str(Address(host, flags.asio_port)) if host.count(":") != 1 else "")
    except UsageError:
        raise UsageError(f"--asio_address: {flags.asio_address!r} is not an IP address or a host name") from None


class _AsioRuntime(Runtime):
    """Makes rank 0 of the process that manages to bind --asio_address. The other connects to it."""

    def __init__(self, flags: Flags, token: str | None) -> None:
        super().__init__()
        self._address = _asio_address(flags)
        self.place, self.token = str(self._address), token
        require_secret(self._address, token, flags.no_auth)

    def find_hub(self) -> socket.socket | Address:
        try:
            return listen(self._address)
        except RunError:
            return self._address


class _EtcdRuntime(Runtime):
    """Makes rank 0 of the process that creates the group's key in etcd. The key lasts until all have joined.

    It holds rank 0's address and, if the user gave rank 0 no secret, a space and a fresh secret.
    """

    def __init__(self, flags: Flags, token: str | None) -> None:
        super().__init__()
        self.token = self._user_token = token
        self.place = f"group {flags.benchmark_group!r} of etcd {flags.etcd_endpoints}"
        self._etcd = self.owning(etcd.Etcd(flags.etcd_endpoints))
        self._hub_key = f"xferbench/{flags.benchmark_group}/hub"
        self._outside_key = f"xferbench/{flags.benchmark_group}/etcd_host"
        self._hosted: Address | None = None
        self._published = ""  # the key's value, as `find_hub` last wrote or read it
        self._polled_s = 0.0

    def find_hub(self) -> socket.socket | Address:
        self._etcd.keep_alive()
        if self._hosted is not None:
            self._etcd.delete(self._hub_key, self._published)
        listener = listen(Address(self._own_ip(), 0))
        self._hosted = Address(*listener.getsockname()[:2])
        self.token = self._user_token or fresh_token()
        self._published = str(self._hosted) if self._user_token else f"{self._hosted} {self.token}"
        if self._etcd.create(self._hub_key, self._published):
            return listener
        self._hosted = None
        listener.close()
        if (published := self._etcd.get(self._hub_key)) is None:
            raise TryAgain("rank 0 left")
        address, _, published_token = published.partition(" ")
        hub, self._published = parse_address(address), published
        self.token = self._user_token or published_token or None
        if is_loopback(hub.host) and not is_loopback(self._etcd.local_ip):
            # Rank 0 knows etcd as localhost, so it runs on etcd's host. Tell it how others reach that host.
            self._etcd.create(self._outside_key, self._etcd.server_ip)
            raise TryAgain("rank 0 listens on loopback only; give all processes the same --etcd_endpoints")
        return hub

    def _own_ip(self) -> str:
        """Returns the IP to listen on: the one that reaches etcd or, if that is loopback, one that a peer published."""
        if is_loopback(self._etcd.local_ip) and (outside_ip := self._etcd.get(self._outside_key)):
            with contextlib.suppress(RunError), listen(Address(outside_ip, 0)):
                return outside_ip
        return self._etcd.local_ip

    def while_hosting(self) -> None:
        if time.monotonic() - self._polled_s < _POLL_INTERVAL_S:
            return
        self._polled_s = time.monotonic()
        self._etcd.keep_alive()
        assert self._hosted is not None
        if self._etcd.get(self._hub_key) != self._published:
            raise TryAgain(f"another process could not reach {self._hosted}; check for a firewall")
        if is_loopback(self._hosted.host) and not is_loopback(self._own_ip()):
            raise TryAgain("another host is waiting")

    def note_refusal(self) -> None:
        """Deletes the key, which a crashed run left, so that this run need not wait for its lease to expire."""
        self._etcd.delete(self._hub_key, self._published)


def check_addresses(flags: Flags) -> None:
    """Raises UsageError if --asio_address or --etcd_endpoints is malformed. It contacts nothing."""
    if flags.runtime_type == "ASIO":
        _asio_address(flags)
    if flags.etcd_endpoints:
        etcd.parse_endpoints(flags.etcd_endpoints)


def open_runtime(flags: Flags, token: str | None) -> Runtime:
    return _AsioRuntime(flags, token) if flags.runtime_type == "ASIO" else _EtcdRuntime(flags, token)
