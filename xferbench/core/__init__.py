"""Loads the compiled C core. ctypes releases the GIL for every call into it."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xferbench.errors import RunError

FAILED, DONE = -1, 1
LIBRARY_VARIABLE = "XFERBENCH_CORE_LIBRARY"


def _load() -> ctypes.CDLL:
    chosen = os.environ.get(LIBRARY_VARIABLE)
    # An editable install keeps the library and the sources in different folders of one package.
    candidates = [Path(chosen)] if chosen else [Path(folder, "libxferbench.so") for folder in __path__]
    for candidate in candidates:
        if candidate.is_file():
            # Global, so that another package's library finds xb_fail and the rest without linking to this file.
            return ctypes.CDLL(str(candidate.resolve()), ctypes.RTLD_GLOBAL)
    if chosen:
        raise RunError(f"{LIBRARY_VARIABLE} names {chosen}, which is not a file")
    raise RunError("the compiled core is missing; run `pip install .`, and start Python outside the source folder")


library = _load()


def function(name: str, result: Any, arguments: Sequence[Any] = ()) -> Any:
    """Returns the core's C function `name`, with the given ctypes result and argument types."""
    bound = library[name]
    bound.restype, bound.argtypes = result, arguments
    return bound


def address_of(name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def text_of(name: str) -> str:
    """Calls the core's C function `name`, which takes no arguments, and returns its string."""
    raw: bytes = function(name, ctypes.c_char_p)()
    return raw.decode(errors="replace")


def last_error() -> RunError:
    """Returns an error that says why this thread's last C post or poll function failed."""
    return RunError(text_of("xb_last_error") or "the transfer was stopped")


class Hooks(ctypes.Structure):
    """Mirrors `xb_transfer` in xferbench.h: a transfer's post and poll functions, and their context."""

    _fields_ = (("context", ctypes.c_void_p), ("post", ctypes.c_void_p), ("poll", ctypes.c_void_p))


class BlockTable(ctypes.Structure):
    """Mirrors `xb_blocks` in xferbench.h: the offsets of one side's blocks within its region."""

    _fields_ = (
        ("base", ctypes.c_void_p),
        ("region_bytes", ctypes.c_uint64),
        ("offsets", ctypes.c_void_p),
        ("block_bytes", ctypes.c_uint64),
        ("batch", ctypes.c_uint64),
        ("slots", ctypes.c_uint64),
    )
