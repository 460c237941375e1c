"""Turns Ctrl-C, SIGTERM and SIGHUP into a flag to poll, so that they never break a clean-up, and detects Ctrl-Z."""

import collections
import contextlib
import signal
import threading
import time
from collections.abc import Iterator

EXIT_STATUS = 128 + signal.SIGINT
SUSPENSION_WARNING = "the run was suspended (Ctrl-Z or SIGSTOP), which lowers a figure that was being timed just then"
_BLAME_SUSPENSION_S = 5.0  # how long after a suspension a failure is put down to it
# `timeout`, Slurm and systemd send SIGCONT right before or after SIGTERM, in case the process is stopped.
_SENT_TOGETHER_S = 0.5

_requested = False
_explained_s = 0.0  # when `explain` last added its note
_received_s: dict[int, float] = {}  # when each held signal last came
_resumptions_s: collections.deque[float] = collections.deque(maxlen=16)


def _signals() -> list[signal.Signals]:
    """Returns the signals that end a run. SIGTERM and SIGHUP stay ignored if they were, as under nohup."""
    heeded = (number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN)
    return [signal.SIGINT, *heeded]


def _record_signal(number: int, _: object) -> None:
    global _requested
    _requested, _received_s[number] = True, time.monotonic()


def _record_resumption(*_: object) -> None:
    _resumptions_s.append(time.monotonic())


def resumed_since(moment_s: float) -> bool:
    """Returns whether a SIGCONT has come since then, other than along with a signal that ends the run."""
    endings_s = list(_received_s.values())
    return any(
        resumed_s > moment_s and all(abs(resumed_s - ending_s) > _SENT_TOGETHER_S for ending_s in endings_s)
        for resumed_s in list(_resumptions_s)
    )


def explain(cause: str) -> str:
    """Returns the error text, led by a note if this process was just suspended, as that makes its peers leave."""
    global _explained_s
    if not resumed_since(time.monotonic() - _BLAME_SUSPENSION_S):
        return cause
    _explained_s = time.monotonic()
    return f"this process was suspended (Ctrl-Z or SIGSTOP), and a run waits no longer than --timeout: {cause}"


def was_explained() -> bool:
    """Returns whether `explain` has put its note on some error since this process last resumed."""
    return bool(_resumptions_s) and _explained_s > _resumptions_s[-1]


def hold() -> None:
    """Installs handlers under which Ctrl-C, SIGTERM and SIGHUP only make `pending` return True."""
    for number in _signals():
        signal.signal(number, _record_signal)
    watch_for_resumption()


def watch_for_resumption() -> None:
    """Installs the handler that `resumed_since` needs."""
    signal.signal(signal.SIGCONT, _record_resumption)


def release() -> None:
    """Makes those signals that `hold` defers raise KeyboardInterrupt, and raises it now if one is pending."""
    for number in _signals():
        signal.signal(number, signal.default_int_handler)
    if take():
        raise KeyboardInterrupt


def reset() -> None:
    """Restores the signals' default actions in a forked child, and forgets a signal pending in its parent."""
    for number in _signals():
        signal.signal(number, signal.SIG_DFL)
    take()


def pending() -> bool:
    return _requested


def take() -> bool:
    """Returns whether a signal is pending. Only the main thread clears it, so that every other thread sees it."""
    global _requested
    if threading.current_thread() is not threading.main_thread():
        return _requested
    was_requested, _requested = _requested, False
    return was_requested


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Holds signals inside the block, and then passes them on to the program's own handler or the default action.

    Only the main thread receives signals, so elsewhere this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in (*_signals(), signal.SIGCONT)}
    held_from_s = time.monotonic()
    hold()
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if handlers[signal.SIGINT] is not _record_signal:  # this is the outermost block
            is_unseen = take()
            for number, handler in handlers.items():
                # A block that has seen Ctrl-C reports it in its own way.
                if _received_s.get(number, 0.0) > held_from_s and handler is not signal.default_int_handler:
                    signal.raise_signal(number)
            if is_unseen:
                raise KeyboardInterrupt
