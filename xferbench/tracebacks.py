"""What --verbose adds to an error message: where in the code, often a plug-in's, it arose."""

import contextlib
import os
import sys
import traceback

from xferbench.errors import XferbenchError

VARIABLE = "XFERBENCH_VERBOSE"
"""In the environment, so that the processes of ranks have it too."""

_MAX_CHARACTERS = 20_000
_shown: set[str] = set()


def enable() -> None:
    os.environ[VARIABLE] = "1"


def of(error: BaseException | None) -> str:
    """The traceback of the foreign exception behind `error`. Nothing where we raised it ourselves."""
    while isinstance(error, XferbenchError):
        error = error.__cause__ or error.__context__
    return "" if error is None else "".join(traceback.format_exception(error))[-_MAX_CHARACTERS:]


def show(text: str, heading: str = "") -> None:
    if text and os.environ.get(VARIABLE) == "1" and text not in _shown:
        _shown.add(text)
        with contextlib.suppress(OSError):  # a peer may have chosen the words, so they get no control characters
            print("".join(c if c.isprintable() or c == "\n" else "?" for c in heading + text), end="", file=sys.stderr)
