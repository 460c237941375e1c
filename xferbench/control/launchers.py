"""Reads this process's rank, the world size and rank 0's address from torchrun, srun, MPI or Kubernetes."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from xferbench.control import hosts
from xferbench.errors import RunError, UsageError, prefixed
from xferbench.redaction import as_utf8
from xferbench.settings import integer
from xferbench.system.address import Address, is_loopback, parse_address, resolve, source_ip_towards

LOOPBACK = "127.0.0.1"
MAX_RANKS = 1024  # the bytes that the group server relays grow with the square of this
MAX_GLOO_RANKS = 256  # gloo connects every pair of ranks, and the bytes that takes grow with the cube
_FIRST_PORT = 29501
_SLURM_PORTS = 2000
_LAST_SLURM_STEP = 0xFFFFFFF0  # the numbers above it, which newer releases print as negative, mark steps such as batch
_BY_HAND = "the environment"  # a script or a container's hook has set torchrun's variables

# The variables for the rank, the size, the rank on this host and the ranks on this host. A launcher comes before
# those that may have started it. SLURM_NTASKS would not do: a batch script has it without being a rank.
_LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "mpirun": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
    "Kubernetes": ("JOB_COMPLETION_INDEX", "WORLD_SIZE", "LOCAL_RANK", ""),
}
_LAUNCHERS[_BY_HAND] = _LAUNCHERS["torchrun"]
# Each of these shows that a process is one of several, even where nothing says of how many.
_RANK_VARIABLES = ("JOB_COMPLETION_INDEX", "RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "MV2_COMM_WORLD_RANK")


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int  # the rank among those on this host, which picks the GPU
    address: Address  # the rendezvous address, on rank 0's host

    @property
    def listen_address(self) -> Address:
        return listen_address_of(self.address)

    def with_port(self, port: int) -> "RankInfo":
        return replace(self, address=self.address._replace(port=port))


def listen_address_of(address: Address) -> Address:
    """Returns where a hub must listen so that other hosts reach it at `address`.

    A name stands for the address that it has here. It stands for every interface only if that cannot be the address
    that other hosts know: many hosts map their own name to loopback, and behind NAT the address is not the host's.
    """
    if address.host == "localhost":
        return address._replace(host=LOOPBACK)
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(address.host)
        return address
    with contextlib.suppress(RunError):
        for _, place in sorted(resolve(address), key=lambda found: found[0]):
            if not is_loopback(place.host) and source_ip_towards([place.host]) == place.host:
                return place
    return address._replace(host="0.0.0.0")


def _find_launcher(variables: Mapping[str, str]) -> str | None:
    """Returns the launcher that started this process, and refuses those that contradict each other."""
    ranks_and_sizes = {name: (variables.get(names[0]), variables.get(names[1])) for name, names in _LAUNCHERS.items()}
    found = {name: rank_and_size for name, rank_and_size in ranks_and_sizes.items() if all(rank_and_size)}
    found.pop(_BY_HAND if "TORCHELASTIC_RUN_ID" in variables else "torchrun", None)
    if "RANK" in variables:
        found.pop("Kubernetes", None)  # WORLD_SIZE goes with RANK then
    if "srun" in found:
        # srun --mpi=pmi2 sets MPICH's variables too, and the hooks of containers copy srun's to torchrun's.
        for copy in (_BY_HAND,) if "MPI_LOCALRANKID" in variables else (_BY_HAND, "mpiexec"):
            if found.get(copy) == found["srun"]:
                del found[copy]
        if not _is_slurm_task(variables):
            del found["srun"]
    # MPI starts its daemons through srun, so the step's size says nothing about the ranks.
    if "mpirun" in found or ("mpiexec" in found and ("MPI_LOCALRANKID" in variables or variables["PMI_SIZE"] != "1")):
        found.pop("srun", None)
    groups = [name for name, (_, size) in found.items() if size != "1"]
    if not groups:
        return next(iter(found), None)
    if "torchrun" in found:
        rivals = [] if "torchrun" in groups else ["torchrun"]  # torchrun may run under another launcher
    else:
        rivals = [name for name in groups if found[name] != found[groups[0]]]
    if rivals:
        claims = (
            f"{name} has " + " and ".join(f"{variable}={variables[variable]}" for variable in _LAUNCHERS[name][:2])
            for name in (groups[0], rivals[0])
        )
        raise UsageError(f"the launchers disagree: {', but '.join(claims)}; unset the variables that are wrong")
    return groups[0]


def _is_slurm_task(variables: Mapping[str, str]) -> bool:
    """Returns whether srun started this as a task. A batch script or a shell only inherits the variables."""
    step = variables.get("SLURM_STEP_ID") or "0"
    if not step.isdecimal() or int(step) > _LAST_SLURM_STEP:
        return False
    task_pid = variables.get("SLURM_TASK_PID")
    if not variables.get("SLURM_PTY_PORT") or task_pid == str(os.getpid()):
        return True
    # The steps that are started from an interactive one inherit SLURM_PTY_PORT, so it proves nothing by itself.
    return variables["SLURM_STEP_NUM_TASKS"] != "1" and not _is_interactive_shell(Path(f"/proc/{task_pid}"))


def _is_interactive_shell(process: Path) -> bool:
    """Returns whether the process at this /proc path reads from a terminal and was given no script or command."""
    with contextlib.suppress(OSError):
        arguments = (process / "cmdline").read_bytes().split(b"\0")[1:-1]
        return os.readlink(process / "fd/0").startswith("/dev/pts/") and all(word[:1] == b"-" for word in arguments)
    return False


def launched_size(variables: Mapping[str, str] = os.environ) -> int:
    """Returns how many processes the launcher started, or 0 without a launcher."""
    launcher = _find_launcher(variables)
    return _number(variables, _LAUNCHERS[launcher][1], 1, 1 << 32) if launcher else 0


def own_host_name(variables: Mapping[str, str] = os.environ) -> str:
    """Returns this host's name, preferring the scheduler's, as a pod's name would not say which machine to repair."""
    return as_utf8(variables.get("SLURMD_NODENAME") or variables.get("NODE_NAME") or socket.gethostname())


def host_names(rank_info: RankInfo, variables: Mapping[str, str] = os.environ) -> list[str]:
    """Returns each rank's host name as far as the environment tells, and `rank N` for the others."""
    names = [f"rank {rank}" for rank in range(rank_info.size)]
    with contextlib.suppress(UsageError):
        if _find_launcher(variables) == "srun" and len(nodes := _step_nodes(variables)) == rank_info.size:
            names = nodes
    own = own_host_name(variables)
    names.pop(names.index(own) if own in names else rank_info.rank)
    names.insert(rank_info.rank, own)
    return names


def _step_nodes(variables: Mapping[str, str]) -> list[str]:
    """Returns the nodes in the order of their ranks. Slurm sorts the list of a step over a heterogeneous job."""
    components = range(_number(variables, "SLURM_HET_SIZE", 0, hosts.MAX_HOSTS))
    component_of = {
        node: component
        for component in reversed(components)
        for node in hosts.expand(variables.get(f"SLURM_JOB_NODELIST_HET_GROUP_{component}", ""))
    }
    return sorted(hosts.expand(variables.get("SLURM_STEP_NODELIST", "")), key=lambda node: component_of.get(node, 0))


def find_rank_info(
    rendezvous: str | None = None, variables: Mapping[str, str] = os.environ, max_size: int = MAX_RANKS
) -> RankInfo | None:
    """Returns this process's rank and rendezvous address from the launcher's variables, or None without one."""
    if (launcher := _find_launcher(variables)) is None:
        lone = [name for name in _RANK_VARIABLES if variables.get(name)]
        if lone and "SLURM_STEP_NUM_TASKS" not in variables:  # srun's MPI plugins set some for an interactive shell
            needed = "WORLD_SIZE" if lone[0] in ("RANK", "JOB_COMPLETION_INDEX") else "RANK and WORLD_SIZE"
            raise UsageError(
                f"{lone[0]} makes this process a rank, but nothing says of how many; set {needed}, or unset {lone[0]} "
                "to run it by itself"
            )
        return None
    rank_name, size_name, local_rank_name, local_size_name = _LAUNCHERS[launcher]
    size = _number(variables, size_name, 1, max_size)
    rank = _number(variables, rank_name, 0, size - 1)
    local_rank = _number(variables, local_rank_name, 0, size - 1, default=rank)
    if rendezvous is not None:
        if (address := parse_address(rendezvous)).port == 0:
            raise UsageError("--rendezvous needs a port that the other ranks can know, not 0")
    elif size == 1:
        address = Address(LOOPBACK, 0)
    elif launcher == "srun":
        address = _address(variables, launcher, variables.get("SLURM_STEP_NUM_NODES") == "1")
    else:
        address = _address(variables, launcher, variables.get(local_size_name) == str(size))
    return RankInfo(rank, size, local_rank, address)


def _address(variables: Mapping[str, str], launcher: str, one_host: bool) -> Address:
    host = LOOPBACK if one_host else variables.get("MASTER_ADDR")
    if not host and launcher == "srun":
        host = _first_node(variables)
    if not host:
        raise UsageError(f"{launcher} does not say where rank 0 runs; give --rendezvous HOST:PORT, or set MASTER_ADDR")
    if variables.get("MASTER_PORT"):
        return Address(host, _number(variables, "MASTER_PORT", 1, 65534) + 1)  # torchrun itself holds MASTER_PORT
    # Jobs that share a node get different ports. Under MPI only the ranks on other hosts than mpirun's are in a step.
    job = _number(variables, "SLURM_JOB_ID", 0, 1 << 32)
    step = _number(variables, "SLURM_STEP_ID", 0, _LAST_SLURM_STEP) if launcher == "srun" else 0
    return Address(host, _FIRST_PORT + (16 * job + step) % _SLURM_PORTS)


def _first_node(variables: Mapping[str, str]) -> str | None:
    """Returns the step's first node, and refuses if this process can tell that rank 0 is not there."""
    first, own = next(iter(_step_nodes(variables)), None), variables.get("SLURMD_NODENAME")
    node_index = "0" if variables["SLURM_PROCID"] == "0" else variables.get("SLURM_NODEID")
    if first and own and node_index and (node_index == "0") != (own == first):
        raise UsageError(
            f"rank 0 is not on {first}, the first node of SLURM_STEP_NODELIST, as Slurm sorts the list of a "
            "heterogeneous step; give --rendezvous HOST:PORT with rank 0's host, or set MASTER_ADDR"
        )
    return first


def _number(variables: Mapping[str, str], name: str, lowest: int, highest: int, default: int = 0) -> int:
    with prefixed(f"the launcher's {name}: "):
        return integer(lowest, highest)(variables[name]) if variables.get(name) else default
