"""Makes torch process groups that rendezvous through the group server. The default group is left to the user."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

from xferbench.backends.support.torch_group import open_gloo, open_nccl
from xferbench.control.group_client import GroupClient
from xferbench.control.launchers import MAX_GLOO_RANKS
from xferbench.errors import UsageError

_GRACE_S = 5  # added to torch's timeout to let the group server, which knows the rank, report a stall first


class _GroupStore(Store):
    """A torch Store kept by the group server. It replaces TCPStore, which has no authentication."""

    def __init__(self, group_client: GroupClient) -> None:
        super().__init__()
        self._group_client = group_client

    def set(self, key: str, value: str | bytes) -> None:
        self._group_client.put(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._group_client.fetch(key)

    def clone(self) -> "_GroupStore":
        return self

    def check(self, keys: Sequence[str]) -> bool:
        """Returns False. Only NCCL's monitor thread calls this, to ask whether some rank wants a debug dump."""
        return False

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class ProcessGroups:
    """Holds the gloo and NCCL process groups. Each is made on first use, which all ranks must reach together."""

    def __init__(self, group_client: GroupClient) -> None:
        self._group_client = group_client
        self._store = _GroupStore(group_client)
        self._groups: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        if name not in self._groups:
            client = self._group_client
            if name == "gloo" and client.size > MAX_GLOO_RANKS:
                raise UsageError(f"only `collective` on GPUs takes over {MAX_GLOO_RANKS} ranks, as all else needs gloo")
            client.gather(None, None)
            timeout = timedelta(seconds=client.timeout_s + _GRACE_S)
            arguments = (PrefixStore(name, self._store), client.rank, client.size, client.own_ip, timeout)
            interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").replace(",", " ").split()
            self._groups[name] = open_gloo(*arguments, interfaces) if name == "gloo" else open_nccl(*arguments)
        return self._groups[name]

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].abort()  # unlike a shutdown, this does not wait for the peers
