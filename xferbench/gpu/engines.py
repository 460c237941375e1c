"""GPU copy engines between two pieces of memory that one GPU can address."""

import contextlib
import ctypes
import functools
from ctypes import c_uint64, c_void_p
from pathlib import Path

import numpy as np

from xferbench import core
from xferbench.core.transfer import Blocks, Memory, NativeTransfer, Transfer, pointer_to
from xferbench.errors import Unavailable
from xferbench.gpu import compiler, driver
from xferbench.units import MIB

ENGINES = ("copy", "batch", "graph", "kernel", "kernel-graph")

# Past these, building a graph for every slot would take seconds, so a few graphs are re-pointed instead.
_MAX_GRAPHS = 4096
_MAX_GRAPH_NODES = 1 << 16
_MAX_TRIED_KERNEL_GRAPHS = 256
# With more small blocks than this the driver's engines are hopeless, and trying them would dominate a sweep's time.
_MAX_DRIVER_BATCH = 256


class _GpuCopy(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("gpu", "context", "stream")),
        ("source", core.BlockTable),
        ("destination", core.BlockTable),
        ("events", c_void_p),
        *((name, c_uint64) for name in ("depth", "posted", "done")),
        *((name, c_void_p) for name in ("batch_to", "batch_from", "batch_sizes", "graphs", "nodes")),
        *((name, c_void_p) for name in ("kernel", "source_table", "destination_table")),
    )


_fill_graph = core.function("xb_gpu_fill_graph", ctypes.c_int, [c_void_p, c_uint64, c_void_p, c_void_p])


def candidates(device: driver.Device, blocks: Blocks) -> list[str]:
    """The engines worth a trial."""
    kernel = [] if kernel_absence(device) else ["kernel"]
    if kernel and blocks.slots <= _MAX_TRIED_KERNEL_GRAPHS:
        kernel.append("kernel-graph")
    if kernel and blocks.batch > _MAX_DRIVER_BATCH and blocks.block_bytes < MIB:
        return kernel
    batch = ["batch"] if blocks.batch > 1 and driver.has_batch_copy() else []
    graph = ["graph"] if blocks.batch <= _MAX_DRIVER_BATCH else []
    return ["copy", *batch, *graph, *kernel]


def prepare(
    engine: str, op: str, blocks: Blocks, local: Memory, remote: Memory, device: driver.Device, depth: int
) -> Transfer:
    with contextlib.ExitStack() as cleanup:
        copy = _GpuCopy(ctypes.addressof(driver.timed_calls()), device.context, device.create_stream())
        cleanup.callback(device.destroy_stream, copy.stream)
        copy.source, copy.destination = blocks.source_and_destination(op, local, remote)
        copy.depth = depth
        events = [device.create_event() for _ in range(depth if depth > 1 else 0)]
        for event in events:
            cleanup.callback(device.destroy_event, event)
        copy.events = _pointer_to(events)
        path, post = _SETUPS[engine](copy, device, cleanup)
        device.synchronize()
        transfer = NativeTransfer(path, copy, post, "xb_gpu_poll", device.activate)
        transfer.is_plain_copy = True
        transfer.cleanup.push(cleanup.pop_all())
        return transfer


def _pointer_to(values: object) -> c_void_p:
    return pointer_to(np.array(values, np.uint64))


def _set_up_copy(copy: _GpuCopy, device: driver.Device, cleanup: contextlib.ExitStack) -> tuple[str, str]:
    return "copy", "xb_gpu_post_copy"


def _set_up_batch(copy: _GpuCopy, device: driver.Device, cleanup: contextlib.ExitStack) -> tuple[str, str]:
    if not driver.has_batch_copy():
        raise Unavailable("this driver has no batch copy", "it came with CUDA 12.8 and HIP 7.1")
    row = np.full(copy.source.batch, copy.source.block_bytes)
    copy.batch_to, copy.batch_from, copy.batch_sizes = (_pointer_to(row) for _ in range(3))
    return "batch", "xb_gpu_post_batch"


def _set_up_graph(copy: _GpuCopy, device: driver.Device, cleanup: contextlib.ExitStack) -> tuple[str, str]:
    slots, batch = copy.source.slots, copy.source.batch
    if batch > _MAX_GRAPH_NODES:
        raise Unavailable(f"a graph holds at most {_MAX_GRAPH_NODES} blocks", "use --engine kernel")
    each_slot_has_one = slots <= _MAX_GRAPHS and slots * batch <= _MAX_GRAPH_NODES
    nodes = np.zeros((slots if each_slot_has_one else copy.depth, batch), np.uint64)
    executables = []
    for index, row in enumerate(nodes):
        fill = functools.partial(_fill_slot, copy, index % slots, row.ctypes.data)
        graph, executable = device.create_graph(fill, copy.stream)
        cleanup.callback(device.destroy_graph, graph, executable)
        executables.append(executable)
    copy.graphs, copy.nodes = _pointer_to(executables), _pointer_to(nodes)
    if each_slot_has_one:
        return "graph", "xb_gpu_post_graph"
    return "graph, re-pointed", "xb_gpu_post_repointed_graph"


def _fill_slot(copy: _GpuCopy, slot: int, nodes: int, graph: int) -> int:
    return int(_fill_graph(ctypes.byref(copy), slot, graph, nodes))


def _set_up_kernel(copy: _GpuCopy, device: driver.Device, cleanup: contextlib.ExitStack) -> tuple[str, str]:
    copy.kernel = _kernel(device)
    if copy.source.batch > 1:
        table_bytes = 8 * copy.source.slots * copy.source.batch
        tables = device.allocate(2 * table_bytes)
        cleanup.callback(device.free, tables)
        copy.source_table, copy.destination_table = tables, tables + table_bytes
        device.copy(copy.source_table, copy.source.offsets, table_bytes)
        device.copy(copy.destination_table, copy.destination.offsets, table_bytes)
    return "kernel", "xb_gpu_post_kernel"


def _set_up_kernel_graph(copy: _GpuCopy, device: driver.Device, cleanup: contextlib.ExitStack) -> tuple[str, str]:
    path, post = _set_up_kernel(copy, device, cleanup)
    if copy.source.slots > _MAX_GRAPHS:
        return f"{path}, too many slots for graphs", post
    launch = NativeTransfer(path, copy, post)
    depth, copy.depth = copy.depth, 1  # keeps the pipeline's events out of the graphs
    executables = []
    for slot in range(copy.source.slots):
        graph, executable = device.capture_graph(functools.partial(launch.post, slot), copy.stream)
        cleanup.callback(device.destroy_graph, graph, executable)
        executables.append(executable)
    copy.graphs, copy.depth, copy.posted = _pointer_to(executables), depth, 0
    return "kernel-graph", "xb_gpu_post_graph"


@functools.cache
def _kernel(device: driver.Device) -> int:
    return compiler.load(device, Path(__file__).with_name("table_copy.cu"), "table_copy")


@functools.cache
def kernel_absence(device: driver.Device) -> str | None:
    """A warning with the remedy, if the kernel engines cannot run."""
    try:
        _kernel(device)
    except Unavailable as obstacle:
        return f"the kernel engines cannot run: {obstacle}"
    return None


_SETUPS = dict(
    zip(ENGINES, (_set_up_copy, _set_up_batch, _set_up_graph, _set_up_kernel, _set_up_kernel_graph), strict=True)
)
