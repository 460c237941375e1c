"""Detects a frozen or unreachable peer by its silence. Both ends of a connection ping and track the other."""

import time

PING_INTERVAL_S = 0.1
JOIN_ALLOWANCE_S = 10.0  # how much longer than the timeout a process may take to start and join
DIED = "died or closed the connection"


class Liveness:
    def __init__(self, timeout_s: float, allowance_s: float = 0.0) -> None:
        """The peer may be silent for `timeout_s`, and for `allowance_s` longer before it is first heard."""
        self._timeout_s = timeout_s
        self._heard_s = time.monotonic() + allowance_s
        self.was_heard = False

    def hear(self) -> None:
        self._heard_s, self.was_heard = time.monotonic(), True

    def silent_s(self) -> float:
        return time.monotonic() - self._heard_s

    def silence(self) -> str | None:
        """Returns None within the timeout, and after it an error text that is to follow the peer's name."""
        if self.silent_s() > self._timeout_s:
            return f"was silent for {self._timeout_s:g} s, so frozen or cut off"
        return None
