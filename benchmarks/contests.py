"""Every comparison, with its target."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import contenders
from benchmarks.contenders import (
    command,
    copy_loop,
    driver_copies,
    fio,
    iperf3,
    nixl,
    nixl_at_its_best,
    ours,
    plain_torch,
    ucx_perftest,
)
from benchmarks.shapes import Contender, Shape
from xferbench.units import GIB, KIB, MIB, format_size

SIZES = (4 * KIB, 64 * KIB, MIB, 64 * MIB)
VRAM = {"source": "vram", "destination": "vram"}
NO_SHAPE = Shape(0)
COLD_FILE_BYTES = 256 * MIB


@dataclass(frozen=True)
class Contest:
    """Our figure over the best of the peers', or by itself if there is no peer."""

    group: str
    title: str
    shape: Shape
    contender: Contender
    peers: tuple[Contender, ...] = ()
    target: float | None = None
    figure: str = "gb_s"
    peer_figure: str | None = None
    peer_shape: Shape | None = None

    @property
    def higher_is_better(self) -> bool:
        return self.figure == "gb_s"


def on_cpu() -> Iterator[Contest]:
    shm, cma, our_nixl = (ours(name, initiator_cpus=str(contenders.timing_cpu())) for name in ("shm", "cma", "nixl"))
    blocks = [Shape(size, cache=cache) for cache in ("cold", "hot") for size in SIZES]
    pages = Shape(4 * KIB, 1024, layout="strided")
    for shape in blocks:
        yield Contest("c-loop", "shm / plain C loop", shape, shm, (copy_loop,), 0.95)
    for shape in blocks:
        yield Contest("shm", "shm / NIXL", shape, shm, nixl_at_its_best, 2.5)
    yield Contest("shm", "shm / NIXL", pages, shm, nixl_at_its_best, 20)
    for shape in (Shape(4 * KIB), Shape(64 * MIB), pages):
        yield Contest("shm", "shm / plain torch", shape, shm, (plain_torch,))
    for shape in (*map(Shape, SIZES[:3]), pages):
        yield Contest("nixl", "nixl / bare C loop over NIXL", shape, our_nixl, (nixl(),), 0.98)
    for shape in map(Shape, SIZES[:3]):
        yield Contest("notify", "bare C loop over NIXL: with notifications / without", shape, nixl("notify"), (nixl(),))

    pinned = dict(zip(("initiator_cpus", "target_cpus"), map(str, contenders.two_cpus()), strict=True))
    ping_pong, put_latency = ours("shm", traffic="ping-pong", **pinned), ucx_perftest("ucp_put_lat", 200_000)
    for size in (8, 4 * KIB):
        title = "shm ping-pong / ucx_perftest ucp_put_lat"
        yield Contest("ping-pong", title, Shape(size), ping_pong, (put_latency,), 1.0, "turn_us")
    yield Contest("cma", "cma / ucx_perftest ucp_put_bw", Shape(MIB), cma, (ucx_perftest("ucp_put_bw", 2000),), 1.0)
    yield Contest("cma", "cma / NIXL", pages, cma, nixl_at_its_best, 3)
    tcp = ours("tcp", pipeline_depth=16, duration=contenders.IPERF3_SECONDS, **pinned)
    yield Contest(
        "tcp",
        "tcp / iperf3, plain or --zerocopy",
        Shape(MIB),
        tcp,
        (iperf3(), iperf3("--zerocopy"), iperf3("--zerocopy", "--window", "4M")),
        1.1,
    )

    yield from _file_contests()

    yield Contest("tool", "null: cost of the loop", Shape(4 * KIB), ours("null"), (), 10, "turn_ns")
    default = command("--target-seg-type dram")
    for title, figure, target in (
        ("start to first row", "first_row_s", 0.7),
        ("whole run", "seconds", 6),
        ("largest process", "peak_mib", 1024),
    ):
        yield Contest("tool", f"default sweep: {title}", NO_SHAPE, default, (), target, figure)
    small_pool = command("--target-seg-type dram --block-size 4K --total-buffer-size 1M")
    yield Contest("tool", "start to first row with a 1 MiB pool", NO_SHAPE, small_pool, figure="first_row_s")
    one = "--target-seg-type dram --op-type write --num-iter 10"
    growth = {
        "points": [
            f"{one} --cache hot --engine memcpy --no-ceiling --block-size {','.join(map(str, range(1, count + 1)))}"
            for count in (20, 200)
        ],
        "blocks": [
            f"{one} --layout scattered --cache hot --block-size 256 --batch-size {count}" for count in (40_000, 400_000)
        ],
        "buffer": [f"{one} --block-size 1M --total-buffer-size {size}M" for size in (128, 1280)],
    }
    for what, (small, large) in growth.items():
        for figure in ("seconds", "peak_mib"):
            yield Contest("tool", f"ten times the {what}", NO_SHAPE, command(large), (command(small),), 11, figure)


def _file_contests() -> Iterator[Contest]:
    """Our pool is as large as the file, while fio has one buffer for each request in flight.

    So the two have equal memory behind them only where the file holds just the blocks in flight.
    """
    common = {"filenames": str(contenders.SHARED_FILE), "overwrite_files": True}
    common |= {"initiator_cpus": str(contenders.timing_cpu())}
    for engine, fio_engine, depth, direct in (
        ("sync", "psync", 1, False),
        ("aio", "libaio", 8, True),
        ("io_uring", "io_uring", 8, True),
    ):
        fio_flags = [(), ("--fixedbufs", "--registerfiles")] if engine == "io_uring" else [()]
        large_bytes = COLD_FILE_BYTES // depth
        for op, (group, block_bytes, file_bytes) in itertools.product(
            ("write", "read"),
            (
                ("file", MIB, depth * MIB),
                ("file-large", large_bytes, COLD_FILE_BYTES),
                ("file-unequal", MIB, COLD_FILE_BYTES),
            ),
        ):
            # fio counts the requests that are in flight when its warm-up ends, so those must be a small share.
            seconds = 2.0 if group == "file-large" and depth > 1 else 0.2
            file = ours(
                "file", engine=engine, pipeline_depth=depth, op_type=op, storage_enable_direct=direct,
                total_buffer_size=file_bytes, duration=seconds, **common,
            )  # fmt: skip
            peers = tuple(fio(fio_engine, depth, op, direct, file_bytes, seconds, *flags) for flags in fio_flags)
            how = f"depth {depth}, {'direct' if direct else 'cached'}, file of {format_size(file_bytes)}"
            target = 0.97 if file_bytes == depth * block_bytes else None
            shape = Shape(block_bytes, cache="cold")
            yield Contest(group, f"file / fio: {engine} {op}, {how}", shape, file, peers, target)


def on_gpu() -> Iterator[Contest]:
    ipc = ours("cuda-ipc")
    for size in (*SIZES, GIB):
        yield Contest("cuda-ipc", "cuda-ipc / best driver route", Shape(size, **VRAM), ipc, (driver_copies,), 0.98)
    title, page = "cuda-ipc / a graph that does nothing", Shape(4 * KIB, **VRAM)
    yield Contest("cuda-ipc", title, page, ipc, (driver_copies,), figure="turn_us", peer_figure="empty_us")
    title = "cuda-ipc / cudaMemcpyAsync"
    yield Contest("cuda-ipc", title, Shape(GIB, **VRAM), ipc, (driver_copies,), 0.97, peer_figure="memcpy_gb_s")
    title = "cuda-ipc / one contiguous driver copy"
    pages = Shape(64 * KIB, 1024, layout="scattered", **VRAM)
    yield Contest("cuda-ipc", title, pages, ipc, (driver_copies,), 0.95, peer_shape=Shape(64 * MIB, **VRAM))
    for route in (("dram", "vram"), ("vram", "dram")):
        yield Contest(
            "cuda-ipc", "cuda-ipc / pinned driver copy", Shape(64 * MIB, 1, "hot", *route), ipc, (driver_copies,), 0.95
        )
        small_pages, one_piece = Shape(4 * KIB, 1024, "hot", *route, "scattered"), Shape(4 * MIB, 1, "hot", *route)
        yield Contest("cuda-ipc", title, small_pages, ipc, (driver_copies,), 0.85, peer_shape=one_piece)
    yield Contest("gpu-peers-nixl", "cuda-ipc / NIXL", page, ipc, nixl_at_its_best, 0.4, "latency_us")
    yield Contest("gpu-peers-nixl", "cuda-ipc / NIXL", pages, ipc, nixl_at_its_best, 200)
    for shape in (page, Shape(MIB, **VRAM)):
        yield Contest("gpu-nixl", "nixl / bare C loop over NIXL", shape, ours("nixl"), (nixl(),), 0.97)
    large, large_in_vram = Shape(64 * MIB, cache="cold"), Shape(64 * MIB, cache="cold", **VRAM)
    for threads in (1, 4):
        tcp = ours("tcp", num_threads=threads, total_buffer_size=None)
        title = f"tcp / tcp between DRAM, {threads} thread(s)"
        yield Contest("gpu-tcp", title, large_in_vram, tcp, (tcp,), 0.95, peer_shape=large)
    yield Contest("gpu-peers", "cuda-ipc / plain torch", pages, ipc, (plain_torch,))
