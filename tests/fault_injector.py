"""Runs `xferbench ARGUMENTS...`, and runs a shell command as the initiator enters a phase of its second point.

Usage: fault_injector.py PHASE COMMAND ARGUMENTS...; in COMMAND, $PPID is the initiator.
"""

import subprocess
import sys
import threading
import time
from pathlib import Path

from xferbench.__main__ import main
from xferbench.roles.watchdog import Watchdog

SET_UP_PHASES = ("greeting the target", "loading the backend", "allocating", "connecting")
POINT_PHASES = (
    "filling the source", "preparing", "warming up", "poisoning the destination", "bandwidth pass", "verifying",
    "latency pass", "measuring the ceiling",
)  # fmt: skip


def inject_at(wanted_phase, command):
    enter, once = Watchdog.enter, threading.Lock()

    def strike():
        Path("struck").write_text(str(time.monotonic()))
        subprocess.run(command, shell=True, check=False)

    def enter_and_strike(self, phase, allowance_s=0.0):
        enter(self, phase, allowance_s)
        is_due = phase == wanted_phase and (phase in SET_UP_PHASES or "8 KiB" in self.subject)
        if is_due and once.acquire(blocking=False):
            if phase == "bandwidth pass":  # with transfers in flight
                threading.Timer(0.005, strike).start()
            else:
                strike()

    Watchdog.enter = enter_and_strike


if __name__ == "__main__":
    inject_at(sys.argv.pop(1), sys.argv.pop(1))
    main()
