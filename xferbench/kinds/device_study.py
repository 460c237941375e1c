"""What the workloads that run as a sweep have in common."""

from xferbench.sweep.options import Sweep
from xferbench.sweep.study import Hosts, Study


class DeviceStudy(Study):
    """Its command is named after its kind, and its data lives in VRAM wherever that can be."""

    def __init__(self, sweep: Sweep, given: Sweep) -> None:
        """`given` is what the user asked for."""
        super().__init__(sweep)
        self._given = given

    def command(self, target: str | None) -> list[str]:
        return ["xferbench", self.kind, *(["--target", target] if target else []), *self._given.arguments()]

    def seg_pairs(self, backend: str, hosts: Hosts) -> list[tuple[str, str]]:
        pairs = super().seg_pairs(backend, hosts)
        if self.sweep.initiator_seg_type or self.sweep.target_seg_type:
            return pairs
        return [max(pairs, key=lambda pair: pair.count("vram"))]
