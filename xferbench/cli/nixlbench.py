import click

from xferbench import interrupts, tracebacks
from xferbench.cli.help import example_lines
from xferbench.errors import XferbenchError
from xferbench.nixlbench import arguments
from xferbench.nixlbench.console import INTERRUPTED, NixlbenchConsole
from xferbench.version import __version__

_FAILED = 1  # nixlbench exits with this status for bad flags, failed runs and signals alike
_EXAMPLES = {
    "Start this in both processes": "--runtime_type ASIO --asio_address 10.0.0.1 --backend UCX",
    "Measure storage, which takes one process": "--backend POSIX --filepath /mnt/nvme --storage_enable_direct",
    "See the rows that the flags mean, with no peer and no GPU": "--backend UCX --max_block_size 1048576 --dry-run",
}


class _RawCommand(click.Command):
    """A command that passes its arguments on unparsed, because gflags' syntax differs from click's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []


@click.command(cls=_RawCommand, add_help_option=False)
def nixlbench(words: list[str]) -> int:
    """Take nixlbench's flags and config file, and print its table. Start the same command in every process."""
    console = NixlbenchConsole()
    try:
        interrupts.release()
        _run(words, console)
        failure = console.failure
    except XferbenchError as error:
        tracebacks.show(tracebacks.of(error))
        failure = str(error)
    except KeyboardInterrupt:
        failure = INTERRUPTED
    if failure is not None:
        console.note(f"error: {failure}")
    return 0 if failure is None else _FAILED


def _run(words: list[str], console: NixlbenchConsole) -> None:
    if (flags := arguments.parse(words, console.warn)) is None:
        console.print("Usage: xferbench nixlbench [FLAGS]", "", f"  {nixlbench.help}", "", arguments.describe_flags())
        console.print("", "Examples:", *example_lines("nixlbench", _EXAMPLES))
        return
    if flags.version:
        console.print(f"xferbench {__version__}, with the flags of nixlbench 1.4.0")
        return
    if flags.verbose:
        tracebacks.enable()

    from xferbench.nixlbench import runtimes, support, table
    from xferbench.nixlbench.plan import Plan

    plan = Plan(flags)
    runtimes.check_addresses(plan.flags)
    for name in plan.unused_flags:
        console.warn(f"--{name} has no effect with --backend {flags.backend}")
    if reason := support.posix_unavailable_reason(flags):
        console.warn(f"{reason}, so xferbench's file backend makes the system calls")
    console.print(*table.adjustments(plan))
    if flags.dry_run:
        console.print(*table.dry_run(plan))
    else:
        from xferbench.nixlbench import process

        process.run(plan, console)
