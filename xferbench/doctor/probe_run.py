"""Runs one tiny verified sweep in a child process, so that a crash or a hang ends only that process."""

import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from xferbench.control import children
from xferbench.control.children import Child, Pipe
from xferbench.errors import XferbenchError
from xferbench.results import store
from xferbench.results.model import Result, SweepPoint

_TINY: dict[str, Any] = {
    "block_size": "64K",
    "batch_size": 2,
    "total_buffer_size": "1M",
    "cache": "hot",
    "warmup_iter": 1,
    "num_iter": 4,
    "no_ceiling": True,
}
_WATCH_INTERVAL_S = 0.02
LIMIT_IN_TIMEOUTS = 6  # A probe may last this many timeouts, since loading a library can be slow.


def run_probe(
    sweep: dict[str, Any], timeout_s: float, target: str | None, token: str | None, stop: threading.Event
) -> tuple[Result[SweepPoint] | None, str | None]:
    """Returns the result so far, and a description of the crash or hang if the process did not end normally.

    `sweep` holds keyword arguments for `Sweep`.
    """
    limit_s = LIMIT_IN_TIMEOUTS * timeout_s
    with tempfile.TemporaryDirectory(prefix="xferbench-") as folder, tempfile.TemporaryFile() as log:
        output = Path(folder, "result.json")
        process = Child(__name__, stdout=log, stderr=subprocess.STDOUT)
        process.pipe.send((_TINY | sweep | {"timeout": timeout_s}, target, token, output))
        deadline_s = time.monotonic() + limit_s
        while process.poll() is None and time.monotonic() < deadline_s and not stop.wait(_WATCH_INTERVAL_S):
            pass
        status = process.poll()
        process.end()
        result = store.load(output) if output.exists() else None
        if result is not None and result.status != "running":
            return result, None
        if status is None:
            return result, f"it hung: no end within {limit_s:g} s"
        log.seek(0)
        last_line = "".join(log.read().decode(errors="replace").strip().splitlines()[-1:])
        crash = f"the process {children.describe_exit(status)}" + (last_line and f": {last_line}")
        return result, last_line if status == XferbenchError.exit_status and last_line else crash


def main(parent: Pipe) -> int:
    from xferbench.api.run import run
    from xferbench.sweep.options import Sweep

    children.die_with_parent()
    sweep, target, token, output = parent.receive(tuple)
    try:
        run(Sweep(**sweep), target=target, token=token, output=output)
    except XferbenchError as error:
        print(error, file=sys.stderr, flush=True)
        return XferbenchError.exit_status
    return 0
