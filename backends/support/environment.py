"""Sets environment variables for a while, for libraries that have no other way to be configured."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_lock = threading.RLock()


@contextlib.contextmanager
def overrides(values: Mapping[str, str], is_exclusive: bool = True) -> Iterator[None]:
    """Sets the variables and restores them on exit, so that later connections and children do not see them.

    With `is_exclusive` it holds a lock, so do not wait for the peer inside.
    """
    with _lock if is_exclusive else contextlib.nullcontext():
        earlier = {name: os.environ[name] for name in values if name in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for name in values:
                os.environ.pop(name, None)
            os.environ.update(earlier)


@contextlib.contextmanager
def defaults(values: Mapping[str, str]) -> Iterator[None]:
    """Acts like `overrides`, but only for the variables that the user has not set."""
    with _lock, overrides({name: value for name, value in values.items() if name not in os.environ}):
        yield
