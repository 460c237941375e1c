"""Provides one process on each host of a cluster run, either from a launcher such as srun or through ssh."""

import shlex
import shutil
import socket
import sys
import time
from dataclasses import dataclass

from xferbench import settings
from xferbench.control import hosts, launchers
from xferbench.control.children import Child
from xferbench.control.host_files import read_hosts
from xferbench.control.secret import fresh_token, require_secret
from xferbench.control.ssh import RemoteChild, check_command, login_origin
from xferbench.errors import UsageError
from xferbench.settings import Settings, setting
from xferbench.system.address import Address, parse_address, source_ip_towards

_EXIT_GRACE_S = 3.0


@dataclass(frozen=True, kw_only=True)
class HostLauncherOptions(Settings):
    help_title = "Starting the hosts"

    hosts: str | None = setting(
        None, settings.text, "FILE_OR_LIST",
        "Start on these hosts through ssh: a host file, or a list like node[01-32]. Not needed under a launcher.",
        changes="nothing",
    )  # fmt: skip
    ssh: str | None = setting(
        None, settings.text, "COMMAND", "What to log in with, like 'ssh -F FILE'. Default: ssh.", changes="nothing"
    )
    remote_python: str | None = setting(
        None, settings.text, "PATH", "The Python that has xferbench on --hosts. Default: the path of this one.",
        changes="nothing",
    )  # fmt: skip
    rendezvous: str | None = setting(
        None, settings.text, "HOST:PORT",
        "Where the hosts reach the coordinator. Default: what the launcher says, or where ssh logged in from.",
        changes="nothing",
    )  # fmt: skip
    no_auth: bool = setting(
        False, settings.flag, "", "Under a launcher and without a secret, let anyone join.", changes="nothing"
    )

    def input_paths(self) -> list[str]:
        return [*super().input_paths(), *filter(None, [self.hosts])]


@dataclass(frozen=True)
class JoinInfo:
    """Holds what a host's process needs in order to join the coordinator."""

    rank: int
    size: int
    name: str  # this host's name, as the user or the scheduler knows it
    hub: Address  # the coordinator's address; an empty host means the one that the ssh login came from
    token: str | None
    options: Settings

    @property
    def address(self) -> Address:
        return self.hub._replace(host=self.hub.host or login_origin() or launchers.LOOPBACK)


class HostLauncher:
    """Starts the hosts' processes. Under a launcher rank 0 coordinates, and on the others `own` says how to join."""

    def __init__(self, options: HostLauncherOptions, token: str | None) -> None:
        self._options = options
        self._children: dict[int, Child] = {}
        self._losses: dict[int, str] = {}
        self._logins: list[hosts.Login] = []
        self.own: JoinInfo | None = None
        self.token = token
        if options.hosts is None:
            self._use_launcher()
        else:
            self._plan_logins(options.hosts)
        self.size = len(self.names)

    def _use_launcher(self) -> None:
        if self._options.ssh or self._options.remote_python:
            raise UsageError("--ssh and --remote-python are for --hosts")
        rank_info = launchers.find_rank_info(self._options.rendezvous, max_size=hosts.MAX_HOSTS)
        if rank_info is None or rank_info.size < 2:
            raise UsageError(
                "this needs two or more hosts: give --hosts, or start it once on each with srun, mpirun, torchrun or "
                "a Kubernetes Indexed Job"
            )
        self._hub, self.listen_address = rank_info.address, rank_info.listen_address
        require_secret(self.listen_address, self.token, self._options.no_auth)
        self.names = launchers.host_names(rank_info)
        if rank_info.rank:
            name = self.names[rank_info.rank]
            self.own = JoinInfo(rank_info.rank, rank_info.size, name, rank_info.address, self.token, self._options)

    def _plan_logins(self, file_or_list: str) -> None:
        if launchers.launched_size() > 1:
            raise UsageError("a launcher has started this on every host already; drop --hosts, or the launcher")
        self._logins = read_hosts(file_or_list)
        self.names = [login.name for login in self._logins]
        try:
            self._ssh = shlex.split(self._options.ssh or "ssh")
        except ValueError as error:
            raise UsageError(f"--ssh: {error}") from None
        if not shutil.which(self._ssh[0]):
            raise UsageError(f"--hosts needs {self._ssh[0]}, which is not installed; or use a launcher such as srun")
        check_command(self._ssh, self._logins)
        self.token = fresh_token()
        if self._options.rendezvous is not None:
            self._hub = parse_address(self._options.rendezvous)
            self.listen_address = launchers.listen_address_of(self._hub)
        elif self._options.ssh is None and (own_ip := source_ip_towards([login.address for login in self._logins])):
            self._hub = self.listen_address = Address(own_ip, 0)
        else:  # only ssh knows from which of our addresses each host will see the login come
            self._hub = Address("", 0)
            self.listen_address = Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", 0)

    def start(self, module: str, port: int) -> None:
        """Starts the processes that no launcher has started. Each runs `main(pipe)` and receives a JoinInfo."""
        hub, python = self._hub._replace(port=port), self._options.remote_python or sys.executable
        for rank, login in enumerate(self._logins):
            self._children[rank] = RemoteChild(module, login, self._ssh, python)
        if not self._logins:
            self._children[0] = Child(module)
        for rank, child in self._children.items():
            child.pipe.send(JoinInfo(rank, self.size, self.names[rank], hub, self.token, self._options))

    def name_ranks(self, joined: dict[int, str]) -> list[str]:
        """Returns each rank's host, given the names under which some ranks have joined.

        If a launcher placed its ranks otherwise than it listed its hosts, the absent ranks get the unused names.
        """
        absent = [rank for rank in range(self.size) if rank not in joined]
        used = set(joined.values())
        unused = [name for name in self.names if name not in used]
        names = joined | dict(zip(absent, unused, strict=True)) if len(unused) == len(absent) else joined
        return [names.get(rank, expected) for rank, expected in enumerate(self.names)]

    def losses(self) -> dict[int, str]:
        """Returns, by rank, the cause of each exit so far among the processes that `start` started."""
        for rank, child in self._children.items():
            if rank not in self._losses and (status := child.poll()) is not None:
                self._losses[rank] = child.describe_end(status)
        return self._losses

    def close(self) -> None:
        """Ends all started processes. Closing its pipe makes one exit, so all pipes are closed before any wait."""
        for child in self._children.values():
            child.pipe.close()
        deadline_s = time.monotonic() + _EXIT_GRACE_S
        while self._children:
            self._children.popitem()[1].end(deadline_s - time.monotonic())
