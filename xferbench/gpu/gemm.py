"""Runs a model's matrix products (GEMMs) on a GPU while transfers are measured."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from xferbench import packages
from xferbench.errors import Unavailable
from xferbench.threads import in_background

_WIDTH = 8192  # Llama 3.1 70B's hidden size
# Each value is (input rows, products per step). A step lasts about 1 ms, so that Python easily keeps the GPU busy.
_SHAPES = {"prefill": (8192, 1), "decode": (64, 32)}
# A product reads its weights once, and does two operations for each input row with each weight of two bytes.
FLOP_PER_BYTE = {workload: rows for workload, (rows, _) in _SHAPES.items()}
_WEIGHT_MATRICES = 4  # steps rotate through this many 128 MiB matrices, so that none stays in the cache
_QUEUED_STEPS = 16


class Gemm:
    def __init__(self, device_index: int, workload: str) -> None:
        if reason := packages.why_missing("torch", "--beside"):
            raise Unavailable(reason)
        import torch

        if not torch.cuda.is_available():
            raise Unavailable("--beside needs a torch that can use the GPU", "install torch's build for this GPU")
        self._cuda: Any = torch.cuda
        rows, products = _SHAPES[workload]
        self.step_flop = 2 * rows * _WIDTH * _WIDTH * products
        self._stream, self._graph = torch.cuda.Stream(device_index), torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            random = functools.partial(torch.randn, dtype=torch.bfloat16, device=self._stream.device)
            try:
                self._tensors = random(2, rows, _WIDTH), random(min(_WEIGHT_MATRICES, products), _WIDTH, _WIDTH)
            except torch.cuda.OutOfMemoryError:
                raise Unavailable("the GEMM does not fit beside the transfer's VRAM", "free 1 GiB of it") from None
            (inputs, outputs), weights = self._tensors
            torch.matmul(inputs, weights[0].T, out=outputs)  # the library sets itself up outside the graph
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                for product in range(products):
                    torch.matmul(inputs, weights[product % len(weights)].T, out=outputs)

    @contextlib.contextmanager
    def running(self) -> Iterator[list[int]]:
        """Runs GEMMs in a thread, and yields a growing list of each step's end time on the monotonic clock."""
        ends_ns: list[int] = []
        stop = threading.Event()
        enqueuing = in_background(lambda: self._enqueue_steps(ends_ns, stop))
        try:
            yield ends_ns
        finally:
            stop.set()
            futures.wait([enqueuing])
        enqueuing.result()

    def _enqueue_steps(self, ends_ns: list[int], stop: threading.Event) -> None:
        with self._cuda.stream(self._stream):
            for _ in range(2):  # the first event may be delayed while the GPU switches to this process
                previous = self._record_event(blocking=False)
                previous.synchronize()
            ends_ns.append(time.monotonic_ns())
            queued: collections.deque[Any] = collections.deque()
            while not stop.is_set() or queued:
                while not stop.is_set() and len(queued) < _QUEUED_STEPS:
                    self._graph.replay()
                    queued.append(self._record_event(blocking=True))
                if queued:
                    event = queued.popleft()
                    event.synchronize()
                    ends_ns.append(ends_ns[-1] + round(1e6 * previous.elapsed_time(event)))
                    previous = event

    def _record_event(self, blocking: bool) -> Any:
        event = self._cuda.Event(enable_timing=True, blocking=blocking)
        event.record()
        return event
