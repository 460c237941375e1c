"""The view of each kind of result."""

import importlib
from typing import Any

from xferbench.present.view import View

# Imported when used. Each module has a `VIEW`.
VIEW_MODULES = {
    "sweep": "xferbench.kinds.sweep.view",
    "kv": "xferbench.kinds.kv.view",
    "matrix": "xferbench.kinds.matrix.view",
    "alltoall": "xferbench.kinds.alltoall.view",
    "gemm-scatter": "xferbench.kinds.gemm_scatter.view",
}


def view_of(kind: str) -> View[Any]:
    view: View[Any] = importlib.import_module(VIEW_MODULES[kind]).VIEW
    return view
