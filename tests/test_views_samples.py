"""Made-up results for the tests of the views."""

from xferbench.results import store
from xferbench.results.model import Build, Gpu, Host, Latency, Result, SweepPoint

SIZES = [4096 << power for power in range(15)]


def make_point(**fields):
    measured = {
        "path": "memcpy, huge pages",
        "verified": True,
        "bandwidth_gb_s": 10.0,
        "ceiling_gb_s": 12.5,
        "latency_us": Latency(samples=50, mean=0.5, p50=0.41),
    }
    case = {"backend": "shm", "op": "write", "initiator_seg": "dram", "target_seg": "dram", "block_bytes": 4096}
    return SweepPoint(**case | {"batch": 1} | measured | fields)


def make_result(points, **fields):
    hardware = {"hostname": "node7", "machine": "m", "cpu_model": "Xeon 8480", "cpu_count": 16, "memory_bytes": 1 << 37}
    gpus = [Gpu(index=0, name="NVIDIA H100 80GB HBM3", uuid="GPU-0")]
    hosts = [Host(role=role, pid=1, gpus=gpus, **hardware) for role in ("initiator", "target")]
    run = {"kind": "sweep", "status": "ok", "started": "2025-01-02T03:04:05Z", "hosts": hosts}
    return Result(build=Build(version="0.1.0", mode="release"), points=list(points), **run | fields)


def gpu_sweep():
    """The shape of the default sweep on one GPU: four memory pairs, two operations, fifteen sizes."""
    pairs = [("dram", "dram", 12, 0.1), ("dram", "vram", 55, 7), ("vram", "dram", 52, 9), ("vram", "vram", 2000, 5)]
    for initiator, target, peak_gb_s, overhead_us in pairs:
        for op, factor in (("write", 1.0), ("read", 1.15)):
            for size in SIZES:
                time_us = (overhead_us + size / peak_gb_s / 1e3) * factor
                rate = size / time_us / 1e3
                yield make_point(
                    backend="shm" if initiator == target == "dram" else "cuda-ipc",
                    op=op,
                    initiator_seg=initiator,
                    target_seg=target,
                    block_bytes=size,
                    bandwidth_gb_s=rate,
                    ceiling_gb_s=rate * factor * 1.2,
                    repeats_gb_s=[rate * 0.92, rate, rate * 1.05],
                    latency_us=Latency(samples=500, mean=time_us, p50=time_us, p99=time_us * 2),
                    shared_gpu=initiator == target == "vram",
                )


def test_the_samples_are_valid_results():
    result = make_result(gpu_sweep())
    assert store.decode(store.encode(result).decode(), "sample") == result
