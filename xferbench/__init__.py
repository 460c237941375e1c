"""Verified DRAM and VRAM transfer benchmarks.

result = xferbench.run(xferbench.Sweep(block_size="4K,1M", op_type="write"))
print(result.points[0].bandwidth_gb_s)
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from xferbench.version import __version__ as __version__

if TYPE_CHECKING:
    from xferbench.api.compare import compare as compare
    from xferbench.api.plot import plot as plot
    from xferbench.api.report import report as report
    from xferbench.api.run import run as run
    from xferbench.errors import RunError as RunError
    from xferbench.errors import Unavailable as Unavailable
    from xferbench.errors import UsageError as UsageError
    from xferbench.errors import XferbenchError as XferbenchError
    from xferbench.kinds.alltoall.expert_parallel import ExpertParallel as ExpertParallel
    from xferbench.kinds.alltoall.options import AllToAll as AllToAll
    from xferbench.kinds.check.options import CheckOptions as CheckOptions
    from xferbench.kinds.cluster.options import ClusterOptions as ClusterOptions
    from xferbench.kinds.collective.options import Collective as Collective
    from xferbench.kinds.gemm_scatter.options import GemmScatter as GemmScatter
    from xferbench.kinds.kv.options import KvOptions as KvOptions
    from xferbench.kinds.kv.plan import KvPlan as KvPlan
    from xferbench.kinds.kv.planner import plan_kv as plan_kv
    from xferbench.kinds.matrix.options import MatrixOptions as MatrixOptions
    from xferbench.present.compare.formats import Comparison as Comparison
    from xferbench.ranks.rendezvous import join_ranks as join_ranks
    from xferbench.results.model import Result as Result
    from xferbench.results.model import SweepPoint as SweepPoint
    from xferbench.results.store import load as load
    from xferbench.results.store import save as save
    from xferbench.sweep.options import Sweep as Sweep

# These names are imported on first use: every process of a run imports this package, and most need none.
_NAMES_BY_MODULE = {
    "errors": ("RunError", "Unavailable", "UsageError", "XferbenchError"),
    "results.model": ("Result", "SweepPoint"),
    "results.store": ("load", "save"),
    "api.run": ("run",),
    "kinds.alltoall.options": ("AllToAll",),
    "kinds.check.options": ("CheckOptions",),
    "kinds.cluster.options": ("ClusterOptions",),
    "kinds.collective.options": ("Collective",),
    "kinds.gemm_scatter.options": ("GemmScatter",),
    "kinds.kv.options": ("KvOptions",),
    "kinds.kv.plan": ("KvPlan",),
    "kinds.kv.planner": ("plan_kv",),
    "kinds.matrix.options": ("MatrixOptions",),
    "present.compare.formats": ("Comparison",),
    "api.compare": ("compare",),
    "api.plot": ("plot",),
    "api.report": ("report",),
    "sweep.options": ("Sweep",),
    "kinds.alltoall.expert_parallel": ("ExpertParallel",),
    "ranks.rendezvous": ("join_ranks",),
}
__all__ = ["get_include"]
__all__ += [name for names in _NAMES_BY_MODULE.values() for name in names]


def get_include() -> str:
    """Returns the folder that holds xferbench.h, for compiling a backend written in C."""
    return os.path.join(os.path.dirname(__file__), "core")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
