"""Hosts made of network namespaces, with shaped NICs on one bridge for each rail. It needs root, and has no way out."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

_SHAPER = "rate {mbit_s:g}mbit burst 64k"
_MTU = "mtu 16000"  # each packet costs CPU time, which all hosts share
_QUEUE = "limit 1m"  # deep enough that nothing is dropped


def _batch(tool: str, namespace: str, lines: Iterable[str]) -> None:
    subprocess.run([tool, "-n", namespace, "-batch", "-"], input="\n".join(lines) + "\n", text=True, check=True)


class Fabric:
    """Host n is `node<n>`. Its `ctl` carries the control channel, and `eth<k>` is on rail k."""

    def __init__(self, hosts: int, rails: int, mbit_s: float) -> None:
        self.names, self.nics = [f"node{n}" for n in range(hosts)], [f"eth{k}" for k in range(rails)]
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._mbit_s, self._switch = mbit_s, f"xb{os.urandom(3).hex()}"
        self._spaces = [f"{self._switch}-{n}" for n in range(hosts)]

    def __enter__(self) -> "Fabric":
        for name in (self._switch, *self._spaces):
            subprocess.run(["ip", "netns", "add", name], check=True)
        networks = ["ctl", *self.nics]
        lines = [f"link add br-{nic} up type bridge" for nic in networks]
        for n, space in enumerate(self._spaces):
            for nic in networks:
                lines.append(f"link add {nic}-{n} up {_MTU} master br-{nic} type veth peer name {nic} netns {space}")
        _batch("ip", self._switch, lines)
        for n, space in enumerate(self._spaces):
            lines = [f"address add {self._ip(n, nic)}/24 dev {nic}" for nic in networks]
            _batch("ip", space, lines + [f"link set {nic} up {_MTU}" for nic in ("lo", *networks)])
            _batch("tc", space, [self._tbf(nic, 1) for nic in self.nics])
        return self

    def __exit__(self, *_: object) -> None:
        for host, process in self.processes.items():
            self.signal(host, signal.SIGKILL)
            process.wait()
        for name in (self._switch, *self._spaces):
            subprocess.run(["ip", "netns", "delete", name], check=True)

    def slow_sending(self, host: int, nic: str, share: float) -> None:
        _batch("tc", self._spaces[host], [self._tbf(nic, share)])

    def slow_receiving(self, host: int, nic: str, share: float) -> None:
        _batch("tc", self._switch, [self._tbf(f"{nic}-{host}", share)])

    def slow_link(self, sender: int, receiver: int, nic: str, share: float) -> None:
        """At the receiver's switch port, for the sender's packets alone. A port takes one of the two shapers."""
        port, rate = f"dev {nic}-{receiver}", _SHAPER.format(mbit_s=share * self._mbit_s)
        lines = [
            f"qdisc replace {port} root handle 1: htb",
            f"class add {port} parent 1: classid 1:1 htb {rate} cburst 64k quantum 60000",
            f"filter add {port} parent 1: protocol ip u32 match ip src {self._ip(sender, nic)} flowid 1:1",
        ]
        _batch("tc", self._switch, lines)

    def run_on(self, host: int, *command: str) -> None:
        subprocess.run(["ip", "netns", "exec", self._spaces[host], *command], check=True)

    def start(self, arguments: Sequence[str], folder: Path, without: Iterable[int] = ()) -> None:
        """`xferbench cluster` on each host, as torchrun would. Host 0 writes `folder`/result.json."""
        variables = {"WORLD_SIZE": str(len(self.names)), "MASTER_ADDR": self._ip(0, "ctl"), "MASTER_PORT": "29500"}
        variables |= {"XFERBENCH_TOKEN": os.urandom(16).hex()}
        command = [sys.executable, "-P", "-m", "xferbench", "cluster", *arguments, "-o", "result.json"]
        for n in sorted(set(range(len(self.names))) - set(without)):
            named = ["unshare", "-u", "sh", "-c", 'hostname "$0" && exec "$@"', self.names[n]]
            with (folder / f"{self.names[n]}.log").open("wb") as log:
                self.processes[n] = subprocess.Popen(
                    ["ip", "netns", "exec", self._spaces[n], *named, *command],
                    env=os.environ | variables | {"RANK": str(n), "NCCL_HOSTID": self.names[n]},  # they may share a GPU
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )

    def pids(self, host: int) -> list[int]:
        listing = subprocess.run(["ip", "netns", "pids", self._spaces[host]], capture_output=True, check=True)
        return list(map(int, listing.stdout.split()))

    def signal(self, host: int, number: int) -> None:
        """To every process of a host, as when the machine dies or freezes."""
        for pid in self.pids(host):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _ip(self, host: int, nic: str) -> str:
        return f"198.18.{['ctl', *self.nics].index(nic)}.{host + 1}"

    def _tbf(self, device: str, share: float) -> str:
        return f"qdisc replace dev {device} root tbf {_SHAPER.format(mbit_s=share * self._mbit_s)} {_QUEUE}"
