"""Objects as the target of a transfer. Stores refuse a write at an offset, so each block is its own object."""

import contextlib
import os
from collections.abc import Callable, Iterable

from xferbench.backends.contract import Job
from xferbench.backends.support.object_stores import ObjectStore
from xferbench.core import pattern
from xferbench.errors import RunError, Unavailable
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region
from xferbench.threads import run_concurrently

_CLIENT_THREADS = 8


class ObjectRegion(Region):
    """A region kept in an object store. It is filled and checked in a DRAM copy, which is uploaded and downloaded."""

    seg = "file"

    def __init__(self, size_bytes: int, store: ObjectStore, leftovers: set[str]) -> None:
        """`leftovers` holds a notice of this region's prefix for as long as the store may have objects under it."""
        super().__init__(size_bytes)
        self._store = store
        self._prefix = f"xferbench-{os.urandom(8).hex()}/"
        self._blocks: dict[int, int] = {}  # The size in bytes of each block that may have an object, by offset.
        self._leftovers, self._notice = leftovers, f"objects under {self._prefix} may be left in {store.name}"
        self.has_failed = False
        self.check_access()
        self._copy = self.owning(DramRegion.allocate(size_bytes))
        self.cleanup.callback(self._delete)

    def check_access(self) -> None:
        """Puts and deletes a trial object, to raise the store's own error, which NIXL hides.

        It deletes first, so that credentials that cannot delete leave nothing behind.
        """
        key = f"{self._prefix}trial"
        with self._store.naming_errors("use"):
            self._store.delete(key)
            self._leftovers.add(self._notice)
            version = self._store.put(key, b"trial")
            self._store.delete(key)
        if version is not None:
            with contextlib.suppress(RunError), self._store.naming_errors("delete from"):
                self._store.delete(key, version)
                self._leftovers.discard(self._notice)
            raise Unavailable(
                f"{self._store.name} has versioning, so it would keep every byte that the run writes",
                "use one without versioning",
            )
        if not self._blocks:
            self._leftovers.discard(self._notice)

    def key_of(self, offset: int) -> str:
        return f"{self._prefix}{offset}"

    def assign_lanes(self, spans: dict[int, range]) -> None:
        self._delete()

    def add_blocks(self, job: Job) -> None:
        """Records the blocks of the target's job as objects, and uploads them if the job reads them."""
        offsets = [offset for offset in job.blocks.local.ravel().tolist() if offset not in self._blocks]
        self._blocks |= dict.fromkeys(offsets, job.blocks.block_bytes)
        self._leftovers.add(self._notice)
        if job.op == "read":
            self._for_each("write to", self._upload, offsets)

    def fill(self, offset: int, size_bytes: int, seed: int) -> None:
        self._copy.fill(offset, size_bytes, seed)
        self._for_each("write to", self._upload, self._within(offset, size_bytes))

    def poison(self, offset: int, size_bytes: int, byte: int) -> None:
        self._copy.poison(offset, size_bytes, byte)
        self._for_each("write to", self._upload, self._within(offset, size_bytes))

    def check(self, offset: int, size_bytes: int, expectation: pattern.Expectation) -> pattern.WrongByte | None:
        self._for_each("read from", self._download, self._within(offset, size_bytes))
        return self._copy.check(offset, size_bytes, expectation)

    def _within(self, offset: int, size_bytes: int) -> list[int]:
        return [start for start, length in self._blocks.items() if offset - length < start < offset + size_bytes]

    def _upload(self, offset: int) -> None:
        self._store.put(self.key_of(offset), bytes(self._copy.view()[offset : offset + self._blocks[offset]]))

    def _download(self, offset: int) -> None:
        if len(data := self._store.get(self.key_of(offset))) != self._blocks[offset]:
            raise RunError(f"object {self.key_of(offset)} has {len(data)} bytes, not {self._blocks[offset]}")
        self._copy.view()[offset : offset + len(data)] = data

    def _delete(self) -> None:
        had_failed = self.has_failed
        try:
            self._for_each("delete from", lambda offset: self._store.delete(self.key_of(offset)), self._blocks)
        except RunError:
            if not had_failed:  # otherwise the first error is on its way to the user
                raise
        else:
            self._blocks = {}
            self._leftovers.discard(self._notice)

    def _for_each(self, action: str, work: Callable[[int], None], offsets: Iterable[int]) -> None:
        waiting = list(offsets)
        shared = iter(waiting)

        def work_through(_: int) -> None:
            with self._store.naming_errors(action):
                for offset in shared:
                    work(offset)

        try:
            run_concurrently(work_through, min(_CLIENT_THREADS, len(waiting)) or 1, on_error=waiting.clear)
        except RunError:
            self.has_failed = True
            raise
