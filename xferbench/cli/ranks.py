"""`xferbench alltoall` and `xferbench gemm-scatter`."""

import click

from xferbench import interrupts
from xferbench.cli.main import INTERRUPTED, PollingCommand
from xferbench.cli.options import settings_options, token_file_option
from xferbench.cli.output import Output, output_options
from xferbench.control.launchers import Seat, find_seat
from xferbench.control.secret import find_token
from xferbench.errors import UsageError
from xferbench.kinds.alltoall.options import AllToAll
from xferbench.kinds.gemm_scatter.options import GemmScatter
from xferbench.present.text import printable
from xferbench.ranks.options import RankOptions

_IRIS_SPELLINGS = {
    "m": ["-m", "--m"],
    "n": ["-n", "--n"],
    "k": ["-k", "--k"],
    "ranks": ["-r", "--ranks", "--num-ranks"],
    "output_path": ["-o", "--output", "--output-file"],
}


def _run(options: RankOptions, token_file: str | None, output: Output) -> int:
    from xferbench.ranks.job import local_seats, run_job

    seat = find_seat(options.rendezvous)
    # A launcher's only process, as in an interactive srun, may start the ranks itself.
    seats = local_seats(options) if seat is None or (seat.size == 1 and options.ranks) else [seat]
    if options.ranks not in (None, seats[0].size):
        raise UsageError(f"--ranks is {options.ranks}, but the launcher started {seats[0].size}; drop --ranks")
    options.check(seats[0].size)
    token = find_token(token_file)
    if seats[0].rank > 0:
        return _follow(seats[0], token, options)
    return output.conclude(run_job(options, seats, token, output.path, output.label, output))


def _follow(seat: Seat, token: str | None, options: RankOptions) -> int:
    """Rank 0 prints and stores the result."""
    from xferbench.ranks.rank import take_part

    try:
        stop = take_part(seat, token, options)
    except KeyboardInterrupt:
        return INTERRUPTED
    if stop.error:
        click.echo(printable(f"error: rank {seat.rank} stops: {interrupts.explain(stop.error)}"), err=True)
    return stop.exit_status


@click.command(cls=PollingCommand)
@token_file_option
@output_options
@settings_options(AllToAll, "options")
def alltoall(options: AllToAll, token_file: str | None, output: Output) -> int:
    """Dispatch tokens to experts on several ranks, and combine the answers."""
    return _run(options, token_file, output)


@click.command(
    "gemm-scatter",
    cls=PollingCommand,
    context_settings={"token_normalize_func": lambda token: token.lower().replace("_", "-")},  # for --BLK_M
)
@click.option("-v", "--validate", is_flag=True, hidden=True, expose_value=False)  # Iris's switches; always on here
@click.option("-b", "--benchmark", is_flag=True, hidden=True, expose_value=False)
@token_file_option
@output_options
@settings_options(GemmScatter, "options")
def gemm_scatter(options: GemmScatter, token_file: str | None, output: Output) -> int:
    """Multiply two matrices on several ranks, and deliver the product to all."""
    return _run(options, token_file, output)


for _parameter in gemm_scatter.params:
    _parameter.opts = _IRIS_SPELLINGS.get(_parameter.name or "", _parameter.opts)
