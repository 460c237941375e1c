"""The options that the workloads that run as a sweep have in common."""

from dataclasses import dataclass

from xferbench.settings import choice, many, setting
from xferbench.sweep.options import Sweep

_segs = many(choice("memory type", "dram", "vram"))


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Sweep):
    initiator_seg_type: tuple[str, ...] = setting(
        (), _segs, "SEG,...", "dram, vram. Default: vram if both sides have a GPU and the backend can use it."
    )
    target_seg_type: tuple[str, ...] = setting((), _segs, "SEG,...", "As --initiator-seg-type.")
