"""Ctrl-C and SIGTERM as a flag to poll, so that they never land in the middle of a clean-up."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_requested = False


def _note(*_: object) -> None:
    global _requested
    _requested = True


def hold() -> None:
    """From now on a signal only makes `pending` true."""
    for number in _SIGNALS:
        signal.signal(number, _note)


def release() -> None:
    """From now on a signal raises KeyboardInterrupt, as does one that arrived while they were held."""
    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)
    if take():
        raise KeyboardInterrupt


def reset() -> None:
    """For a forked child: a signal ends it, and one that its parent has noted is forgotten."""
    for number in _SIGNALS:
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
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    hold()
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if handlers[signal.SIGINT] is not _note and take():  # it came too late for the block to see
            raise KeyboardInterrupt
