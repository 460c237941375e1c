"""Ctrl-C, SIGTERM and SIGHUP as a flag to poll, so that they never land in the middle of a clean-up; and Ctrl-Z."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

EXIT_STATUS = 128 + signal.SIGINT
SUSPENSION_WARNING = "the run was suspended (Ctrl-Z or SIGSTOP), which lowers a figure that was being timed just then"
_AFTERMATH_S = 5.0  # how long after a suspension a failure is put down to it

_requested = False
_resumed_s = float("-inf")


def _signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]


def _note(*_: object) -> None:
    global _requested
    _requested = True


def _note_resumption(*_: object) -> None:
    global _resumed_s
    _resumed_s = time.monotonic()


def resumed_since(moment_s: float) -> bool:
    return _resumed_s > moment_s


def explain(cause: str) -> str:
    """The others take a suspended process for frozen and leave, which it would blame on them."""
    if not resumed_since(time.monotonic() - _AFTERMATH_S) or "was suspended" in cause:
        return cause
    return f"this process was suspended (Ctrl-Z or SIGSTOP), and a run waits no longer than --timeout: {cause}"


def hold() -> None:
    """From now on a signal only makes `pending` true."""
    for number in _signals():
        signal.signal(number, _note)
    signal.signal(signal.SIGCONT, _note_resumption)


def release() -> None:
    """From now on a signal raises KeyboardInterrupt, as does one that arrived while they were held."""
    for number in _signals():
        signal.signal(number, signal.default_int_handler)
    if take():
        raise KeyboardInterrupt


def reset() -> None:
    """For a forked child: a signal ends it, and one that its parent has noted is forgotten."""
    for number in _signals():
        signal.signal(number, signal.SIG_DFL)
    take()


def pending() -> bool:
    return _requested


def take() -> bool:
    """Whether a signal is pending; clears it."""
    global _requested
    was_requested, _requested = _requested, False
    return was_requested


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Hold signals inside the block. Only the main thread receives them, so elsewhere this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in (*_signals(), signal.SIGCONT)}
    hold()
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if handlers[signal.SIGINT] is not _note and take():  # it came too late for the block to see
            raise KeyboardInterrupt
