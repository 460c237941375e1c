"""`xferbench run` and `xferbench initiator`."""

import click

from xferbench.cli.main import PollingCommand
from xferbench.cli.options import settings_options, target_option, token_file_option
from xferbench.cli.output import Output, output_options
from xferbench.cli.study import measure
from xferbench.sweep.options import Sweep
from xferbench.system.address import DEFAULT_ADDRESS


@click.command(cls=PollingCommand)
@output_options
@settings_options(Sweep, "sweep")
def run(sweep: Sweep, output: Output) -> int:
    """Start a target as a second process, and run a sweep against it."""
    from xferbench.sweep.study import Study

    return measure(Study(sweep), None, None, output)


@click.command(cls=PollingCommand)
@target_option(f"Where it listens. Default: {DEFAULT_ADDRESS}.", DEFAULT_ADDRESS)
@token_file_option
@output_options
@settings_options(Sweep, "sweep")
def initiator(target: str, token_file: str | None, sweep: Sweep, output: Output) -> int:
    """Run a sweep against a target. Either side may start first."""
    from xferbench.sweep.study import Study

    return measure(Study(sweep), target, token_file, output)
