"""xferbench and its peers, each as a function from shapes to figures."""

import contextlib
import functools
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import xferbench
from benchmarks.shapes import SECONDS_PER_SHAPE, Contender, Figures, Shape
from xferbench.backends.support import nixl_library
from xferbench.system.limits import read_counters
from xferbench.units import MIB

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build/benchmarks"
FILE_BYTES = 256 * MIB
LONG_SECONDS = 1  # iperf3 takes whole seconds
_LIMIT_S = 300


def _output(*command: object, **variables: str) -> str:
    words = list(map(str, command))
    ran = subprocess.run(words, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=_LIMIT_S)
    if ran.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{ran.stdout}{ran.stderr}")
    return ran.stdout


def two_cpus() -> tuple[int, int]:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    return first, second


def timing_cpu() -> int:
    """For both contenders, where one thread does the work: two cores of a virtual machine can differ by half."""
    return two_cpus()[1]


@functools.cache
def ours(backend: str, **options: object) -> Contender:
    """Every figure comes from a verified point."""

    def measure(shapes: Sequence[Shape]) -> list[Figures]:
        figures = {}
        for _, group in itertools.groupby(sorted(shapes, key=_sweep_key), key=_sweep_key):
            members = list(group)
            first, sizes = members[0], [shape.block_bytes for shape in members]
            settings = {"measure_time": SECONDS_PER_SHAPE, "op_type": "write", "no_ceiling": True} | options
            sweep = xferbench.Sweep(
                backend=backend, block_size=sizes, batch_size=first.batch, cache=first.cache, layout=first.layout,
                initiator_seg_type=first.source, target_seg_type=first.destination,
                total_buffer_size=settings.pop("total_buffer_size", None) or max(each.pool_bytes for each in members),
                **settings,
            )  # fmt: skip
            result = xferbench.run(sweep)
            if result.status != "ok" or any(point.status != "ok" for point in result.points):
                raise RuntimeError(f"xferbench {' '.join(sweep.arguments())}: {result.error or 'a point was skipped'}")
            for shape, point in zip(members, result.points, strict=True):
                figures[shape] = {
                    "gb_s": point.bandwidth_gb_s,
                    "latency_us": point.latency_us.p50,
                    "turn_us": point.seconds / point.transfers * 1e6,
                    "turn_ns": point.seconds / point.transfers * 1e9,
                }
        return [figures[shape] for shape in shapes]

    return measure


def _sweep_key(shape: Shape) -> tuple[object, ...]:
    return shape[1:]


@functools.cache
def _built(source: str, *compiler: str) -> Path:
    BUILD.mkdir(parents=True, exist_ok=True)
    program = BUILD / Path(source).stem
    _output(*compiler, "-o", program, ROOT / "benchmarks/peers" / source)
    return program


def copy_loop(shapes: Sequence[Shape]) -> list[Figures]:
    program = _built("copy_loop.c", "cc", "-O3", "-march=native", "-Wall", "-Werror")
    words = (word for each in shapes for word in (each.block_bytes, each.slots))
    lines = _output("taskset", "--cpu-list", timing_cpu(), program, SECONDS_PER_SHAPE, *words)
    return [{"gb_s": float(line)} for line in lines.splitlines()]


def driver_copies(shapes: Sequence[Shape]) -> list[Figures]:
    words = (word for each in shapes for word in (each.block_bytes, each.slots, each.source, each.destination))
    lines = _output(_built("driver_copies.cu", "nvcc", "-O2"), SECONDS_PER_SHAPE, *words).splitlines()
    rows = [map(float, line.split()) for line in lines]
    return [{"gb_s": max(copy, graph), "memcpy_gb_s": copy, "empty_us": empty_us} for copy, graph, empty_us in rows]


def _python_peer(module: str, shapes: Sequence[Shape]) -> list[Figures]:
    return json.loads(_output(sys.executable, "-m", f"benchmarks.peers.{module}", json.dumps(shapes)).splitlines()[-1])


@functools.cache
def nixl(mode: str = "plain", **variables: str) -> Contender:
    def measure(shapes: Sequence[Shape]) -> list[Figures]:
        library = nixl_library.find_library()
        linking = ("-Wl,--no-as-needed,--allow-shlib-undefined", str(library), f"-Wl,-rpath,{library.parent}", "-ldl")
        program = _built("nixl_loop.c", "cc", "-O3", "-Wall", "-Werror", *linking)
        words = (word for each in shapes for word in (each.block_bytes, each.batch, each.slots))
        settings = {"UCX_NET_DEVICES": "lo", "UCX_LOG_FILE": "stderr", **nixl_library.AWS_VARIABLES, **variables}
        lines = _output(program, shapes[0].source, mode, SECONDS_PER_SHAPE, timing_cpu(), *words, **settings)
        return [dict(zip(("gb_s", "latency_us"), map(float, line.split()), strict=True)) for line in lines.splitlines()]

    return measure


nixl_at_its_best = (nixl(), nixl(NIXL_UCX_SGL_ENABLE="1"))
"""With and without handing UCX a whole batch at once. A contest takes the better."""

plain_torch = functools.partial(_python_peer, "torch_loop")


@contextlib.contextmanager
def _server(*command: object, **variables: str) -> Iterator[int]:
    """Starts a command whose last word is a free port, and gives the port once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    words = [*map(str, command), str(port)]
    with subprocess.Popen(words, env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
        try:
            deadline_s = time.monotonic() + 30
            while f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
                if process.poll() is not None or time.monotonic() > deadline_s:
                    raise RuntimeError(f"{' '.join(words)} did not start")
                time.sleep(0.02)
            yield port
        finally:
            process.kill()


@functools.cache
def iperf3(*flags: str) -> Contender:
    def measure(shape: Shape) -> Figures:
        with _server("iperf3", "--server", "--one-off", "--bind", "127.0.0.1", "--port") as port:
            client = ("iperf3", "--client", "127.0.0.1", "--port", port, "--affinity", "{},{}".format(*two_cpus()))
            report = json.loads(
                _output(*client, "--length", shape.block_bytes, "--time", LONG_SECONDS, "--json", *flags)
            )
        return {"gb_s": report["end"]["sum_received"]["bits_per_second"] / 8e9}

    return lambda shapes: list(map(measure, shapes))


@functools.cache
def ucx_perftest(test: str, iterations: int, **variables: str) -> Contender:
    program = BUILD / "ucx/bin/ucx_perftest"
    variables["UCX_NET_DEVICES"] = "lo"
    near, far = two_cpus()

    def measure(shape: Shape) -> Figures:
        with _server(program, "-c", far, "-p", **variables) as port:
            options = (
                "-t",
                test,
                "-s",
                shape.block_bytes,
                "-n",
                iterations,
                "-w",
                iterations // 10,
                "-c",
                near,
                "-f",
                "-v",
            )
            final_row = _output(program, "127.0.0.1", "-p", port, *options, **variables).splitlines()[-1].split(",")
        turn_us = float(final_row[3])  # the overall mean; for a latency test, of half a round trip
        return {"turn_us": turn_us, "gb_s": float(final_row[5]) * MIB / 1e9}

    return lambda shapes: list(map(measure, shapes))


@functools.cache
def fio(engine: str, depth: int, operation: str, direct: bool) -> Contender:
    def measure(shape: Shape) -> Figures:
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            options = {
                "name": "peer", "directory": folder, "size": FILE_BYTES, "bs": shape.block_bytes, "rw": operation,
                "ioengine": engine, "iodepth": depth, "direct": int(direct), "overwrite": 1, "invalidate": 0,
                "pre_read": int(not direct), "time_based": 1, "runtime": LONG_SECONDS, "ramp_time": "200ms",
                "mem": "malloc", "iomem_align": 2 * MIB, "output-format": "json",
            }  # fmt: skip
            # Huge pages, as ours has: with small ones a direct request splits into many segments.
            words = (f"--{name}={value}" for name, value in options.items())
            report = _output("fio", *words, GLIBC_TUNABLES="glibc.malloc.hugetlb=1")
        return {"gb_s": json.loads(report[report.index("{") :])["jobs"][0][operation]["bw_bytes"] / 1e9}

    return lambda shapes: list(map(measure, shapes))


@functools.cache
def command(arguments: str) -> Contender:
    """Times a whole `xferbench run`, as its user waits for it. Shapes mean nothing here."""

    def measure(shapes: Sequence[Shape]) -> list[Figures]:
        words = [sys.executable, "-P", "-m", "xferbench", "run", *arguments.split(), "-o", BUILD / "result.json"]
        started_s, first_row_s, peak_kib = time.monotonic(), 0.0, 0
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        for line in process.stdout or ():
            first_row_s = first_row_s or (time.monotonic() - started_s) * (" yes " in line)
            # The initiator maps both pools, so it is the largest. wait4 would give this process's own peak.
            peak_kib = max(peak_kib, read_counters(f"/proc/{process.pid}/status").get("VmHWM", 0))
        if process.wait():
            raise RuntimeError(f"xferbench run {arguments} failed")
        seconds = time.monotonic() - started_s
        return [{"first_row_s": first_row_s, "seconds": seconds, "peak_mib": peak_kib / 1024}] * len(shapes)

    return measure
