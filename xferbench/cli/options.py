"""Click options that several commands share, and those made from a Settings class."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import click

from xferbench import backends, files, settings, tracebacks
from xferbench.cli.help import GENERAL, OTHER_BACKENDS, GroupedOption, GroupingCommand
from xferbench.control.secret import TOKEN_VARIABLE
from xferbench.errors import UsageError
from xferbench.settings import Settings

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# click does not check these paths, because the code that opens a file gives a better error.
PATH = click.Path(path_type=Path, readable=False)
_PATH_TEXT = click.Path(readable=False)  # stays a string, but the shell completes it as a path
_NOT_GIVEN = (None, (), False)
_CONFIG_PATH = "xferbench.config_path"  # the key under which click's `Context.meta` holds the --config path

token_file_option = click.option(
    "--token-file", type=_PATH_TEXT, metavar="FILE", cls=GroupedOption, group=GENERAL,
    help=f"File that holds the shared secret. Default: ${TOKEN_VARIABLE}.",
)  # fmt: skip


def target_option(help_text: str, default: str | None = None) -> Decorator:
    def only_one(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> str | None:
        if len(given) > 1:
            raise UsageError(f"--target is given {len(given)} times ({', '.join(given)}), but a run has one target")
        return given[0] if given else default

    return click.option("--target", metavar="HOST:PORT", multiple=True, callback=only_one, help=help_text)


def format_option(formats: Collection[str], **attributes: Any) -> Decorator:
    """Returns the --format option, whose value the command receives as `data_format`."""
    choice, help_text = click.Choice(list(formats), case_sensitive=False), "What to print on standard output."
    return click.option(
        "--format", "data_format", type=choice, default="table", show_default=True, help=help_text, **attributes
    )


class SettingsCommand(GroupingCommand):
    """A command with --config, --verbose, and an option for each field of `settings_class` but those to `omit`.

    Its function gets the settings as one argument, `options`.
    """

    def __init__(
        self, *arguments: Any, settings_class: type[Settings], omit: Collection[str] = (), **more: Any
    ) -> None:
        super().__init__(*arguments, **more)
        self.settings_class, self._omit = settings_class, omit
        common = settings_class.common_options
        for field in settings_class.fields():
            if field.name not in omit:
                order = common.index(field.name) - len(common) if field.name in common else 0
                self.params.append(_option(field, settings_class.group_of(field.name), order))
        self.params += [
            GroupedOption(["--config", "options"], type=_PATH_TEXT, metavar="FILE.toml", is_eager=True, group=GENERAL,
                          callback=self._read_config, help="Read options from TOML. The command line wins."),
            GroupedOption(["--verbose"], is_flag=True, expose_value=False, group=GENERAL,
                          callback=_enable_verbose, help="Show the traceback behind an error."),
        ]  # fmt: skip

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Adds the backends' own options only for --help or an unknown flag, as loading them is slow."""
        known = {flag for parameter in self.params for flag in parameter.opts}
        flags = {settings.word(arg.partition("=")[0]) for arg in args if arg.startswith("--") or arg == "-h"}
        if flags - known or ctx.resilient_parsing:  # the shell completes their flags too
            for flag, value in itertools.pairwise(part for arg in args for part in arg.split("=", 1)):
                if flag == "--backend":  # report a backend that fails to load, rather than its flag as unknown
                    for name in map(settings.word, value.split(",")):
                        backends.BACKENDS.get(name)
            for field in self._backend_fields():
                if settings.option_name(field.name) not in known:
                    self.params.append(_option(field, field.metadata["group"] or OTHER_BACKENDS))
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.params["options"] = self.settings_class(**ctx.params["options"])
        return super().invoke(ctx)

    def _backend_fields(self) -> list["dataclasses.Field[Any]"]:
        others = (*self.settings_class.__dataclass_fields__, *self._omit)
        return [field for field in self.settings_class.accepting().fields() if field.name not in others]

    def _read_config(self, context: click.Context, option: click.Parameter, path: str | None) -> dict[str, Any]:
        """Returns the file's values for the settings. Other keys, such as `output`, become click defaults."""
        if not path:
            return {}
        context.meta[_CONFIG_PATH] = path
        names = [name for name in self.settings_class.__dataclass_fields__ if name not in self._omit]
        others = {
            spelling[2:].replace("-", "_"): parameter
            for parameter in self.params
            for spelling in parameter.opts
            if spelling.startswith("--") and parameter.callback is not _add_setting and parameter is not option
        }
        values = settings.read_config(path, [*names, *others], lambda: [field.name for field in self._backend_fields()])
        context.default_map = defaults = {}
        for key in others.keys() & values.keys():
            if isinstance(value := values.pop(key), dict):
                raise UsageError(f"config file {path}: {key} takes a value, not a table")
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            defaults[str(others[key].name)] = [text] if others[key].multiple else text
        return values


def _option(field: "dataclasses.Field[Any]", group: str, order: int = 0) -> GroupedOption:
    parse, metavar = field.metadata["parse"], field.metadata["metavar"]
    return GroupedOption(
        [settings.option_name(field.name)],
        is_flag=True if parse is settings.flag else None,  # False would make the value optional
        multiple=parse is settings.key_values or field.metadata["repeatable"],
        type=_PATH_TEXT if metavar.startswith(("FILE", "FOLDER", "MODEL")) else None,
        metavar=metavar,
        help=field.metadata["help"],
        group=group,
        order=order,
        expose_value=False,
        callback=_add_setting,
    )


def _add_setting(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value not in _NOT_GIVEN:
        context.params["options"][option.name] = value  # --config is eager, so the file's values are there already


def _enable_verbose(_context: click.Context, _option: click.Parameter, wanted: bool) -> None:
    if wanted:
        tracebacks.enable()


def check_outputs(options: Settings, token_file: str | None, outputs: Mapping[str, Path | None]) -> None:
    """Raises UsageError if an output is a file that the current command reads. `outputs` maps flags to paths."""
    inputs = [click.get_current_context().meta.get(_CONFIG_PATH), token_file, *options.input_paths()]
    for flag, path in outputs.items():
        if path is not None:
            files.check_distinct(path, inputs, f"{flag} would overwrite the input")
