"""Refuses work that needs a package which is missing, as the heavy ones are from a slim install."""

import importlib.util

from xferbench.errors import UsageError


def why_missing(module: str, purpose: str) -> str | None:
    """Returns one line that says what to install for `purpose`, or None if `module` is there. It imports nothing."""
    if importlib.util.find_spec(module) is not None:
        return None
    return f"{purpose} needs {module}, which is not installed; pip install {module}, or use the full image or folder"


def require(module: str, purpose: str) -> None:
    if reason := why_missing(module, purpose):
        raise UsageError(reason)
