"""A command's --help: its options in titled groups, and its examples."""

from collections.abc import Mapping
from typing import Any

import click

from xferbench.settings import COMMON

OUTPUT, OTHER_BACKENDS, GENERAL = "Output", "Other backends", "General"
_PLACES = {COMMON: -1, OTHER_BACKENDS: 1, OUTPUT: 2, GENERAL: 3}  # the rest stand between, as they are declared
_FLAG_COLUMNS = 34


class GroupedOption(click.Option):
    def __init__(self, *arguments: Any, group: str, rank: int = 0, **attributes: Any) -> None:
        """Within its group, a lower `rank` stands higher."""
        super().__init__(*arguments, **attributes)
        self.group, self.rank = group, rank


class GroupingCommand(click.Command):
    """An option that names no group is a common one."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[int, tuple[str, str]]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = getattr(parameter, "group", COMMON if parameter in self.params else GENERAL)
                groups.setdefault(title, []).append((getattr(parameter, "rank", 0), record))
        for title in sorted(groups, key=lambda title: _PLACES.get(title, 0)):
            records = [record for _, record in sorted(groups[title], key=lambda each: each[0])]
            with formatter.section(title):
                formatter.write_dl([(flags.ljust(_FLAG_COLUMNS), text) for flags, text in records], _FLAG_COLUMNS)


def example_lines(command: str, examples: Mapping[str, str]) -> list[str]:
    """`examples` gives each one's arguments by what it does."""
    prefix = f"xferbench {command}".rstrip()
    return [line for does, words in examples.items() for line in (f"  # {does}", f"  {prefix} {words}".rstrip())]


def epilog(command: str, examples: Mapping[str, str]) -> str | None:
    # click does not wrap a paragraph that begins with a backspace.
    return "\n".join(["\b", "Examples:", *example_lines(command, examples)]) if examples else None
