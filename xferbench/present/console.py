"""Writes a command's data to stdout, and its messages and progress bar to stderr."""

import contextlib
import sys

import click

from xferbench.present.text import printable

_ERASE_LINE = "\r\x1b[K"


class Console:
    """Writes to stdout and stderr and never raises, since the result file and other processes depend on this one."""

    def __init__(self) -> None:
        self.failure: str | None = None  # the error message, if a write to stdout failed
        self._noted: set[str] = set()
        self._bar = ""

    def write(self, text: str, encoding: str | None = None) -> None:
        """Writes to stdout, by default in its own encoding."""
        data = text.encode(encoding or getattr(sys.stdout, "encoding", None) or "utf-8", "backslashreplace")
        try:
            if self.failure is None:
                click.echo(data, nl=False)
        except BrokenPipeError:  # a closed pipe, as after `head`, is harmless, but a full disk has lost data
            pass
        except OSError as error:
            self.failure = f"cannot write to standard output: {error.strerror}"

    def print(self, *lines: str) -> None:
        self._replace_bar("")
        self.write("".join(f"{line}\n" for line in lines))
        self._replace_bar(self._bar)

    def note(self, message: str) -> None:
        self._replace_bar(f"{printable(message)}\n{self._bar}")

    def note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            self.note(message)

    def warn(self, message: str) -> None:
        self.note_once(f"warning: {message}")

    def show_bar(self, line: str) -> None:
        """Keeps `line` at the bottom of the terminal, below all that is printed. An empty line removes it."""
        self._replace_bar(line)
        self._bar = line

    def _replace_bar(self, text: str) -> None:
        """Writes to stderr, where the bar is if there is one."""
        with contextlib.suppress(OSError):
            click.echo(_ERASE_LINE + text if self._bar else text, err=True, nl=False)
