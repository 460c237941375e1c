"""Makes process groups of torch.distributed directly, so its default group stays the user's. Imports torch."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import Store

from xferbench.backends.support import environment
from xferbench.backends.support.data_address import socket_variables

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
    """Opens a gloo group, blocking until every rank has called it. Data uses `interfaces`, or else `own_ip`."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    named = [gloo.create_device(interface=name) for name in interfaces]
    options._devices = named or [gloo.create_device(hostname=own_ip)]
    options._threads, options._timeout = threads, timeout
    return gloo(store, rank, size, options)


def nccl_socket_variables(own_ip: str, is_ip_chosen: bool = False) -> dict[str, str]:
    """Returns the variables that keep NCCL's sockets to `own_ip`. Raises Unavailable if none can.

    An address that the user chose overrides NCCL_SOCKET_IFNAME, which sites set for all jobs.
    """
    # NCCL's RAS service would listen on localhost:28028.
    variables = {"NCCL_RAS_ENABLE": os.environ.get("NCCL_RAS_ENABLE", "0")}
    if is_ip_chosen or not os.environ.get("NCCL_SOCKET_IFNAME"):
        variables |= socket_variables(own_ip, "NCCL", "NCCL_SOCKET")
    return variables


def open_nccl(store: Store, rank: int, size: int, own_ip: str, timeout: timedelta, is_ip_chosen: bool = False) -> Any:
    """Opens an NCCL process group, which on ROCm builds of torch is an RCCL one."""
    # NCCL reads these once for each process, while it waits for the peers, so they cannot be taken back.
    os.environ.update(nccl_socket_variables(own_ip, is_ip_chosen))
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    with environment.defaults(_SURVIVE_ERRORS):
        return nccl(store, rank, size, options)
