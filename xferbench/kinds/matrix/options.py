"""The options of `xferbench matrix`."""

from dataclasses import dataclass

from xferbench.errors import UsageError
from xferbench.settings import choice, integer, many, option_name, setting, size, text
from xferbench.sweep.options import ShapeOptions

_SET_BY_THE_FILE = ("devices", "block_size", "batch_size", "traffic", "pattern")
# Maps each pattern to the operation that the GPUs issue.
HOST_PATTERNS = {"host-to-all": "read", "all-to-host": "write"}


@dataclass(frozen=True, kw_only=True)
class MatrixOptions(ShapeOptions):
    """The options of `xferbench matrix`, which measures every pair of devices, a pattern or a traffic matrix."""

    common_options = ("backend", "initiator_seg_type", "target_seg_type", "block_size", "op_type")

    matrix_file: str | None = setting(
        None, text, "FILE", "The traffic matrix; the same as the argument FILE.", held_in="matrix_digest"
    )
    pattern: tuple[str, ...] = setting(
        ("pairs",),
        many(choice("pattern", "pairs", *HOST_PATTERNS, "all-to-one", "one-to-all")),
        "NAME,...",
        "pairs (default): each by itself. All GPUs at once: host-to-all, all-to-host, all-to-one, one-to-all.",
    )
    devices: int | None = setting(
        None,
        integer(1, 64),
        "N",
        "Devices on each side. Default: every GPU; for DRAM, 2 regions (1 beside VRAM).",
        held_in="initiator_device",
    )
    block_size: tuple[int, ...] = setting((), many(size), "SIZE,...", "What a pair moves. Default: 64MiB.")
    op_type: tuple[str, ...] = setting(
        ("write",), many(choice("operation", "write", "read")), "OP,...", "write (default), read."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matrix_file:
            self._refuse(_SET_BY_THE_FILE, "a matrix file, which says who sends how much")
        if "pairs" not in self.pattern:
            fixed: tuple[str, ...] = ("initiator_seg_type", "target_seg_type")
            if all(pattern in HOST_PATTERNS for pattern in self.pattern):
                fixed += ("op_type",)
            self._refuse(fixed, f"--pattern {self.pattern[0]}, which sets it")

    def _refuse(self, names: tuple[str, ...], conflict: str) -> None:
        for name in names:
            if name in self.changed():
                raise UsageError(f"{option_name(name)} does not go with {conflict}")
