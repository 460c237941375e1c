"""Runs a function in the background, or in several threads at once."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Calls `work` in a daemon thread. Unlike an executor's thread, it lets the process exit if `work` hangs."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def run_concurrently(
    work: Callable[[int], T],
    count: int,
    when_started: Callable[[], None] = lambda: None,
    on_error: Callable[[], None] = lambda: None,
) -> list[T]:
    """Calls `work(0)` in this thread and `work(1)` to `work(count - 1)` in new ones, and returns their results.

    If any call fails, the first error is raised once all of them have ended.
    """
    outcomes: list[Any] = [None] * count
    errors: list[BaseException] = []

    def run(index: int) -> None:
        try:
            outcomes[index] = work(index)
        except BaseException as error:
            errors.append(error)
            on_error()

    # Daemon threads, so that a backend that blocks for ever cannot keep the process alive.
    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(1, count)]
    for thread in threads:
        thread.start()
    when_started()
    run(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return outcomes
