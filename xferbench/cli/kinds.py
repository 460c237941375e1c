"""Builds the commands that measure, each from its Kind."""

import contextlib
import dataclasses
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import click

from xferbench import files
from xferbench.cli.help import epilog
from xferbench.cli.options import Decorator, SettingsCommand, check_outputs, target_option, token_file_option
from xferbench.cli.output import Output, output_options, print_text
from xferbench.control.secret import find_token
from xferbench.errors import UsageError
from xferbench.present.console import Console
from xferbench.results.kinds import KINDS, Invocation, Kind
from xferbench.settings import Settings, option_name
from xferbench.system.address import DEFAULT_ADDRESS

_INITIATOR_EXAMPLES = {
    "Sweep against the target on another host": "--target node2:5555 --token-file secret.txt",
    "Measure TCP with four streams": "--target node2:5555 --backend tcp --num-threads 4 --block-size 4M",
}


def command_of(name: str) -> click.Command:
    """Builds the command `name`. `run` and `initiator` are both the sweep; any other is the kind of that name."""
    if name == "run":
        return _command(name, KINDS["sweep"], [])
    if name == "initiator":
        help_text = "Run a sweep against a target. Either side may start first."
        kind = dataclasses.replace(KINDS["sweep"], help=help_text, examples=_INITIATOR_EXAMPLES)
        target = target_option(f"Where it listens. Default: {DEFAULT_ADDRESS}.", DEFAULT_ADDRESS)
    else:
        kind = KINDS[name]
        target = target_option("Where an `xferbench target` listens. Default: start one on this machine.")
    return _command(name, kind, [target, token_file_option] if kind.takes_target else [token_file_option])


def _command(name: str, kind: Kind, peer_options: list[Decorator]) -> click.Command:
    def measure(
        options: Settings,
        output_path: Path | None,
        plot_path: Path | None,
        data_format: str,
        label: str | None,
        target: str | None = None,
        token_file: str | None = None,
        argument: str | None = None,
        plan: bool = False,
    ) -> int:
        if kind.argument and argument is not None:
            if getattr(options, kind.argument) not in (None, argument):
                raise UsageError(f"give {_metavar(kind)} or {option_name(kind.argument)}, not both")
            options = dataclasses.replace(options, **{kind.argument: argument})
        check_outputs(options, token_file, {"-o": output_path, "--plot": plot_path})
        if kind.plan and plan:
            return _show_plan(resolve_name(kind.plan), options, output_path, plot_path, data_format)
        token = None if kind.takes_target and target is None else find_token(token_file)
        with contextlib.closing(Output(output_path, plot_path, data_format, label)) as output:
            invocation = Invocation(
                target=target, token=token, output=output.path, label=output.label, observer=output, may_fork=True
            )
            outcome = resolve_name(kind.run)(options, invocation)
            return outcome if isinstance(outcome, int) else output.conclude(outcome)

    def normalize(token: str) -> str:
        """Accepts a flag in any letter case and with underscores, such as Iris's --BLK_M."""
        return token if kind.short_flags_keep_case and len(token) == 1 else token.lower().replace("_", "-")

    kind_options = [
        click.option(*flags, is_flag=True, hidden=True, expose_value=False) for flags in kind.ignored_switches
    ]
    if kind.argument:
        kind_options.append(click.argument("argument", metavar=f"[{_metavar(kind)}]", required=False))
    if kind.plan:
        kind_options.append(click.option("--plan", is_flag=True, help="Only compute what would be measured."))
    for add_option in reversed([*kind_options, *peer_options, *output_options(resolve_name(kind.view).exports)]):
        add_option(measure)
    command = click.command(
        name,
        cls=SettingsCommand,
        settings_class=kind.options,
        help=kind.help,
        epilog=epilog(name, kind.examples),
        context_settings={"token_normalize_func": normalize},
    )(measure)
    for parameter in command.params:
        parameter.opts = list(kind.spellings.get(parameter.opts[-1], parameter.opts))
    return command


def _metavar(kind: Kind) -> str:
    return str(kind.options.__dataclass_fields__[str(kind.argument)].metadata["metavar"])


def _show_plan(plan: Any, options: Settings, path: Path | None, plot_path: Path | None, data_format: str) -> int:
    text = plan(options, data_format, Console().warn)
    if plot_path is not None:
        raise UsageError("--plan measures nothing, so there is nothing for --plot to draw")
    if path is not None:
        files.check_writable(path)
        files.write_atomically(path, plan(options, "json", lambda _: None).encode())
    print_text(text, "utf-8")
    return 0
