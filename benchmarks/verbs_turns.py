"""The part of verbs_perftest.py that runs in the guest. It prints the figures of each turn as a line of JSON.

Both contenders move the same messages on one QP, in one buffer, with no warm-up. Neither runs during the other's turn.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

from xferbench.measure.initiator import run_sweep
from xferbench.results.kinds import Invocation
from xferbench.sweep.options import Sweep
from xferbench.units import KIB, MIB

MESSAGES_BY_SIZE, DEPTH = {4 * KIB: 1600, 64 * KIB: 320, MIB: 32}, 16
_PERFTEST_LISTENS = re.compile(r":4853 \S+ 0A")  # on port 18515, as /proc/net/tcp shows it
_RETRIES = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/completer_retry_err")

Figures = dict[str, float]  # MB/s or microseconds, by perftest's program


def ours(op: str, size_bytes: int) -> Figures:
    path = {"backend": "verbs", "device_list": "rxe0", "target_device_list": "rxe1", "num_qps": 1, "traffic_class": 0}
    load = {"op_type": op, "block_size": size_bytes, "cache": "hot", "pipeline_depth": DEPTH}
    sweep = Sweep(**path, **load, num_iter=MESSAGES_BY_SIZE[size_bytes], warmup_iter=0, no_ceiling=True, timeout=120)
    result = run_sweep(sweep, Invocation(may_fork=True))  # a new process would take seconds to start here
    assert result.status == "ok", result.error
    (point,) = result.points
    latency = {"ib_read_lat": point.latency_us.p50} if op == "read" else {}
    return {f"ib_{op}_bw": 1000 * point.bandwidth_gb_s} | latency


def theirs(op: str, size_bytes: int) -> Figures:
    # The columns are the mean bandwidth in MiB/s, and the median latency.
    figures = {f"ib_{op}_bw": _perftest(f"ib_{op}_bw -t {DEPTH} --noPeak", size_bytes, column=3) * MIB / 1e6}
    return figures | ({"ib_read_lat": _perftest("ib_read_lat", size_bytes, column=4)} if op == "read" else {})


def _perftest(program: str, size_bytes: int, column: int) -> float:
    command = f"{program} -F -x 1 -s {size_bytes} -n {MESSAGES_BY_SIZE[size_bytes]} -d".split()
    with subprocess.Popen([*command, "rxe1"], stdout=subprocess.DEVNULL) as server:
        while server.poll() is None and not _PERFTEST_LISTENS.search(Path("/proc/net/tcp").read_text()):
            time.sleep(0.02)
        report = subprocess.run([*command, "rxe0", "127.0.0.1"], stdout=subprocess.PIPE, text=True).stdout
        server.kill()  # it would wait for ever for a client that failed
    (row,) = re.findall(rf"^ *{size_bytes}\s+\d+\s.*", report, re.MULTILINE)
    return float(row.split()[column])


def main(rounds: int) -> None:
    for number in range(rounds):
        for size_bytes in MESSAGES_BY_SIZE:
            for op in ("write", "read"):
                for contender in (theirs, ours) if number % 2 else (ours, theirs):
                    before = int(_RETRIES.read_text())
                    turn = {"by": contender.__name__, "size_bytes": size_bytes, "figures": contender(op, size_bytes)}
                    print(json.dumps(turn | {"retries": int(_RETRIES.read_text()) - before}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
