"""Fills and checks VRAM where it lies, which spares each byte a trip over PCIe."""

import functools
from pathlib import Path

import numpy as np

from xferbench.core.pattern import Expectation
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import compiler, driver

_SOURCE = Path(__file__).with_name("pattern.cu")
_THREADS, _BLOCKS_PER_SM = 256, 4
_NONE_WRONG = (1 << 64) - 1
_TABLE_BLOCKS = 1 << 16
_TALLY_WORDS = 2


@functools.cache
def kernels_of(device: driver.Device) -> "PatternKernels | None":
    try:
        return PatternKernels(device)
    except Unavailable:
        return None


class PatternKernels:
    """Offsets count from `address`, a region's start, which must be a multiple of 8."""

    def __init__(self, device: driver.Device) -> None:
        self._device = device
        self._fill, self._check = (compiler.load(device, _SOURCE, name) for name in ("fill", "check"))
        self._tally_address = device.allocate(8 * (_TALLY_WORDS + 2 * _TABLE_BLOCKS))  # the table follows it

    def _run(self, kernel: int, *arguments: int) -> None:
        self._device.run_kernel(kernel, _BLOCKS_PER_SM * self._device.sm_count, _THREADS, *arguments)

    def fill(self, address: int, offset: int, size_bytes: int, seed: int) -> None:
        self._run(self._fill, address, offset, offset + size_bytes, seed)

    def first_wrong_offset(self, address: int, offset: int, size_bytes: int, expected: Expectation) -> int | None:
        starts, end = expected.destination_offsets, offset + size_bytes
        first, last = starts.searchsorted(np.array([max(offset - expected.block_bytes + 1, 0), end], np.uint64))
        while offset < end:
            rows = slice(first, min(first + _TABLE_BLOCKS, last))
            stop = int(starts[rows.stop]) if rows.stop < last else end
            if (wrong := self._check_stretch(address, offset, stop, expected, rows)) != _NONE_WRONG:
                return wrong
            first, offset = rows.stop, stop
        return None

    def _check_stretch(self, address: int, start: int, end: int, expected: Expectation, rows: slice) -> int:
        starts, tally = expected.destination_offsets[rows], np.array([_NONE_WRONG, 0], np.uint64)
        words = np.concatenate([tally, starts, expected.source_offsets[rows]])
        self._device.copy(self._tally_address, words.ctypes.data, words.nbytes)
        table = (self._tally_address + tally.nbytes, len(starts), expected.block_bytes)
        self._run(self._check, address, start, end, expected.seed, expected.poison, *table, self._tally_address)
        self._device.copy(tally.ctypes.data, self._tally_address, tally.nbytes)
        wrong, compared_bytes = map(int, tally)
        if compared_bytes != end - start:  # silence must not pass for success
            raise RunError(f"the GPU checked {compared_bytes} of {end - start} bytes")
        return wrong
