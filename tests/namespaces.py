"""Two test hosts: network namespaces joined by a veth pair, with no way out."""

import os
import shlex
import subprocess
from dataclasses import dataclass


@dataclass
class TestHost:
    __test__ = False

    name: str
    ip: str
    ip6: str

    @property
    def prefix(self):
        """Put before a command to run it on this host."""
        return ("ip", "netns", "exec", self.name)

    def run(self, *command):
        subprocess.run([*self.prefix, *command], check=True)

    def shape(self, mbit_s):
        """Hold what this host sends to a rate."""
        self.run(*f"tc qdisc replace dev eth0 root tbf rate {mbit_s}mbit burst 64k latency 50ms".split())

    def cut_off_command(self, rule):
        """A shell command that silently drops the arriving packets that match an nftables expression."""
        table = f"table inet cut {{ chain in {{ type filter hook input priority 0; {rule} drop; }}; }}"
        return shlex.join([*self.prefix, "nft", table])

    def reconnect(self):
        self.run("nft", "flush ruleset")


def make_hosts():
    tag = os.urandom(3).hex()
    hosts = [TestHost(f"xb{tag}{number}", f"192.0.2.{number}", f"2001:db8::{number}") for number in (1, 2)]
    for host in hosts:
        subprocess.run(["ip", "netns", "add", host.name], check=True)
    hosts[0].run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", hosts[1].name)
    for host in hosts:
        host.run("ip", "address", "add", f"{host.ip}/24", "dev", "eth0")
        host.run("ip", "address", "add", f"{host.ip6}/64", "dev", "eth0", "nodad")
        for link in ("lo", "eth0"):
            host.run("ip", "link", "set", link, "up")
    return hosts


def remove_hosts(hosts):
    for host in hosts:
        subprocess.run(["ip", "netns", "delete", host.name], check=True)
