"""Measures and verifies a GPU's tensor cores with a kernel of our own, so that it needs no torch."""

import contextlib
import statistics
import time
from typing import NamedTuple

import numpy as np

from xferbench.errors import Unavailable
from xferbench.gpu import compiler, driver, vendor_info

_ROWS, _COLUMNS_PER_BLOCK, _DEPTH, _THREADS = 256, 32, 64, 256  # the shape that the kernel is written for
_BLOCKS_PER_SM = 8
# With operands from -2 to 2, every sum is an integer of at most 2^21, which fp32 holds exactly.
_LARGEST_OPERAND, _ROUNDS = 2, 8192
_FIRST_ARCHITECTURE = 80


class GemmOutcome(NamedTuple):
    tflop_s: float
    wrong_elements: int


def measure_gemm(device: driver.Device, seconds: float = 0.5) -> GemmOutcome:
    """Runs a bf16 GEMM for about `seconds`, and returns its median speed and how many results were wrong.

    Every launch is verified. Raises Unavailable without NVRTC, or on a GPU that lacks the kernel's instruction.
    """
    if driver.vendor_info() is not vendor_info.NVIDIA or int(device.architecture[3:]) < _FIRST_ARCHITECTURE:
        raise Unavailable(f"the GEMM kernel needs sm_{_FIRST_ARCHITECTURE} or later, and this is {device.architecture}")
    kernel, blocks = compiler.load(device, "tensor_gemm.cu", "tensor_gemm"), _BLOCKS_PER_SM * device.sm_count
    random = np.random.default_rng(0)
    a, b = (
        random.integers(-_LARGEST_OPERAND, _LARGEST_OPERAND + 1, (rows, _DEPTH)).astype(np.float32)
        for rows in (_ROWS, _COLUMNS_PER_BLOCK * blocks)
    )
    expected = _ROUNDS * (a @ b.T)
    found = np.empty_like(expected)
    with contextlib.ExitStack() as allocations:
        addresses = []
        for array in (_as_bf16(a), _as_bf16(b), found):
            addresses.append(device.allocate(array.nbytes, allocations))
            device.copy(addresses[-1], array.ctypes.data, array.nbytes)
        launches_s, wrong_elements, end_s = list[float](), 0, time.monotonic() + seconds
        while len(launches_s) < 3 or time.monotonic() < end_s:
            device.set_bytes(addresses[-1], 0xFF, found.nbytes)  # NaN, so that an unwritten element is wrong
            started_s = time.perf_counter()
            device.run_kernel(kernel, blocks, _THREADS, *addresses, _ROUNDS)
            launches_s.append(time.perf_counter() - started_s)
            device.copy(found.ctypes.data, addresses[-1], found.nbytes)
            wrong_elements += int(np.count_nonzero(found != expected))
    return GemmOutcome(2 * expected.size * _DEPTH * _ROUNDS / statistics.median(launches_s) / 1e12, wrong_elements)


def _as_bf16(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16)
