"""Prepares GPU transfers between two regions that one GPU can address, with a choice of engine."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from ctypes import c_uint64, c_void_p

import numpy as np

from xferbench import core
from xferbench.core.transfer import Blocks, Memory, NativeTransfer, Offsets, pointer_to
from xferbench.errors import Unavailable
from xferbench.gpu import compiler, driver, gather, persistent_kernels
from xferbench.gpu.transfer_builder import FarEnd, GpuCopy, GpuTransferBuilder, handle_array
from xferbench.traits import Traits
from xferbench.units import KIB, MIB

NVIDIA_ONLY = ("bulk",)  # the bulk engine uses instructions that only Hopper and later have
# These engines keep nothing of a paged transfer's addresses, so one set-up serves request after request.
TAKE_PAGE_TABLES = ("copy", "batch", "kernel", "bulk", *gather.ENGINES)

# Above these limits a graph per slot would take seconds to build, so a few graphs are updated before each launch.
_MAX_GRAPHS = 4096
_MAX_GRAPH_NODES = 1 << 16
_MAX_TRIED_GRAPHS = 256
# With more small blocks than this, the driver's engines are so slow that their trial would dominate a sweep's time.
_MAX_DRIVER_BATCH = 256
# The bulk engine asks L2 to keep its source, so it is tried only on transfers several times the size of L2.
_MIN_BULK_L2_MULTIPLE = 4
_MIN_BULK_BLOCK_BYTES = 8 * KIB
_BULK_ALIGNMENT = 16
_FIRST_BULK_ARCHITECTURE = 90

_fill_graph = core.function("xb_gpu_fill_graph", ctypes.c_int, [ctypes.POINTER(GpuCopy), c_uint64, c_void_p, c_void_p])


def candidates(
    device: driver.Device, blocks: Blocks, far_offsets: Offsets | None, max_sms: int | None, is_over_pcie: bool
) -> list[str]:
    """Returns the engines worth a trial. `far_offsets` locate the end outside this GPU's memory, if there is one."""
    # A server would have to build a graph for each request's pages.
    has_few_slots = blocks.slots <= _MAX_TRIED_GRAPHS and not blocks.layers
    kernels = []
    if not kernel_unavailable_reason(device):
        # Across PCIe the copy engine is quickest for one large block, and building a graph for each slot takes long.
        is_large_pcie_block = is_over_pcie and blocks.batch == 1 and blocks.block_bytes >= MIB
        kernels = ["kernel", "kernel-graph"] if has_few_slots and not is_large_pcie_block else ["kernel"]
        if far_offsets is not None and gather.is_worth_a_trial(far_offsets, blocks.block_bytes):
            kernels.append("gather")
        is_large = blocks.block_bytes * blocks.batch >= _MIN_BULK_L2_MULTIPLE * device.l2_bytes
        suits_bulk = far_offsets is None and is_large and blocks.block_bytes >= _MIN_BULK_BLOCK_BYTES
        if suits_bulk and _has_bulk(device) and not max_sms:
            kernels.append("bulk")
        if max_sms or (blocks.batch > _MAX_DRIVER_BATCH and blocks.block_bytes < MIB):
            return kernels
    batch = ["batch"] if blocks.batch > 1 and driver.has_batch_copy() else []
    # Across a link, one block's graph is no quicker than its copy, and thousands of graphs take long to build.
    could_gain = blocks.batch > 1 or far_offsets is None or has_few_slots
    graph = ["graph"] if could_gain and blocks.batch <= _MAX_DRIVER_BATCH and not blocks.layers else []
    return ["copy", *batch, *kernels, *graph]


def prepare(
    engine: str,
    op: str,
    blocks: Blocks,
    local: Memory,
    remote: Memory,
    device: driver.Device,
    depth: int,
    far_end: FarEnd | None = None,
    max_sms: int | None = None,
    pace_gb_s: float | None = None,
) -> NativeTransfer:
    if engine in NVIDIA_ONLY and driver.vendor_info().vendor != "nvidia":
        raise Unavailable(f"the {engine} engine is for NVIDIA's GPUs", "use --engine kernel")
    with contextlib.ExitStack() as cleanup:
        copy = GpuCopy.on(device, depth, cleanup)
        copy.pace_gb_s = pace_gb_s or 0
        if blocks.layers and engine in TAKE_PAGE_TABLES:
            copy.layers, copy.rows = blocks.layers, blocks.rows
            copy.max_pages = blocks.batch // (blocks.layers * blocks.rows)
        offsets = (blocks.local, blocks.remote) if op == "write" else (blocks.remote, blocks.local)
        builder = GpuTransferBuilder(copy, device, cleanup, *offsets, far_end, max_sms)
        copy.source, copy.destination = blocks.source_and_destination(op, local, remote)
        transfer = _SETUPS[engine](builder)
        device.synchronize()
        transfer.is_plain_copy = True
        transfer.traits = Traits(
            direct=True,
            # Gather, and kernels with a bounded grid (--max-sms, persistent), are not expected to fill the link.
            fills_link=None if copy.max_sms or engine in gather.ENGINES else "gpu",
            one_launch=bool(copy.kernel) and engine not in gather.ENGINES,
            # Within one GPU, the driver copies with a kernel of its own.
            holds_sms=builder.holds_sms if far_end else "throughout",
            max_sms=builder.sms if copy.kernel and max_sms else None,
            merged_blocks=builder.merged_blocks,
        )
        transfer.cleanup.push(cleanup.pop_all())
        return transfer


def _set_up_batch(builder: GpuTransferBuilder) -> NativeTransfer:
    if not driver.has_batch_copy():
        raise Unavailable("this driver has no batch copy", "it came with CUDA 12.8 and HIP 7.1")
    builder.make_batch_rows(builder.copy.source.batch)
    return builder.transfer("batch", "xb_gpu_post_batch")


def _set_up_graph(builder: GpuTransferBuilder) -> NativeTransfer:
    copy, device = builder.copy, builder.device
    slots, batch = copy.source.slots, copy.source.batch
    if batch > _MAX_GRAPH_NODES:
        raise Unavailable(f"a graph holds at most {_MAX_GRAPH_NODES} blocks", "use --engine kernel")
    # For one block at a time, updating one graph is quicker than rotating through hundreds.
    most_graphs = _MAX_TRIED_GRAPHS if batch == copy.depth == 1 else _MAX_GRAPHS
    each_slot_has_one = slots <= most_graphs and slots * batch <= _MAX_GRAPH_NODES
    nodes = np.zeros((slots if each_slot_has_one else copy.depth, batch), np.uint64)
    fills = (functools.partial(_fill_graph, copy, index % slots, row.ctypes.data) for index, row in enumerate(nodes))
    copy.graphs = handle_array([device.create_graph(fill, copy.stream, builder.cleanup) for fill in fills])
    copy.nodes = pointer_to(nodes)
    if each_slot_has_one:
        return builder.transfer("graph", "xb_gpu_post_graph")
    return builder.transfer("graph, re-pointed", "xb_gpu_post_repointed_graph")


def _set_up_kernel(builder: GpuTransferBuilder, path: str = "kernel") -> NativeTransfer:
    builder.use_table_copy(is_sorted=True)
    return builder.transfer(path, "xb_gpu_post_kernel")


def _set_up_kernel_graph(builder: GpuTransferBuilder) -> NativeTransfer:
    copy, device = builder.copy, builder.device
    if copy.source.slots > _MAX_GRAPHS:
        return _set_up_kernel(builder, "kernel, too many slots for graphs")
    launch = _set_up_kernel(builder)
    depth, copy.depth = copy.depth, 1  # keeps the pipeline's events out of the graphs
    posts = (functools.partial(launch.post, slot) for slot in range(copy.source.slots))
    copy.graphs = handle_array([device.capture_graph(post, copy.stream, builder.cleanup) for post in posts])
    copy.depth, copy.posted = depth, 0
    return builder.transfer("kernel-graph", "xb_gpu_post_graph")


def _has_bulk(device: driver.Device) -> bool:
    number = device.architecture.removeprefix("sm_")
    return number.isdigit() and int(number) >= _FIRST_BULK_ARCHITECTURE


def _set_up_bulk(builder: GpuTransferBuilder) -> NativeTransfer:
    copy = builder.copy
    if not _has_bulk(builder.device):
        raise Unavailable("bulk copy instructions came with Hopper", "use --engine kernel")
    if builder.sms < builder.device.sm_count:
        return _set_up_kernel(builder, "kernel, as bulk takes every SM")
    low_bits = int(np.bitwise_or.reduce(builder.source_offsets | builder.destination_offsets, axis=None))
    if (low_bits | copy.source.block_bytes | copy.source.base | copy.destination.base) % _BULK_ALIGNMENT:
        return _set_up_kernel(builder, f"kernel, as bulk needs multiples of {_BULK_ALIGNMENT} bytes")
    builder.use_kernel("bulk_copy.cu", "bulk_copy")
    builder.provide_tables(is_sorted=True)
    return builder.transfer("bulk", "xb_gpu_post_bulk")


@functools.cache
def kernel_unavailable_reason(device: driver.Device) -> str | None:
    """Returns why the kernel engines cannot run on `device`, with the remedy, or None if they can."""
    try:
        compiler.load(device, "table_copy.cu", "table_copy")
    except Unavailable as error:
        return f"the kernel engines cannot run: {error}"
    return None


_SETUPS: dict[str, Callable[[GpuTransferBuilder], NativeTransfer]] = {
    "copy": lambda builder: builder.transfer("copy", "xb_gpu_post_copy"),
    "batch": _set_up_batch,
    "graph": _set_up_graph,
    "kernel": _set_up_kernel,
    "kernel-graph": _set_up_kernel_graph,
    "bulk": _set_up_bulk,
    "gather": gather.set_up,
    "gather-held": functools.partial(gather.set_up, is_held=True),
    "resident": persistent_kernels.set_up_resident,
    "device": persistent_kernels.set_up_device,
}
ENGINES = tuple(_SETUPS)
