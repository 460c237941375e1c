"""Finds the command, and turns its outcome into an exit status."""

import contextlib
import os
import sys
import traceback
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NoReturn

import click

from xferbench import interrupts, tracebacks
from xferbench.cli.help import epilog
from xferbench.errors import XferbenchError, unknown_choice
from xferbench.system import descriptors
from xferbench.wording import printable

_MIN_FREE_DESCRIPTORS = 24

# Each is a function of the same name in the module of that name. It returns its exit status, or None for 0.
_OTHER_COMMANDS = ("target", "nixlbench", "plot", "report", "compare", "doctor")
_EXAMPLES = {
    "See what can run on this machine": "doctor",
    "Test all of its GPUs and NICs": "check",
    "Measure it": "run",
    "List a command's options and examples": "kv --help",
}
_COMPLETION = '\b\nCompletion in bash (for zsh, say zsh_source):\n  eval "$(_XFERBENCH_COMPLETE=bash_source xferbench)"'


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        from xferbench.results.kinds import KINDS

        kinds = [name for name in KINDS.loadable() if name != "sweep"]
        return list(dict.fromkeys(["run", "target", "initiator", *kinds, *_OTHER_COMMANDS]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _OTHER_COMMANDS:
            command: click.Command = resolve_name(f"xferbench.cli.{cmd_name}:{cmd_name}")
            if cmd_name not in ("target", "nixlbench"):  # those two and the kinds deal with held signals themselves
                interrupts.release()
        else:
            from xferbench.cli.kinds import command_of
            from xferbench.results.kinds import KINDS

            if cmd_name not in ("run", "initiator") and (cmd_name == "sweep" or cmd_name not in KINDS):
                if ctx.resilient_parsing:  # tab completion must not print an error
                    return None
                raise unknown_choice("command", cmd_name, self.list_commands(ctx))
            command = command_of(cmd_name)
        command.short_help = (command.help or "").strip().partition("\n")[0]  # click would truncate it
        return command


def _show_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        from xferbench.results.host import describe_build

        build = describe_build()
        click.echo(
            f"xferbench {build.version} ({build.mode} build, commit {build.commit or 'unknown'}, {build.compiler})"
        )
        context.exit()


@click.group(
    cls=_Commands,
    epilog=f"{epilog('', _EXAMPLES)}\n\n{_COMPLETION}",
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda token: token.replace("_", "-"),
    },
)
@click.option("--version", is_flag=True, is_eager=True, expose_value=False, callback=_show_version,
              help="Show the version and the build mode.")  # fmt: skip
def commands() -> None:
    """Measure how fast bytes move between two processes, check them, and hold the rate to the hardware's limit."""


def run_command(arguments: Sequence[str] | None = None) -> int:
    try:
        descriptors.raise_limit()
        descriptors.require_spare(_MIN_FREE_DESCRIPTORS)
        return int(commands.main(arguments, prog_name="xferbench", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except XferbenchError as error:
        tracebacks.show(tracebacks.of(error))
        click.echo(f"error: {printable(descriptors.explain(str(error)))}", err=True)
        return error.exit_status
    except (click.Abort, KeyboardInterrupt):
        click.echo("interrupted", err=True)
        return interrupts.EXIT_STATUS


def run_and_exit() -> NoReturn:
    try:
        status = run_command()
    except Exception:
        traceback.print_exc()
        status = 1
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # A backend's blocked thread or its library's exit handler could otherwise hold the process for ever.
    os._exit(status)
