import contextlib
import mmap

import pytest

from xferbench.errors import RunError
from xferbench.memory import dram

ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


@pytest.mark.parametrize("refusals", [1, 1000], ids=["no huge pages", "no memory"])
def test_what_moves_in_after_a_failed_mapping_is_left_alone(monkeypatch, refusals):
    real, neighbours = dram._mmap, []

    def refusing(address, size_bytes, protection, flags, descriptor):
        if descriptor < 0 or len(neighbours) >= refusals:
            return real(address, size_bytes, protection, flags, descriptor)
        # Linux has cleared the range by the time it fails, and another thread may get it.
        neighbours.append(real(address, mmap.PAGESIZE, mmap.PROT_READ, ANONYMOUS | flags & 0x10, -1))
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(dram, "_mmap", refusing)
    with contextlib.suppress(RunError):
        dram.DramRegion.allocate(4096).close()
    assert neighbours
    assert all(dram._libc.madvise(each, mmap.PAGESIZE, mmap.MADV_NORMAL) == 0 for each in neighbours)


def test_a_region_is_aligned_even_if_another_thread_takes_its_place(monkeypatch):
    real, neighbours = dram._mmap, []

    def overtaken(address, size_bytes, protection, flags, descriptor):
        if address and len(neighbours) < 2:
            neighbours.append(real(address, mmap.PAGESIZE, mmap.PROT_READ, ANONYMOUS, -1))
        return real(address, size_bytes, protection, flags, descriptor)

    monkeypatch.setattr(dram, "_mmap", overtaken)
    region = dram.DramRegion.allocate(4096)
    assert region.address % dram.HUGE_PAGE_BYTES == 0 and region.address not in neighbours
    region.close()
    assert all(dram._libc.madvise(each, mmap.PAGESIZE, mmap.MADV_NORMAL) == 0 for each in neighbours)
