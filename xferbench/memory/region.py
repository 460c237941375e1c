"""A region, and the three things that verification does to one."""

import abc
import contextlib
from collections.abc import Iterator

from xferbench.core import pattern


class Region(abc.ABC):
    """One side's memory. `seg` is "dram", "vram" or "file"; `device` matters for VRAM."""

    seg: str

    def __init__(self, size_bytes: int, device: int = 0) -> None:
        self.size_bytes = size_bytes
        self.device = device
        self.address = 0
        self.cleanup = contextlib.ExitStack()

    @abc.abstractmethod
    def fill(self, offset: int, size_bytes: int, seed: int) -> None:
        """Write the pattern."""

    @abc.abstractmethod
    def poison(self, offset: int, size_bytes: int, byte: int) -> None: ...

    @abc.abstractmethod
    def check(self, offset: int, size_bytes: int, expectation: pattern.Expectation) -> pattern.WrongByte | None: ...

    def assign_lanes(self, spans: dict[int, range]) -> None:  # noqa: B027
        """Learn which bytes each lane will use, before they are filled. For a region that keeps lanes apart."""

    def numa_node(self) -> int | None:
        return None

    def close(self) -> None:
        self.cleanup.close()


class StagedRegion(Region):
    """A region that the CPU cannot address. Its bytes pass through a host buffer, by calls that no backend times."""

    staging_address: int
    staging_bytes: int

    @abc.abstractmethod
    def stage_in(self, offset: int, size_bytes: int) -> None:
        """Copy from the region to the start of the staging buffer."""

    @abc.abstractmethod
    def stage_out(self, offset: int, size_bytes: int) -> None:
        """Copy from the start of the staging buffer to the region."""

    def fill(self, offset: int, size_bytes: int, seed: int) -> None:
        for start, length in self._chunks(offset, size_bytes):
            pattern.fill(self.staging_address, length, seed, start)
            self.stage_out(start, length)

    def poison(self, offset: int, size_bytes: int, byte: int) -> None:
        pattern.poison(self.staging_address, min(size_bytes, self.staging_bytes), byte)
        for start, length in self._chunks(offset, size_bytes):
            self.stage_out(start, length)

    def check(self, offset: int, size_bytes: int, expectation: pattern.Expectation) -> pattern.WrongByte | None:
        for start, length in self._chunks(offset, size_bytes):
            self.stage_in(start, length)
            if (wrong := expectation.check(self.staging_address, start, length)) is not None:
                return wrong
        return None

    def _chunks(self, offset: int, size_bytes: int) -> Iterator[tuple[int, int]]:
        end = offset + size_bytes
        for start in range(offset, end, self.staging_bytes):
            yield start, min(self.staging_bytes, end - start)
