"""Click options that several commands share, and those made from a Settings class."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from xferbench import settings
from xferbench.control.secret import TOKEN_VARIABLE
from xferbench.errors import UsageError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# Not checked here: the code that opens a file says what is wrong with it.
PATH = click.Path(path_type=Path, readable=False)

token_file_option = click.option(
    "--token-file", metavar="FILE", help=f"File that holds the shared secret. Default: ${TOKEN_VARIABLE}."
)


def target_option(help_text: str, default: str | None = None) -> Decorator:
    def only_one(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> str | None:
        if len(given) > 1:
            raise UsageError(f"--target is given {len(given)} times ({', '.join(given)}), but a run has one target")
        return given[0] if given else default

    return click.option("--target", metavar="HOST:PORT", multiple=True, callback=only_one, help=help_text)


def format_option(formats: Collection[str]) -> Decorator:
    """The command gets `data_format`."""
    choice, help_text = click.Choice(list(formats), case_sensitive=False), "What to print on standard output."
    return click.option("--format", "data_format", type=choice, default="table", show_default=True, help=help_text)


def settings_options(kind: type[settings.Settings], keyword: str, omit: Collection[str] = ()) -> Decorator:
    """Adds an option for each field of `kind`, and --config. The command gets one instance, as `keyword`."""
    fields = [field for field in dataclasses.fields(kind) if field.name not in omit]
    # A class's own options come first in the help, ahead of those it inherits.
    declared = [name for each in kind.__mro__ for name in inspect.get_annotations(each)]
    fields.sort(key=lambda field: declared.index(field.name))

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def gather(config: str | None, **keywords: Any) -> Any:
            values = settings.read_config(config, (field.name for field in fields)) if config else {}
            given = {field.name: keywords.pop(field.name) for field in fields}
            values |= {name: value for name, value in given.items() if value not in (None, (), False)}
            return command(**{keyword: kind(**values)}, **keywords)

        config_help = "Read these options from a TOML file. The command line wins."
        options = [*map(_option, fields), click.option("--config", metavar="FILE.toml", help=config_help)]
        return functools.reduce(lambda function, option: option(function), reversed(options), gather)

    return decorate


def _option(field: "dataclasses.Field[Any]") -> Any:
    parse, name = field.metadata["parse"], settings.option_name(field.name)
    if parse is settings.flag:
        return click.option(name, is_flag=True, help=field.metadata["help"])
    multiple = parse is settings.key_values
    return click.option(name, metavar=field.metadata["metavar"], multiple=multiple, help=field.metadata["help"])
