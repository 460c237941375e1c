"""The options of `xferbench cluster`."""

import hashlib
import os
from dataclasses import dataclass

from xferbench import backends, packages
from xferbench.control.host_launcher import HostLauncherOptions
from xferbench.errors import UsageError
from xferbench.judge.thresholds import FLEET_TOLERANCE
from xferbench.settings import choice, many, option_name, positive_number, setting, size, text
from xferbench.sweep.options import Sweep
from xferbench.system.facts import Host
from xferbench.version import __version__

_NOT_FOR_A_FLEET = {
    "traffic": "each direction is measured by itself",
    **dict.fromkeys(("source_port", "flow_label"), "it chooses one for each flow"),
    "data_address": "each host has its own; name the NICs with --device-list",
    **dict.fromkeys(("scheme", "num_initiator_dev", "num_target_dev"), "each NIC is measured with one GPU"),
}


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(HostLauncherOptions, Sweep):
    """A sweep between many hosts that names the bad parts, as `xferbench cluster` runs it."""

    common_options = ("hosts", "backend", "device_list", "initiator_seg_type", "target_seg_type", "link_gbit_s")

    pairs: str = setting(
        "auto",
        choice("pairing", "auto", "all", "quick"),
        "WHICH",
        "all; quick, which gives each host a few partners; auto (default), which is all up to 32 hosts "
        "unless --pattern is given.",
        changes="nothing",
    )
    pattern: str = setting(
        "pairs",
        choice("pattern", "pairs", "incast", "bisection", "allreduce"),
        "PATTERN",
        "pairs (default). After the pairs, incast has many hosts send to one, bisection one half to the other, and "
        "allreduce runs on all, and finds the host or switch that slows it.",
        held_in="pattern",
    )
    tolerance: float = setting(
        float(FLEET_TOLERANCE.value),
        positive_number(99),
        "PERCENT",
        "How far below the fleet is slow. Default: 10.",
        changes="nothing",
    )
    topology: str | None = setting(
        None,
        text,
        "FILE",
        "Slurm's topology.conf, or lines of HOST SWITCH. Default: what srun says, or else what the rates show.",
        changes="nothing",
    )
    retest: str | None = setting(
        None,
        text,
        "RESULT",
        "Measure only the suspects of this earlier result, with its options, and say whether each is mended.",
        changes="nothing",
    )
    device_list: tuple[str, ...] = setting(
        (),
        many(text),
        "NIC,...|all",
        "The rails: each NIC meets its namesake on the other hosts. Default: the NIC that the backend picks.",
        held_in="initiator_nic",
    )
    block_size: tuple[int, ...] = setting(
        (), many(size), "SIZE,...", "Default: 64 bytes for latency, and a large size that suits the network."
    )
    op_type: tuple[str, ...] = setting(
        ("write",), many(choice("operation", "write", "read")), "OP,...", "write (default), read."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in sorted(_NOT_FOR_A_FLEET.keys() & self.changed().keys()):
            raise UsageError(f"{option_name(name)} does not go with cluster: {_NOT_FOR_A_FLEET[name]}")
        if "all" in self.device_list and len(self.device_list) > 1:
            raise UsageError("--device-list takes either all or the NICs' names")
        for name in self.backend:
            if name != backends.AUTO and (backends.get(name).own_target_seg or not backends.get(name).moves_data):
                raise UsageError(f"--backend {name} moves no data between hosts; use tcp, verbs, nixl or torch")

    def input_paths(self) -> list[str]:
        return [*super().input_paths(), *filter(None, [self.topology, self.retest])]

    def shared_digests(self) -> dict[str, str]:
        """Returns what all hosts must agree on: the release, and a digest of each option, which may be long."""
        texts = {option_name(name): " ".join(texts) for name, texts in self.part(Sweep).texts().items()}
        digests = {name: hashlib.sha256(os.fsencode(text)).hexdigest() for name, text in texts.items()}
        return digests | {"release": __version__}

    def require_packages(self) -> None:
        """Refuses options that need a package which this host lacks."""
        if self.pattern == "allreduce":
            packages.require("torch", "--pattern allreduce")

    def may_use_nccl(self, host: Host) -> bool:
        return "torch" in self.backend and bool(host.gpus)

    @property
    def has_sizes(self) -> bool:
        return bool(self.block_size or self.start_block_size or self.max_block_size)
