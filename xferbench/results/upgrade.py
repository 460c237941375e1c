"""Fills in the fields that older result files lack, from the text that those releases wrote."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from xferbench.results.link_limits import recorded_crossings, set_limit
from xferbench.results.model import Result, SweepPoint
from xferbench.results.nixlbench_table import as_sweep_options
from xferbench.traits import Traits

# The backends and wordings of the releases that wrote such files. They do not follow today's.
_LINE_RATE = "line rate"  # the `ceiling_path` of a rate that was read from a network port, not measured
_DIRECT = ("shm", "cuda-ipc")
_FILLED_LINKS: dict[str, Any] = {"cuda-ipc": "gpu", "nixl": "rdma", "tcp": "ip"}
_SOCKETS = re.compile(r"\btcp\b|gloo", re.IGNORECASE)
_RDMA = re.compile(r"\b(rc|dc|ud|srd)(_\w+)?/|LIBFABRIC")
_RDMA_PORT = re.compile(r"/([\w.-]+:\d+)")
_STAGED = re.compile(r"staged|staging|pageable")
_PASSED_OVER = re.compile(r"passed over ([\w-]+)")
_ZERO_COPY_READ = (
    "UCX emulates reads between GPUs in software; "
    "set UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on on both sides, or write instead of reading"
)


def upgrade(result: Result[Any], stored_fields: Sequence[Collection[str]]) -> None:
    """Completes `result` in place. `stored_fields` names, for each point, the fields that its file had."""
    result.options = result.options or _options(result.command)
    if "nixlbench" in result.command[:2]:
        result.options = as_sweep_options(result.options)
    for point, stored in zip(result.points, stored_fields, strict=True):
        if not isinstance(point, SweepPoint):
            continue
        if "traits" not in stored:
            _read_facts(point, target_spins="--enable-pt" in result.command)
        if "limit_gb_s" not in stored and point.bandwidth_gb_s:
            set_limit(point, recorded_crossings(point, result.hosts), in_step=result.kind == "matrix")
        _read_ceiling(point)


def _options(command: Sequence[str]) -> dict[str, list[str]]:
    """Reads the options from a command line, as `--name value`, `--name=value` or a bare `--name`."""
    options: dict[str, list[str]] = {}
    for word, following in zip(command, [*command[1:], "--"], strict=False):
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            if not has_value:
                value = "true" if following.startswith("--") else following
            options.setdefault(name.replace("-", "_"), []).append(value)
    return options


def _read_facts(point: SweepPoint, target_spins: bool) -> None:
    """Sets the traits and flags that follow from the point's backend, path and warnings."""
    backend, path = point.backend, point.path or ""
    over_sockets = bool(_SOCKETS.search(f"{backend} {path}"))
    waits: Any = "in post" if backend == "nixl" and over_sockets else "polling"
    reads_vram = (backend, point.op, point.initiator_seg, point.target_seg) == ("nixl", "read", "vram", "vram")
    point.moves_data = backend != "null"
    point.unstable = any(warning.startswith("unstable") for warning in point.warnings)
    point.passed_over = [name for warning in point.warnings for name in _PASSED_OVER.findall(warning)]
    point.traits = Traits(
        direct=backend in _DIRECT,
        fills_link=_FILLED_LINKS.get(backend),
        waits="asleep" if backend in ("tcp", "torch") else waits,
        target_spins=target_spins,
        over_sockets=over_sockets,
        over_rdma=bool(_RDMA.search(path)),
        rdma_ports=tuple(_RDMA_PORT.findall(path)),
        over_gpu_ipc="cuda_ipc" in path,
        staged=bool(_STAGED.search(path)) or ("NCCL" in path and point.shared_gpu),
        emulated_by="UCX" if "emulation" in path else None,
        local_remedy=_ZERO_COPY_READ if reads_vram and "zero-copy" not in path else None,
        one_launch=path.startswith("kernel"),
        modes=tuple(path.split(", ")[1:]) if point.target_seg == "file" else (),
    )


def _read_ceiling(point: SweepPoint) -> None:
    """Sets what follows from `ceiling_path`: whether the point's own engine made the copy, or it is a line rate."""
    if point.ceiling_is_own is not None or not point.ceiling_path:
        return
    if point.ceiling_path == _LINE_RATE:
        point.crosses_network = True
        if not point.limit_gb_s:  # before points had limits, the line rate stood in for one
            point.limit_gb_s, point.limit_path = point.ceiling_gb_s, _LINE_RATE
    had_the_same_choice = point.engine is None and point.batch == 1
    same_engine = point.ceiling_path.partition(": ")[2] == (point.path or "").partition(",")[0]
    point.ceiling_is_own = point.backend in _DIRECT and (had_the_same_choice or same_engine)
