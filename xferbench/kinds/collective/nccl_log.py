"""Reads from NCCL's debug log which algorithm, protocol, transports and NICs it took."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

from xferbench.backends.support import environment

_ALGORITHM = re.compile(r"Bytes -> Algo (\w+) proto (\w+)")
_CONNECTION = re.compile(r" via (?:(P2P|SHM)\b|((?:COLL)?NET/[^/\n]+)/(\d+)(?:\(\d+\))?(/GDRDMA)?)")
_DEVICE_LIST = re.compile(r"NET/(\w+) : Using (.*)")
_MERGED_DEVICE = re.compile(r"NET/(\w+) : Made virtual device \[(\d+)\] name=(\S+)")
_ECHO_INTERVAL_S = 0.1


def algorithm_in(log: str) -> tuple[str | None, str | None]:
    """Returns the algorithm and protocol of the log's last collective. Only rank 0 logs them."""
    found: list[tuple[str | None, str | None]] = [(None, None), *_ALGORITHM.findall(log)]
    return found[-1]


def transports_in(log: str) -> set[str]:
    return {local or network + gpudirect for local, network, _, gpudirect in _CONNECTION.findall(log)}


def nics_in(log: str) -> set[str]:
    """Returns the NICs of the log's connections. One whose name the log does not give is named by its number."""
    names: dict[tuple[bool, str], list[str]] = {}  # by whether it is a socket's, and by its number
    for network, devices in _DEVICE_LIST.findall(log):
        is_socket = network == "Socket"  # a socket's device reads "[0]eth0:ADDRESS", and RDMA's "[0]mlx5_0:1/IB"
        for number, name in re.findall(r"\[(\d+)\]([^:\s]+)" if is_socket else r"\[(\d+)\]([^/\s]+)", devices):
            names[is_socket, number] = name.split("+")
    for network, number, name in _MERGED_DEVICE.findall(log):
        names.setdefault((network == "Socket", number), name.split("+"))
    used = {(network == "NET/Socket", number) for _, network, number, _ in _CONNECTION.findall(log) if network}
    return {name for device in used for name in names.get(device, [device[1]])}


@contextlib.contextmanager
def captured_log(reread_settings: Callable[[], None]) -> Iterator[Callable[[], str]]:
    """Has NCCL log into memory, and yields a function that returns the text that is new since its last call.

    Afterwards the user's settings apply again, as a line for each call would slow small collectives down. A user who
    set NCCL_DEBUG gets the lines on stderr as they come, since they matter most when NCCL hangs.
    """
    descriptor, level = os.memfd_create("nccl-log"), os.environ.get("NCCL_DEBUG", "").upper()
    path = f"/proc/self/fd/{descriptor}"
    ours = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV,NET,TUNING", "NCCL_DEBUG_FILE": path}
    is_over = threading.Event()

    def echo(file: TextIO) -> None:
        with file:
            is_last = False
            while not is_last:
                is_last = is_over.wait(_ECHO_INTERVAL_S)
                sys.stderr.writelines(line for line in file if level != "WARN" or " NCCL WARN " in line)

    if level in ("WARN", "INFO", "TRACE"):
        threading.Thread(target=echo, args=[open(path, errors="replace")], name="NCCL log", daemon=True).start()  # noqa: SIM115
    try:
        with environment.overrides(ours, is_exclusive=False), open(descriptor, errors="replace") as log:
            reread_settings()
            yield log.read
    finally:
        is_over.set()
        reread_settings()
