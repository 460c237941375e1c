"""`xferbench matrix`."""

from dataclasses import replace

import click

from xferbench.cli.main import PollingCommand
from xferbench.cli.options import settings_options
from xferbench.cli.output import Output, output_options
from xferbench.cli.study import check_spared, measure, target_options
from xferbench.errors import UsageError
from xferbench.kinds.matrix.options import NOT_FOR_MATRIX, MatrixOptions


@click.command(cls=PollingCommand)
@click.argument("file", required=False)
@target_options
@output_options
@settings_options(MatrixOptions, "options", omit=NOT_FOR_MATRIX)
def matrix(file: str | None, target: str | None, token_file: str | None, options: MatrixOptions, output: Output) -> int:
    """Measure every device pair, or all flows of a traffic matrix at once.

    FILE is a square table in text or CSV, whose cell (i, j) holds the bytes that rank i sends to rank j, like 4M.
    --plot draws heat maps.
    """
    from xferbench.kinds.matrix.study import make_study

    if file is not None:
        if options.matrix_file not in (None, file):
            raise UsageError("give FILE or --matrix-file, not both")
        options = replace(options, matrix_file=file)
    check_spared(output.path, [options.matrix_file])
    return measure(make_study(options), target, token_file, output)
