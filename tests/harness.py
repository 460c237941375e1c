"""Runs the real command in child processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

COMMAND = (sys.executable, "-P", "-m", "xferbench")
SMALL = ("--total-buffer-size", "4M", "--measure-time", "4ms")
"""Options that keep a run short."""


def words(arguments):
    """Strings are split at spaces; other things, such as paths, are not."""
    return [word for each in arguments for word in (each.split() if isinstance(each, str) else [str(each)])]


def environment(extra=None):
    return {name: value for name, value in os.environ.items() if name != "XFERBENCH_TOKEN"} | (extra or {})


def wait_until(condition, what, limit_s=30):
    deadline_s = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def processes_marked(mark):
    """Live processes that inherited XFERBENCH_TEST_MARK=mark."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"XFERBENCH_TEST_MARK={mark}\0".encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    output: Path

    @property
    def result(self):
        return json.loads(self.output.read_text())

    @property
    def points(self):
        return self.result["points"]

    @property
    def error(self):
        """The one error line."""
        assert "Traceback" not in self.stderr, self.stderr
        (line,) = [line for line in self.stderr.splitlines() if line.lower().startswith("error:")]
        return line

    def verified_points(self):
        """All points, having checked that the run passed and that each was measured and verified."""
        assert self.status == 0, self.stderr
        assert self.points
        for point in self.points:
            assert (point["status"], point["verified"]) == ("ok", True), point["reason"]
        return self.points


class Running:
    def __init__(self, command, folder, name, output, env):
        self.output = output
        self._stdout, self._stderr = folder / f"{name}.out", folder / f"{name}.err"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )

    @property
    def stderr(self):
        return self._stderr.read_text()

    def wait_for_stderr(self, pattern, limit_s=30):
        return wait_until(lambda: re.search(pattern, self.stderr), f"{pattern!r} in {self._stderr}", limit_s)

    def finish(self, limit_s=110):
        return Outcome(self.process.wait(limit_s), self._stdout.read_text(), self.stderr, self.output)


class Cli:
    """`cli("run --block-size 4K")` runs to the end; `cli.start(...)` does not wait. Measuring commands get an -o."""

    MEASURING = ("run", "initiator", "kv", "matrix", "alltoall", "gemm-scatter")

    def __init__(self, folder):
        self.folder = folder
        self.mark = os.urandom(8).hex()
        self._started = []

    def start(self, *arguments, env=None, prefix=(), program=COMMAND):
        name, given = f"command{len(self._started)}", words(arguments)
        output = self.folder / f"{name}.json"
        if "-o" in given:
            output = self.folder / given[given.index("-o") + 1]
        elif given and given[0] in self.MEASURING:
            given += ["-o", str(output)]
        variables = environment({"XFERBENCH_TEST_MARK": self.mark} | (env or {}))
        self._started.append(Running([*prefix, *program, *given], self.folder, name, output, variables))
        return self._started[-1]

    def __call__(self, *arguments, **options):
        return self.start(*arguments, **options).finish()

    def target(self, *arguments, listen="127.0.0.1:0", **options):
        """A listening target, with its `address`."""
        running = self.start("target --listen", listen, *arguments, **options)
        running.address = running.wait_for_stderr(r"listening on (\S+),")[1]
        return running

    def survivors(self):
        return processes_marked(self.mark)

    def close(self):
        for pid in self.survivors():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for running in self._started:
            running.process.kill()
            running.process.wait()
