"""The view of each kind of result."""

import importlib
from typing import Any

from xferbench.views.view import View

# Imported when used. Each module has a `VIEW`.
VIEW_MODULES = {
    "sweep": "xferbench.views.sweep",
    "kv": "xferbench.views.kv",
    "matrix": "xferbench.views.matrix",
    "alltoall": "xferbench.views.alltoall",
    "gemm-scatter": "xferbench.views.gemm_scatter",
}


def view_of(kind: str) -> View[Any]:
    view: View[Any] = importlib.import_module(VIEW_MODULES[kind]).VIEW
    return view
