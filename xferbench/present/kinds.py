"""The view of each kind of result."""

from typing import Any

from xferbench.present.view import View
from xferbench.registry import locate
from xferbench.results.kinds import KINDS


def view_of(kind: str) -> View[Any]:
    view: View[Any] = locate(KINDS[kind].view)
    return view
