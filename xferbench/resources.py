"""The base class of everything that holds memory, handles or connections until it is closed."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T", bound=Any)


class Resource:
    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()

    def owning(self, part: T) -> T:
        """Returns `part`, which from now on is closed with this resource."""
        self.cleanup.callback(part.close)
        return part

    def close(self) -> None:
        self.cleanup.close()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Closes this if the block raises, since nobody else can close what has failed to open."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            yield
            undo.pop_all()
