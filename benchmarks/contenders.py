"""xferbench and its peers, each as a function that takes a shape and measures it in turns."""

import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.shapes import SECONDS_PER_TURN, Contender, Figures, Shape, Turns
from xferbench.backends.support import nixl_library
from xferbench.backends.support.file_region import STRIPE_BYTES
from xferbench.system.limits import read_counters
from xferbench.units import MIB

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build/benchmarks"
SHARED_FILE = BUILD / "shared-file"
IPERF3_SECONDS = 1  # it takes whole seconds
_LIMIT_S = 300


def _output(*command: object, **variables: str) -> str:
    words = list(map(str, command))
    ran = subprocess.run(words, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=_LIMIT_S)
    if ran.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{ran.stdout}{ran.stderr}")
    return ran.stdout


def _afresh(measure: Callable[[Shape], Figures]) -> Contender:
    """Makes a contender of a program that has to be started for each turn."""

    def take_turns(shape: Shape) -> Turns:
        while True:
            yield measure(shape)

    return take_turns


def _kept_open(*command: object, **variables: str) -> Turns:
    """Runs a program that prints a turn's figures as JSON, and takes another turn for each line that it reads.

    Its processes are stopped between its turns, so that their idle threads cannot disturb another contender.
    """
    words = list(map(str, command))
    with subprocess.Popen(
        words, cwd=ROOT, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        assert process.stdin and process.stdout
        family: list[int] = []
        while select.select([process.stdout], [], [], _LIMIT_S)[0] and (line := process.stdout.readline()):
            family = family or _family_of(process.pid)
            try:
                _signal_all(family, signal.SIGSTOP)
                yield json.loads(line)
            finally:
                _signal_all(family, signal.SIGCONT)
            time.sleep(0.005)  # xferbench measures a point twice if it hears of the suspension only after the start
            process.stdin.write(b"\n")
        process.kill()
    raise RuntimeError(f"{' '.join(words)} gave no figures")


def _signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):  # the others must get the signal all the same
            os.kill(pid, number)


def _family_of(pid: int) -> list[int]:
    """Returns the process and all its descendants."""
    children = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True).stdout.split()
    return [pid, *(descendant for child in children for descendant in _family_of(int(child)))]


def two_cpus() -> tuple[int, int]:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    return first, second


def timing_cpu() -> int:
    """For both contenders, where one thread does the work: two cores of a virtual machine can differ by half."""
    return two_cpus()[1]


@functools.cache
def ours(backend: str, **options: object) -> Contender:
    """Every figure comes from a verified point."""

    def take_turns(shape: Shape) -> Turns:
        settings = {
            "backend": backend, "block_size": shape.block_bytes, "batch_size": shape.batch, "cache": shape.cache,
            "layout": shape.layout, "initiator_seg_type": shape.source, "target_seg_type": shape.destination,
            "total_buffer_size": shape.pool_bytes, "measure_time": SECONDS_PER_TURN, "op_type": "write",
            "no_ceiling": True,
        }  # fmt: skip
        return _python_program("xferbench_turns", settings | options)

    return take_turns


def _python_program(module: str, argument: object) -> Turns:
    command = (sys.executable, "-m", f"benchmarks.peers.{module}", json.dumps(argument))
    return _kept_open(*command, OPENBLAS_NUM_THREADS="1")


@functools.cache
def _built(source: str, *compiler: str) -> Path:
    BUILD.mkdir(parents=True, exist_ok=True)
    program = BUILD / Path(source).stem
    _output(*compiler, "-o", program, ROOT / "benchmarks/peers" / source)
    return program


def copy_loop(shape: Shape) -> Turns:
    program = _built("copy_loop.c", "cc", "-O3", "-march=native", "-Wall", "-Werror")
    return _kept_open("taskset", "--cpu-list", timing_cpu(), program, SECONDS_PER_TURN, shape.block_bytes, shape.slots)


@_afresh
def driver_copies(shape: Shape) -> Figures:
    words = (shape.block_bytes, shape.slots, shape.source, shape.destination)
    line = _output(_built("driver_copies.cu", "nvcc", "-O2"), SECONDS_PER_TURN, *words)
    copy, graph, empty_us = map(float, line.split())
    return {"gb_s": max(copy, graph), "memcpy_gb_s": copy, "empty_us": empty_us}


@functools.cache
def nixl(mode: str = "plain", **variables: str) -> Contender:
    def take_turns(shape: Shape) -> Turns:
        library = nixl_library.find_library()
        linking = ("-Wl,--no-as-needed,--allow-shlib-undefined", str(library), f"-Wl,-rpath,{library.parent}", "-ldl")
        program = _built("nixl_loop.c", "cc", "-O3", "-Wall", "-Werror", *linking)
        words = (shape.source, mode, SECONDS_PER_TURN, timing_cpu(), shape.block_bytes, shape.batch, shape.slots)
        settings = {"UCX_NET_DEVICES": "lo", "UCX_LOG_FILE": "stderr", **nixl_library.AWS_VARIABLES, **variables}
        return _kept_open(program, *words, **settings)

    return take_turns


nixl_at_its_best = (nixl(), nixl(NIXL_UCX_SGL_ENABLE="1"))
"""With and without handing UCX a whole batch at once. A contest takes the better."""

plain_torch = functools.partial(_python_program, "torch_loop")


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
                _output(*client, "--length", shape.block_bytes, "--time", IPERF3_SECONDS, "--json", *flags)
            )
        return {"gb_s": report["end"]["sum_received"]["bits_per_second"] / 8e9}

    return _afresh(measure)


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

    return _afresh(measure)


@functools.cache
def fio(
    engine: str, depth: int, operation: str, direct: bool, file_bytes: int, seconds: float, *flags: str
) -> Contender:
    """Uses the same part of `SHARED_FILE` as ours. Its buffers take `depth` blocks, whatever `file_bytes` is."""

    def measure(shape: Shape) -> Figures:
        options = {
            "name": "peer", "filename": SHARED_FILE, "size": file_bytes, "bs": shape.block_bytes, "rw": operation,
            "ioengine": engine, "iodepth": depth, "direct": int(direct), "overwrite": 1, "invalidate": int(direct),
            "time_based": 1, "runtime": f"{seconds * 1000:.0f}ms", "ramp_time": "50ms",
            "pre_read": int(not direct), "gtod_reduce": 1, "scramble_buffers": 0, "cpus_allowed": timing_cpu(),
            "offset": STRIPE_BYTES, "mem": "malloc", "iomem_align": 2 * MIB, "output-format": "json",
        }  # fmt: skip
        # Huge pages, as ours has: with small ones a direct request splits into many segments.
        words = (f"--{name}={value}" for name, value in options.items())
        report = _output("fio", *words, *flags, GLIBC_TUNABLES="glibc.malloc.hugetlb=1")
        return {"gb_s": json.loads(report[report.index("{") :])["jobs"][0][operation]["bw_bytes"] / 1e9}

    return _afresh(measure)


@contextlib.contextmanager
def shared_file(size_bytes: int) -> Iterator[None]:
    """Provides the one file that fio and xferbench both use, as the place of a file on its device affects its speed."""
    try:
        with SHARED_FILE.open("wb", buffering=0) as file:
            file.writelines([os.urandom(2 * MIB)] * ((size_bytes + 2 * STRIPE_BYTES) // (2 * MIB)))
            os.fdatasync(file.fileno())
        yield
    finally:
        SHARED_FILE.unlink(missing_ok=True)


@functools.cache
def command(arguments: str) -> Contender:
    """Times a whole `xferbench run`, as its user waits for it. Shapes mean nothing here."""

    def measure(shape: Shape) -> Figures:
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
        return {"first_row_s": first_row_s, "seconds": seconds, "peak_mib": peak_kib / 1024}

    return _afresh(measure)
