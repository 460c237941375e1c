"""Lists of hosts: `node[01-32]`, and host files such as Open MPI's and MPICH's."""

import math
import os
import re
from collections.abc import Iterable
from typing import Any

from xferbench import files
from xferbench.errors import UsageError
from xferbench.units import MIB

MAX_HOSTS = 4096

# Nothing that ssh could take for an option, or that a shell would act on where a ProxyCommand passes it to one.
_NAME = re.compile(r"(?:\w[\w.-]*@)?[\w:][\w.:-]{0,252}", re.ASCII)
_PATTERN = re.compile(r"(?:[\w.:@-]|\[[0-9,/-]+\])+", re.ASCII)
_WORD = re.compile(r"(?:\[[^\[\]]*\]|[^\s,;])+")
_ATTRIBUTE = re.compile(r"(?<=[\s,;])(?:[\w-]+\s*=\s*[^\s,;]+|[0-9]+)(?![^\s,;])(?![^\[]*\])")  # slots=8, or just 8
_HEADING = re.compile(r"(host|node|server|machine)[ _-]?(name|list)?s?:?|names?", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_MAX_LINE_CHARACTERS = 128 * 1024


def read_hosts(file_or_list: str) -> list[str]:
    """As ssh takes them, so perhaps with `user@`. A host that is named again counts once."""
    if os.path.exists(file_or_list) or "/" in re.sub(r"\[.*\]", "", file_or_list):
        origin, hosts = f"host file {file_or_list}", _read_file(file_or_list)
    else:
        origin = f"{file_or_list!r} is no file, and as a list it"
        hosts = {}
        _add(hosts, dict.fromkeys(_WORD.findall(file_or_list)))
    if len(hosts) < 2:
        raise UsageError(f"{origin} names {'only one host' if hosts else 'no host'}; a cluster needs two or more")
    return list(hosts.values())


def _read_file(path: str) -> dict[str, str]:
    lines = files.read_text(path, "host file", max_bytes=MIB).split("\n")
    rows = [(number, words) for number, line in enumerate(lines, 1) if (words := _words(line))]
    if rows and _HEADING.fullmatch(rows[0][1][0]):
        rows = [(number, words) for number, words in rows[1:] if not _TOTAL.fullmatch(" ".join(words))]
    hosts: dict[str, str] = {}
    seen: set[str] = set()
    for number, words in rows:
        try:
            # Else a title, or a column of racks or addresses, would be taken for hosts.
            if len(words) > 1 and len(rows) > 1:
                raise UsageError(f"{' '.join(words)[:80]!r} is not one host or range; start a comment with #")
            _add(hosts, (word for word in dict.fromkeys(words) if word not in seen))
            seen.update(words)
        except UsageError as error:
            raise UsageError(f"host file {path}, line {number}: {error}") from None
    return hosts


def _words(line: str) -> list[str]:
    unquoted = re.sub("[\"']", " ", line.partition("#")[0])
    return _WORD.findall(_ATTRIBUTE.sub("", unquoted.strip()))


def _add(hosts: dict[str, str], words: Iterable[str]) -> None:
    """`hosts` has them as they were first given, by their plain names."""
    for word in words:
        for host in expand(re.sub(r"^([^:]+):[0-9]+$", r"\1", word)):  # MPICH's count of processes
            if not _NAME.fullmatch(host) or host.isdigit():
                raise UsageError(f"{host[:80]!r} is not a host name")
            hosts.setdefault(without_user(host).lower(), host)
        if len(hosts) > MAX_HOSTS:
            raise UsageError(f"the hosts are over the limit of {MAX_HOSTS}")


def _count(pattern: str) -> int:
    """At most how many hosts it stands for, without making them."""
    if len(pattern) > _MAX_LINE_CHARACTERS or not _PATTERN.fullmatch(pattern) or re.search(r"[0-9]{40}", pattern):
        raise UsageError(f"{pattern[:80]!r} is not a host name, nor a range like node[01-32]")
    groups = (re.findall(r"([0-9]+)(?:-([0-9]+))?(?:/[0-9]+)?", group) for group in re.findall(r"\[(.*?)\]", pattern))
    return math.prod(sum(abs(int(last or first) - int(first)) + 1 for first, last in ranges) for ranges in groups)


def expand(host_list: str) -> list[str]:
    """In the order given, as Slurm numbers its nodes: `gpu[07-08],login1` gives gpu07, gpu08 and login1."""
    from ClusterShell.NodeSet import NodeSetException

    hosts: list[str] = []
    for pattern in _WORD.findall(host_list):
        if len(hosts) + _count(pattern) > MAX_HOSTS:
            raise UsageError(f"{pattern[:80]} is over the limit of {MAX_HOSTS} hosts")
        try:
            hosts += _node_set(pattern) if "[" in pattern else [pattern]
        except NodeSetException as error:
            raise UsageError(f"{pattern[:80]!r} is not a range like node[01-32]: {error}") from None
    return hosts


def _node_set(pattern: str) -> Any:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    return NodeSet(pattern, resolver=RESOLVER_NOGROUP)  # a group's resolver would run commands


def is_host_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def without_user(host: str) -> str:
    return host.rpartition("@")[2]
