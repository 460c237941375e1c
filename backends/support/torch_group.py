"""Makes process groups of torch.distributed directly, so its default group stays the user's. Imports torch."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import Store

from xferbench.backends.support import environment
from xferbench.system import network

# Left alone, torch's NCCL watchdog aborts the whole process on an error.
_SURVIVE_ERRORS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


def open_gloo(
    store: Store,
    rank: int,
    size: int,
    own_ip: str,
    timeout: timedelta,
    interfaces: Sequence[str] = (),
    threads: int = 2,
) -> Any:
    """Blocks until every rank has called it. The data takes `interfaces`, or else leaves from `own_ip`."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    named = [gloo.create_device(interface=name) for name in interfaces]
    options._devices = named or [gloo.create_device(hostname=own_ip)]
    options._threads, options._timeout = threads, timeout
    return gloo(store, rank, size, options)


def open_nccl(store: Store, rank: int, size: int, own_ip: str, timeout: timedelta, is_ip_chosen: bool = False) -> Any:
    """On ROCm builds of torch, the same calls reach RCCL.

    An address that the user chose counts for more than NCCL_SOCKET_IFNAME, which sites set for all jobs.
    """
    # NCCL reads this once for each process, while it waits for the peers, so it cannot be taken back.
    if (interface := network.interface_of(own_ip)) and (is_ip_chosen or "NCCL_SOCKET_IFNAME" not in os.environ):
        os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    with environment.defaults(_SURVIVE_ERRORS):
        return nccl(store, rank, size, options)
