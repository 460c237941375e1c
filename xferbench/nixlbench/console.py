"""What a process prints: nixlbench's lines on stdout, and all that xferbench adds on stderr."""

import contextlib

import click

from xferbench.nixlbench.arguments import with_underscores
from xferbench.present.text import printable

INTERRUPTED = "interrupted"
"""The failure of a process that got SIGINT or SIGTERM."""


class Console:
    def __init__(self) -> None:
        self.failure: str | None = None  # why lines were lost
        self._noted: set[str] = set()

    def print(self, *lines: str) -> None:
        """The run goes on without stdout: other processes depend on this one."""
        try:
            click.echo("".join(f"{line}\n" for line in lines), nl=False)
        except BrokenPipeError:  # a reader that left, like `head`, has all it wants
            pass
        except OSError as error:
            self.failure = f"cannot write to standard output: {error.strerror}"

    def note(self, message: str) -> None:
        """Each message is shown once."""
        if message not in self._noted:
            self._noted.add(message)
            with contextlib.suppress(OSError):
                click.echo(printable(with_underscores(message)), err=True)

    def warn(self, message: str) -> None:
        self.note(f"warning: {message}")
