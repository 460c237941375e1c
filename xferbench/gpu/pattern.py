"""Fills and checks VRAM with kernels, so that the bytes need not cross PCIe."""

import contextlib
import functools

import numpy as np

from xferbench.core.pattern import Expectation
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import compiler, driver

_THREADS, _BLOCKS_PER_SM = 256, 4
_NONE_WRONG = (1 << 64) - 1
_TABLE_BLOCKS = 1 << 16
_RESULT_WORDS = 2


@functools.cache
def kernels_of(device: driver.Device) -> "PatternKernels | None":
    try:
        return PatternKernels(device)
    except Unavailable:
        return None


class PatternKernels:
    """Runs the fill and check kernels. Offsets are relative to `address`, which must be a multiple of 8."""

    def __init__(self, device: driver.Device) -> None:
        self._device = device
        self._fill, self._check = (compiler.load(device, "pattern.cu", name) for name in ("fill", "check"))
        # The block table follows the result. Both last as long as the process.
        self._result_address = device.allocate(8 * (_RESULT_WORDS + 2 * _TABLE_BLOCKS), contextlib.ExitStack())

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
            if (wrong := self._check_range(address, offset, stop, expected, rows)) != _NONE_WRONG:
                return wrong
            first, offset = rows.stop, stop
        return None

    def _check_range(self, address: int, start: int, end: int, expected: Expectation, rows: slice) -> int:
        starts, result = expected.destination_offsets[rows], np.array([_NONE_WRONG, 0], np.uint64)
        words = np.concatenate([result, starts, expected.source_offsets[rows]])
        self._device.copy(self._result_address, words.ctypes.data, words.nbytes)
        table = (self._result_address + result.nbytes, len(starts), expected.block_bytes)
        self._run(self._check, address, start, end, expected.seed, expected.poison, *table, self._result_address)
        self._device.copy(result.ctypes.data, self._result_address, result.nbytes)
        wrong, compared_bytes = map(int, result)
        if compared_bytes != end - start:  # a kernel that did not run would also report no wrong byte
            raise RunError(f"the GPU checked {compared_bytes} of {end - start} bytes")
        return wrong
