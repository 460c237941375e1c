"""Prints nixlbench's lines on stdout, and all that xferbench adds on stderr."""

import re

from xferbench.nixlbench.flags import Flags
from xferbench.present.console import Console

INTERRUPTED = "interrupted"  # the failure that a process reports after SIGINT or SIGTERM


class NixlbenchConsole(Console):
    def note(self, message: str) -> None:
        """Spells the flags in a message from the sweep as nixlbench does: --num-iter becomes --num_iter."""
        super().note(re.sub(r"(?<![\w/])--([a-z-]+)", _with_underscores, message))


def _with_underscores(flag: re.Match[str]) -> str:
    name = flag[1].replace("-", "_")
    return f"--{name}" if name in Flags.__dataclass_fields__ else flag[0]
