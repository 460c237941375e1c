"""The GPU engines against their targets. Each ratio is from one run, and each point in it was verified.

python -m benchmarks.gpu_targets --nvbandwidth PATH --output FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

import click

_MODEL = os.path.relpath(Path(__file__).parents[1] / "examples" / "llama-3.1-70b")  # as results will record it
_IN_VRAM = "--initiator-seg-type vram --target-seg-type vram"
_OVER_PCIE = "--initiator-seg-type vram --target-seg-type dram"
_DRIVER_ENGINES = ("copy", "graph", "kernel", "kernel-graph")

Points = list[dict[str, Any]]


@dataclass
class Row:
    work: str
    ours: float
    yardstick: float
    unit: str
    target: float
    is_ceiling: bool = False

    @property
    def is_met(self) -> bool:
        ratio = self.ours / self.yardstick
        return ratio <= self.target if self.is_ceiling else ratio >= self.target

    def __str__(self) -> str:
        figures = f"{self.ours:.4g} of {self.yardstick:.4g} {self.unit}"
        target = f"{'at most' if self.is_ceiling else 'at least'} {self.target:g}"
        verdict = "met" if self.is_met else "MISSED"
        return f"{self.work:<62}{figures:>26}{self.ours / self.yardstick:8.3f}  {target:<14}{verdict}"


@dataclass
class Bench:
    folder: Path
    nvbandwidth: str

    def run(self, name: str, command: str, *more: str | Path) -> Points:
        output = self.folder / f"{name}.json"
        arguments = [sys.executable, "-m", "xferbench", *command.split(), *more, "-o", output]
        subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
        points: Points = json.loads(output.read_text())["points"]
        if unverified := [point["reason"] for point in points if not point["verified"]]:
            raise click.ClickException(f"{name}: {unverified[0]}")
        return points


def small(bench: Bench) -> Iterator[Row]:
    engines = ",".join([*_DRIVER_ENGINES, "resident", "device"])
    points = bench.run(
        "small", f"run {_IN_VRAM} --op-type write --block-size 4K --pipeline-depth 1,16 --engine {engines}"
    )
    p50_us = {point["engine"]: point["latency_us"]["p50"] for point in points if point["depth"] == 1}
    deep_gb_s = {point["engine"]: point["bandwidth_gb_s"] for point in points if point["depth"] == 16}
    best_us, best_gb_s = min(map(p50_us.__getitem__, _DRIVER_ENGINES)), max(map(deep_gb_s.__getitem__, _DRIVER_ENGINES))
    yield Row("4 KiB latency, resident, to the best driver route", p50_us["resident"], best_us, "us", 0.55, True)
    yield Row("4 KiB at depth 16, resident, to the best driver route", deep_gb_s["resident"], best_gb_s, "GB/s", 5)
    yield Row("4 KiB latency, device, to the best driver route", p50_us["device"], best_us, "us", 0.2, True)


def _kv(bench: Bench, name: str, tp: int, options: str, pool: str = "") -> Points:
    """Runs Llama 3.1 70B's cache at 8,000 tokens, by default in a pool of over eight times the transfer."""
    command = f"kv --tokens 8000 --tp {tp} --total-buffer-size {pool or f'{24 // tp}G'} --no-ceiling {options} --model"
    return bench.run(f"kv-{name}-tp{tp}", command, _MODEL)


def _offload(bench: Bench, name: str, options: str, rate_share: float, gemm_share: float) -> Iterator[Row]:
    for tp in (8, 1):
        for point in _kv(bench, name, tp, f"{_OVER_PCIE} --beside prefill,decode {options}"):
            way = "offload" if point["op"] == "write" else "reload"
            work = f"KV {way}, {name}, tp {tp}, beside {point['beside']['workload']}"
            yield _against_one_piece(work, point, rate_share)
            yield Row(f"{work}: the GEMM", point["beside"]["kept_percent"], 100, "%", gemm_share)


def chunked(bench: Bench) -> Iterator[Row]:
    return _offload(bench, "chunked", "--chunk-tokens 256", 0.95, 0.92)


def scattered(bench: Bench) -> Iterator[Row]:
    return _offload(bench, "scattered", "", 0.8, 0.88)


def new_request(bench: Bench) -> Iterator[Row]:
    for tp in (8, 1):
        (alone,) = _kv(bench, "vram", tp, f"{_IN_VRAM} --op-type write")
        (new,) = _kv(bench, "new", tp, f"{_IN_VRAM} --op-type write --recreate-xfer")
        yield _against_one_piece(f"KV cache within VRAM, tp {tp}", alone, 0.96)
        work = f"A new request within VRAM, tp {tp}, to its transfer alone"
        yield Row(work, new["request_latency_ms"], alone["request_latency_ms"], "ms", 1.3, True)


def pool_size(bench: Bench) -> Iterator[Row]:
    """A pool that one transfer fills must not flatter a figure, or the choice of engine."""
    ways = {"vram": _IN_VRAM, "chunked": f"{_OVER_PCIE} --chunk-tokens 256", "scattered": _OVER_PCIE}
    for name, options in ways.items():
        (full,), (large,) = (
            _kv(bench, f"{name}-{pool}", 8, f"{options} --op-type write", pool) for pool in ("400M", "6G")
        )
        work = f"KV cache, {name}, in a full pool, to one of 19 times its size"
        yield Row(work, full["bandwidth_gb_s"], large["bandwidth_gb_s"], "GB/s", 1.03, True)


def _against_one_piece(work: str, point: dict[str, Any], target: float) -> Row:
    """A point that clearly beats its reference does not keep it."""
    one_piece_gb_s = point["one_piece_gb_s"] or point["bandwidth_gb_s"]
    return Row(f"{work}, to one piece", point["bandwidth_gb_s"], one_piece_gb_s, "GB/s", target)


def large(bench: Bench) -> Iterator[Row]:
    (point,) = bench.run("large", f"run {_IN_VRAM} --op-type write --block-size 512M")
    yield Row("512 MiB within VRAM, to the memory's limit", point["bandwidth_gb_s"], point["limit_gb_s"], "GB/s", 0.91)


def both_ways(bench: Bench) -> Iterator[Row]:
    """nvbandwidth queues 16 copies, and times each direction while the other is busy."""
    shape = "--traffic bidirectional --block-size 512M --pipeline-depth 4 --engine copy --measure-time 1s --no-ceiling"
    (point,) = bench.run("both-ways", f"run {_OVER_PCIE} {shape}")
    cases = [f"{way}_bidirectional_memcpy_ce" for way in ("host_to_device", "device_to_host")]
    text = subprocess.check_output([bench.nvbandwidth, "--bufferSize", "512", "--testcase", *cases], text=True)
    theirs_gb_s = sum(float(line.split()[-1]) for line in text.splitlines() if line.startswith("SUM"))
    yield Row("512 MiB over PCIe both ways, to nvbandwidth", point["bandwidth_gb_s"], theirs_gb_s, "GB/s", 1)


def vmm(bench: Bench) -> Iterator[Row]:
    shape = "--op-type write --block-size 64M --repeats 3 --no-ceiling"
    (plain,), (mapped,) = (
        bench.run(f"allocator-{each}", f"run {_IN_VRAM} {shape} --vram-allocator {each}") for each in ("plain", "vmm")
    )
    yield Row("64 MiB of VMM memory, to plain memory", mapped["bandwidth_gb_s"], plain["bandwidth_gb_s"], "GB/s", 0.98)


def resident(bench: Bench) -> Iterator[Row]:
    points = bench.run(
        "resident", f"run {_IN_VRAM} --op-type write --max-block-size 16M --engine graph,resident --no-ceiling"
    )
    p50_us = {(point["engine"], point["block_bytes"] >> 10): point["latency_us"]["p50"] for point in points}
    for engine, kib in p50_us:
        if engine == "resident":
            work, target = f"{kib} KiB latency, resident, to graph", 0.5 if kib == 4 else 1
            yield Row(work, p50_us[engine, kib], p50_us["graph", kib], "us", target, True)


def nvshmem(bench: Bench) -> Iterator[Row]:
    from cuda import pathfinder

    library = Path(str(pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path))
    sizes = [str(1 << shift) for shift in (12, 20, 26)]
    command = (
        f"run --backend nvshmem {_IN_VRAM} --op-type write --cache hot --block-size {','.join(sizes)} --no-ceiling"
    )
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/loop", Path(__file__).with_name("peers") / "nvshmem_loop.cu"
        paths = [f"-I{library.parents[1]}/include", f"-Xlinker={library},-rpath,{library.parent}"]
        subprocess.run(["nvcc", "-O3", source, *paths, "-o", program], check=True)
        for _ in range(3):
            ours.append([point["bandwidth_gb_s"] for point in bench.run("nvshmem", command)])
            theirs.append(list(map(float, subprocess.check_output([program, *sizes]).split())))
    for index, size in enumerate(sizes):
        ours_gb_s, theirs_gb_s = (median(rates[index] for rates in rounds) for rounds in (ours, theirs))
        yield Row(f"{int(size) >> 10} KiB over nvshmem, to a bare loop", ours_gb_s, theirs_gb_s, "GB/s", 0.97)


def default_sweep(bench: Bench) -> Iterator[Row]:
    started_s = time.monotonic()
    points = bench.run("default", "run")
    yield Row(f"The default sweep of {len(points)} points", time.monotonic() - started_s, 12, "s", 1, True)


_PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    part.__name__: part
    for part in (
        *(small, chunked, scattered, new_request, pool_size, large),
        *(both_ways, vmm, resident, nvshmem, default_sweep),
    )
}


@click.command(help=__doc__)
@click.option("--nvbandwidth", default="nvbandwidth", help="The program, which both_ways needs.")
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="For the results.")
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
def main(nvbandwidth: str, output: Path, parts: tuple[str, ...]) -> None:
    output.mkdir(parents=True, exist_ok=True)
    rows = []
    for part in parts or _PARTS:
        for row in _PARTS[part](Bench(output, nvbandwidth)):
            click.echo(row)
            rows.append(asdict(row) | {"met": row.is_met})
        (output / "targets.json").write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
