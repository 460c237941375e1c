"""Defines a memory region, which verification can fill, poison and check."""

import abc
from collections.abc import Iterator

from xferbench.core import pattern
from xferbench.resources import Resource

GUARD_BYTES = 4096  # this much is poisoned before and after a lane's blocks, to catch stray writes


class Region(Resource, abc.ABC):
    """Holds one side's memory. `seg` is "dram", "vram" or "file", and `device` is the GPU's index for VRAM."""

    seg: str

    def __init__(self, size_bytes: int, device: int = 0) -> None:
        super().__init__()
        self.size_bytes = size_bytes
        self.device = device
        self.address = 0

    @abc.abstractmethod
    def fill(self, offset: int, size_bytes: int, seed: int) -> None:
        """Writes the verification pattern for `seed` into the given range."""

    @abc.abstractmethod
    def poison(self, offset: int, size_bytes: int, byte: int) -> None: ...

    @abc.abstractmethod
    def check(self, offset: int, size_bytes: int, expectation: pattern.Expectation) -> pattern.WrongByte | None: ...

    def assign_lanes(self, spans: dict[int, range]) -> None:
        """Tells the region which byte range each lane will use, before filling. Most regions ignore it."""

    def numa_node(self) -> int | None:
        return None


class StagedRegion(Region):
    """Fills and checks memory that the CPU cannot address, by untimed copies through a host buffer."""

    staging_address: int
    staging_bytes: int

    @abc.abstractmethod
    def stage_in(self, offset: int, size_bytes: int) -> None:
        """Copies a range of the region to the start of the staging buffer."""

    @abc.abstractmethod
    def stage_out(self, offset: int, size_bytes: int) -> None:
        """Copies the start of the staging buffer to a range of the region."""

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
