"""Builds the flows that load all GPUs at once: to or from host memory, or to or from one GPU at a time."""

from dataclasses import dataclass, replace

from xferbench.errors import Unavailable, UsageError
from xferbench.kinds.matrix.options import HOST_PATTERNS, MatrixOptions
from xferbench.kinds.matrix.point import MatrixPoint
from xferbench.sweep.case import Case, Flow
from xferbench.sweep.routes import Hosts
from xferbench.system.facts import Host


@dataclass(frozen=True, kw_only=True)
class PatternCase(Case):
    pattern: str = "pairs"

    def blank_point(self) -> MatrixPoint:
        return MatrixPoint(**self.point_fields(), pattern=self.pattern)


def options_for(pattern: str, options: MatrixOptions) -> MatrixOptions:
    """Returns the options with the memory types and operation of `pattern`. The GPUs are always the initiators."""
    if pattern == "pairs":
        return options
    options = replace(options, pattern=("pairs",), initiator_seg_type=("vram",), target_seg_type=("vram",))
    if pattern in HOST_PATTERNS:
        return replace(options, target_seg_type=("dram",), op_type=(HOST_PATTERNS[pattern],))
    return options


def gpu_numbers(host: Host, devices: int | None) -> range:
    if 0 < len(host.gpus) < (devices or 0):
        raise UsageError(f"--devices {devices}: the {host.role} has {len(host.gpus)} GPU(s)")
    return range((devices or len(host.gpus)) if host.gpus else 1)


def flow_sets(pattern: str, hosts: Hosts, devices: int | None) -> list[tuple[Flow, ...]]:
    """Returns the pattern's sets of flows. The flows of a set run at once, and give one point."""
    for host in hosts[: 1 if pattern in HOST_PATTERNS else 2]:
        if not host.gpus:
            raise Unavailable(f"--pattern {pattern} needs GPUs, and the {host.role} has none", "use --pattern pairs")
    initiator_gpus = gpu_numbers(hosts[0], devices)
    if pattern in HOST_PATTERNS:
        return [tuple(Flow(gpu, gpu) for gpu in initiator_gpus)]
    target_gpus = gpu_numbers(hosts[1], devices)
    is_remote = hosts[0].machine != hosts[1].machine
    flows = [Flow(first, second) for first in initiator_gpus for second in target_gpus if is_remote or first != second]
    if not flows:
        raise Unavailable(f"--pattern {pattern} needs two GPUs or more", "use --pattern pairs")
    if pattern == "all-to-one":
        sets = [tuple(flow for flow in flows if flow.target_device == gpu) for gpu in target_gpus]
    else:
        sets = [tuple(flow for flow in flows if flow.initiator_device == gpu) for gpu in initiator_gpus]
    return list(filter(None, sets))
