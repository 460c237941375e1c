"""Process groups of torch.distributed that meet through the hub. They leave torch's default group to the user."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore, Store

from xferbench.backends.support import environment
from xferbench.backends.support.torch_groups import SURVIVE_ERRORS
from xferbench.ranks import messages
from xferbench.ranks.link import Link
from xferbench.system import network

_GRACE_S = 5  # lets the hub, which knows the rank, report a stall first


class _HubStore(Store):
    """In place of TCPStore, which admits anyone."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def set(self, key: str, value: str | bytes) -> None:
        self._link.send(messages.Put(key, value.encode() if isinstance(value, str) else value))

    def get(self, key: str) -> bytes:
        self._link.send(messages.Fetch(key))
        return self._link.receive(messages.Fetched).value

    def clone(self) -> "_HubStore":
        return self

    def check(self, keys: Sequence[str]) -> bool:
        """Only NCCL's monitor asks, from a thread of its own, whether some rank wants a debug dump."""
        return False

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class ProcessGroups:
    """Each is made on first use, which all ranks must reach together."""

    def __init__(self, link: Link, own_ip: str) -> None:
        self._link, self._own_ip = link, own_ip
        self._store = _HubStore(link)
        self._groups: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        if name not in self._groups:
            self._link.gather(None, None)
            kind, options = self._gloo() if name == "gloo" else self._nccl()
            options._timeout = timedelta(seconds=self._link.timeout_s + _GRACE_S)
            seat = self._link.seat
            with environment.defaults(SURVIVE_ERRORS):
                self._groups[name] = kind(PrefixStore(name, self._store), seat.rank, seat.size, options)
        return self._groups[name]

    def _gloo(self) -> tuple[Any, Any]:
        gloo: Any = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        chosen = [gloo.create_device(interface=name) for name in interfaces]
        options._devices = chosen or [gloo.create_device(hostname=self._own_ip)]
        return gloo, options

    def _nccl(self) -> tuple[Any, Any]:
        if interface := network.interface_of(self._own_ip):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        nccl: Any = torch.distributed.ProcessGroupNCCL
        return nccl, nccl.Options()

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].abort()  # unlike a shutdown, this does not wait for the peers
