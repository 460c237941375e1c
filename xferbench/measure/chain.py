"""Joins several transfers into one, because a backend's transfer has only one block size."""

import collections
import contextlib
from collections.abc import Iterable, Sequence

from xferbench.core.transfer import Transfer
from xferbench.errors import Unavailable


class Chain(Transfer):
    """Runs its parts one after the other, never at once, because they share a lane and so perhaps a socket."""

    def __init__(self, parts: Sequence[Transfer]) -> None:
        super().__init__("; ".join(dict.fromkeys(part.path for part in parts)))
        self.traits = parts[0].traits
        self.warnings = list(dict.fromkeys(warning for part in parts for warning in part.warnings))
        self._parts = list(map(self.owning, parts))
        self._slots: collections.deque[int] = collections.deque()
        self._current, self._is_posted = 0, False

    def enter_thread(self) -> None:
        for part in self._parts:
            part.enter_thread()

    def leave_thread(self) -> None:
        for part in self._parts:
            part.leave_thread()

    def post(self, slot: int) -> bool:
        self._slots.append(slot)
        return len(self._slots) == 1 and self.poll()

    def poll(self) -> bool:
        while self._current < len(self._parts):
            part = self._parts[self._current]
            if not (part.poll() if self._is_posted else part.post(self._slots[0])):
                self._is_posted = True
                return False
            self._current, self._is_posted = self._current + 1, False
        self._current = 0
        self._slots.popleft()
        return True


def chained(parts: Iterable[Transfer]) -> Transfer:
    """Returns one transfer that runs all `parts`. If making a part fails, the earlier ones are closed."""
    with contextlib.ExitStack() as on_failure:
        made = [on_failure.enter_context(contextlib.closing(part)) for part in parts]
        if len(made) > 1 and any(part.stays_on_gpu for part in made):
            raise Unavailable(
                "an engine whose kernel stays on the GPU moves blocks of one size", "use another --engine"
            )
        on_failure.pop_all()
    return Chain(made) if len(made) > 1 else made[0]
