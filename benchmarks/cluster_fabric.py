"""Hosts made of network namespaces, with shaped NICs, on a flat network or under leaves and spines.

It needs root, and has no way out.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

_SHAPER = "rate {mbit_s:g}mbit burst 64k"
_FLAT_MTU, _ROUTED_MTU = 16000, 9000  # each packet costs CPU time, which all hosts share
_HASH_BY_PORTS = "net.ipv4.fib_multipath_hash_policy=3", "net.ipv4.fib_multipath_hash_fields=0x37"
_QUEUE = "limit 1m"  # deep enough that nothing is dropped


def _batch(tool: str, namespace: str, lines: Iterable[str]) -> None:
    subprocess.run([tool, "-n", namespace, "-batch", "-"], input="\n".join(lines) + "\n", text=True, check=True)


def _run_in(namespace: str, *command: str) -> None:
    subprocess.run(["ip", "netns", "exec", namespace, *command], check=True, stdout=subprocess.DEVNULL)


class Fabric:
    """Host n is `node<n>`. Its `ctl` carries the control channel, and `eth<k>` is on rail k.

    With `spines`, the hosts are shared out in order among `leaves` routers, whose links to each spine carry
    `uplink_nics` times a NIC's rate.
    """

    def __init__(
        self, hosts: int, rails: int, mbit_s: float, leaves: int = 1, spines: int = 0, uplink_nics: float = 1
    ) -> None:
        self.names, self.nics = [f"node{n}" for n in range(hosts)], [f"eth{k}" for k in range(rails)]
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._mbit_s, self._switch = mbit_s, f"xb{os.urandom(3).hex()}"
        self._spaces = [f"{self._switch}-{n}" for n in range(hosts)]
        self._leaves = [f"{self._switch}-leaf{n}" for n in range(leaves)] if spines else [self._switch]
        self._spines = [f"{self._switch}-spine{n}" for n in range(spines)]
        self._all_spaces = [*dict.fromkeys([self._switch, *self._leaves]), *self._spines, *self._spaces]
        self._uplink_nics, self._mtu = uplink_nics, f"mtu {_ROUTED_MTU if spines else _FLAT_MTU}"

    def __enter__(self) -> "Fabric":
        for name in self._all_spaces:
            subprocess.run(["ip", "netns", "add", name], check=True)
        _batch("ip", self._switch, ["link add br-ctl up type bridge"])
        for leaf in self._leaves:
            _batch("ip", leaf, [f"link add br-{nic} up type bridge" for nic in self.nics])
        for n, space in enumerate(self._spaces):
            for switch, nics in ((self._switch, ["ctl"]), (self._leaves[self.leaf_of(n)], self.nics)):
                peer = f"type veth peer name {{0}} netns {space}"
                _batch("ip", switch, map(f"link add {{0}}-{n} up {self._mtu} master br-{{0}} {peer}".format, nics))
            lines = [f"address add {self._ip(n, nic)}/24 dev {nic}" for nic in ("ctl", *self.nics)]
            _batch("ip", space, lines + [f"link set {nic} up {self._mtu}" for nic in ("lo", "ctl", *self.nics)])
            _batch("tc", space, [self._tbf(nic, 1) for nic in self.nics])
            for nic in self.nics if self._spines else ():
                self._route(n, nic, nic)
        for leaf in range(len(self._leaves)) if self._spines else ():
            self._connect_leaf(leaf)
        return self

    def _route(self, host: int, nic: str, name: str) -> None:
        rail, gateway = f"198.19.{16 * self.nics.index(nic)}.0/20", self._ip(host, nic).rpartition(".")[0]
        _batch("ip", self._spaces[host], [f"route replace {rail} via {gateway}.254 dev {name} congctl cubic"])

    def _connect_leaf(self, leaf: int) -> None:
        space, networks = self._leaves[leaf], [f"198.19.{16 * k + leaf}" for k in range(len(self.nics))]
        lines = [f"address add {network}.254/24 dev br-eth{k}" for k, network in enumerate(networks)]
        _batch("ip", space, lines)
        for number, spine in enumerate(self._spines):
            up, down = self.spine_ip(number, leaf), f"198.18.{128 + number}.{4 * leaf + 2}"
            link = f"link add up{number} up {self._mtu} type veth peer name down{leaf} netns {spine}"
            _batch("ip", space, [link, f"address add {down}/30 dev up{number}"])
            lines = [f"link set down{leaf} up {self._mtu}", f"address add {up}/30 dev down{leaf}"]
            _batch("ip", spine, lines + [f"route add {network}.0/24 via {down}" for network in networks])
            _run_in(spine, "sysctl", "net.ipv4.ip_forward=1")
            self.slow_uplink(leaf, number, self._uplink_nics)
        ways = " ".join(f"nexthop via {self.spine_ip(number, leaf)}" for number in range(len(self._spines)))
        _batch("ip", space, [f"route add 198.19.0.0/16 {ways}"])
        _run_in(space, "sysctl", "net.ipv4.ip_forward=1", *_HASH_BY_PORTS)

    def leaf_of(self, host: int) -> int:
        return host * len(self._leaves) // len(self.names)

    def spine_ip(self, spine: int, leaf: int) -> str:
        return f"198.18.{128 + spine}.{4 * leaf + 1}"

    def topology(self) -> str:
        return "".join(f"{name} leaf{self.leaf_of(n)}\n" for n, name in enumerate(self.names))

    def __exit__(self, *_: object) -> None:
        for host, process in self.processes.items():
            self.signal(host, signal.SIGKILL)
            process.wait()
        for name in self._all_spaces:
            subprocess.run(["ip", "netns", "delete", name], check=True)

    def slow_sending(self, host: int, nic: str, share: float) -> None:
        _batch("tc", self._spaces[host], [self._tbf(nic, share)])

    def slow_receiving(self, host: int, nic: str, share: float) -> None:
        _batch("tc", self._leaves[self.leaf_of(host)], [self._tbf(f"{nic}-{host}", share)])

    def slow_uplink(self, leaf: int, spine: int, share: float) -> None:
        _batch("tc", self._leaves[leaf], [self._tbf(f"up{spine}", share)])
        _batch("tc", self._spines[spine], [self._tbf(f"down{leaf}", share)])

    def set_port(self, host: int, nic: str, settings: str) -> None:
        """Changes the switch's end of a host's cable, as in "down" or "master br-eth1"."""
        _batch("ip", self._leaves[self.leaf_of(host)], [f"link set {nic}-{host} {settings}"])

    def rename(self, host: int, nic: str, name: str) -> None:
        _batch("ip", self._spaces[host], [f"link set {nic} down", f"link set {nic} name {name} up"])
        if self._spines:
            self._route(host, nic, name)

    def neighbour_of(self, host: int) -> int:
        """Returns another host under the same leaf."""
        return next(n for n in range(len(self.names)) if n != host and self.leaf_of(n) == self.leaf_of(host))

    def copy_address(self, host: int, owner: int, nic: str) -> None:
        """Gives the host's NIC the address of `owner`, in place of its own."""
        _batch(
            "ip", self._spaces[host], [f"address flush dev {nic}", f"address add {self._ip(owner, nic)}/24 dev {nic}"]
        )
        if self._spines:
            self._route(host, nic, nic)

    def drop_route(self, leaf: int, other_leaf: int, nic: str) -> None:
        """Has one leaf discard what it should send to another."""
        network = f"198.19.{16 * self.nics.index(nic) + other_leaf}.0/24"
        _batch("ip", self._leaves[leaf], [f"route add blackhole {network}"])

    def filter_port(self, host: int, nic: str, rule: str) -> None:
        """Applies an nft rule to each packet on a host's cable, in both directions."""
        self._send_single_packets()
        hooks = {"prerouting": "iifname", "postrouting": "oifname"}
        chains = (
            f'chain {hook} {{ type filter hook {hook} priority 0; {way} "{nic}-{host}" {rule}; }};'
            for hook, way in hooks.items()
        )
        _run_in(self._leaves[self.leaf_of(host)], "nft", f"table bridge faults {{ {' '.join(chains)} }}")

    def filter_spine(self, spine: int, rule: str) -> None:
        self._send_single_packets()
        chain = f"chain forward {{ type filter hook forward priority 0; {rule}; }};"
        _run_in(self._spines[spine], "nft", f"table ip faults {{ {chain} }}")

    def _send_single_packets(self) -> None:
        for space in self._spaces:
            _batch("ip", space, [f"link set {nic} gso_max_segs 1" for nic in self.nics])

    def slow_link(self, sender: int, receiver: int, nic: str, share: float) -> None:
        """At the receiver's switch port, for the sender's packets alone. A port takes one of the two shapers."""
        port, rate = f"dev {nic}-{receiver}", _SHAPER.format(mbit_s=share * self._mbit_s)
        lines = [
            f"qdisc replace {port} root handle 1: htb",
            f"class add {port} parent 1: classid 1:1 htb {rate} cburst 64k quantum 60000",
            f"filter add {port} parent 1: protocol ip u32 match ip src {self._ip(sender, nic)} flowid 1:1",
        ]
        _batch("tc", self._leaves[self.leaf_of(receiver)], lines)

    def run_on(self, host: int, *command: str) -> None:
        _run_in(self._spaces[host], *command)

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
        if self._spines and nic != "ctl":
            return f"198.19.{16 * self.nics.index(nic) + self.leaf_of(host)}.{host + 1}"
        return f"198.18.{['ctl', *self.nics].index(nic)}.{host + 1}"

    def _tbf(self, device: str, share: float) -> str:
        return f"qdisc replace dev {device} root tbf {_SHAPER.format(mbit_s=share * self._mbit_s)} {_QUEUE}"
