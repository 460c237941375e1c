"""`xferbench run` and `xferbench initiator`."""

import contextlib

import click

from xferbench.cli.main import PollingCommand
from xferbench.cli.options import settings_options, token_file_option
from xferbench.cli.output import Output, output_options
from xferbench.control.address import DEFAULT_ADDRESS
from xferbench.control.secret import find_token
from xferbench.roles.local_target import LocalTarget
from xferbench.sweep.options import Sweep


@click.command(cls=PollingCommand)
@output_options
@settings_options(Sweep, "sweep")
def run(sweep: Sweep, output: Output) -> int:
    """Start a target as a second process, and run a sweep against it."""
    # The target starts up while this process loads numpy and ZeroMQ.
    with contextlib.closing(LocalTarget(sweep)) if sweep.needs_target else contextlib.nullcontext() as local_target:
        from xferbench.roles.initiator import run_study
        from xferbench.sweep.study import Study

        result = run_study(
            Study(sweep), output=output.path, label=output.label, observer=output, local_target=local_target
        )
    return output.conclude(result)


@click.command(cls=PollingCommand)
@click.option("--target", default=DEFAULT_ADDRESS, metavar="HOST:PORT", show_default=True, help="Where it listens.")
@token_file_option
@output_options
@settings_options(Sweep, "sweep")
def initiator(target: str, token_file: str | None, sweep: Sweep, output: Output) -> int:
    """Run a sweep against a target. Either side may start first."""
    from xferbench.roles.initiator import run_study
    from xferbench.sweep.study import Study

    token = find_token(token_file)
    result = run_study(
        Study(sweep), target=target, token=token, output=output.path, label=output.label, observer=output
    )
    return output.conclude(result)
