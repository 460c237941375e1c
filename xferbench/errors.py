"""The errors that a user can fix. The command line prints them without a traceback."""

import contextlib
from collections.abc import Iterable, Iterator


class XferbenchError(Exception):
    """The base of all errors that xferbench raises on purpose."""

    exit_status = 1


class UsageError(XferbenchError, ValueError):
    """The options or an input file are wrong."""

    exit_status = 2


class RunError(XferbenchError):
    """A run failed: bad data, a lost peer, a stalled transfer."""


class Inconclusive(XferbenchError):
    """A comparison had too little data to decide, so the outcome is neither a pass nor a failure."""

    exit_status = 3


class PeerLost(RunError):
    """The other side died, froze or was cut off."""


class Unavailable(RunError):
    """This case cannot run here. Its points are skipped, with the cause and the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, XferbenchError) else f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Puts `place`, such as "line 3: ", before the message of a UsageError that the block raises."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}{error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns " (did you mean ...?)" with the known word nearest to `word`, or "" if none is near."""
    import difflib

    spellings = {spelling.lower(): spelling for spelling in known}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=0.5)
    return f" (did you mean {spellings[nearest[0]]!r}?)" if nearest else ""


def unknown_choice(what: str, word: str, known: Iterable[str]) -> UsageError:
    choices = list(known)
    return UsageError(f"unknown {what} {word!r}{suggestion(word, choices)}; choose from {', '.join(choices)}")
