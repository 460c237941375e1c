"""Settings for libraries that take them only from the environment."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_lock = threading.RLock()


@contextlib.contextmanager
def defaults(values: Mapping[str, str]) -> Iterator[None]:
    """Set the variables that the user has not, and take them back, so that later connections and children start clean.

    One thread at a time: do not wait for the peer inside.
    """
    with _lock:
        added = {name: value for name, value in values.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]
