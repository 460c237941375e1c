"""Runs the real nixlbench and `xferbench nixlbench` in turns, with the same flags, and compares every column.

python -m benchmarks.nixlbench_agreement PATH/nixlbench PATH/libnixl_capi.so [--rounds N] [-- FLAGS]

The library is that of the NIXL which nixlbench was built against, so that both run on one build.
"""

import contextlib
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

from xferbench.backends.support.nixl_library import LIBRARY_VARIABLE

_COLUMNS = ("B/W", "Avg Lat.", "Avg Prep", "P99 Prep", "Avg Post", "P99 Post", "Avg Tx", "P99 Tx")
_ROW = re.compile(r"^(\d+) +(\d+)((?: +[\d.]+){8}) *$", re.MULTILINE)
_FLAGS = ("--runtime_type=ASIO", "--asio_address=127.0.0.1", f"--total_buffer_size={256 << 20}")
_LIMIT_S = 120

Table = dict[tuple[int, int], list[float]]


def _table(program: list[str], flags: tuple[str, ...], variables: dict[str, str]) -> Table:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        command = [*program, *_FLAGS, f"--asio_port={holder.getsockname()[1]}", *flags]
    with contextlib.ExitStack() as cleanup:
        processes = []
        for _ in range(2):
            processes.append(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True))
            cleanup.callback(processes[-1].kill)
            time.sleep(0.2)  # nixlbench's second process connects only once
        printed = "".join(process.communicate(timeout=_LIMIT_S)[0] for process in processes)
    if any(process.returncode for process in processes) or not (rows := _ROW.findall(printed)):
        raise click.ClickException(f"{' '.join(command)} failed:\n{printed}")
    return {(int(block), int(batch)): list(map(float, cells.split())) for block, batch, cells in rows}


def _summary(values: list[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


@click.command(help=__doc__)
@click.argument("nixlbench", type=click.Path(exists=True, dir_okay=False, resolve_path=True))
@click.argument("library", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
@click.argument("flags", nargs=-1)
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(2))
def main(nixlbench: str, library: Path, flags: tuple[str, ...], rounds: int) -> None:
    shared = os.environ | {"UCX_NET_DEVICES": "lo", "AWS_EC2_METADATA_DISABLED": "true"}
    folders = os.pathsep.join(filter(None, [str(library.parent), shared.get("LD_LIBRARY_PATH")]))
    contenders = {
        "real": ([nixlbench], shared | {"LD_LIBRARY_PATH": folders}),
        "ours": ([sys.executable, "-P", "-m", "xferbench", "nixlbench"], shared | {LIBRARY_VARIABLE: str(library)}),
    }
    tables: dict[str, list[Table]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in sorted(contenders, reverse=number % 2 == 0):
            program, variables = contenders[name]
            tables[name].append(_table(program, flags, variables))
    click.echo("| Block x batch | Column | nixlbench | xferbench | Ranges overlap |\n" + "|---" * 5 + "|")
    for shape in tables["real"][0]:
        for index, column in enumerate(_COLUMNS):
            real, ours = ([table[shape][index] for table in tables[name]] for name in contenders)
            agrees = "yes" if min(real) <= max(ours) and min(ours) <= max(real) else "**no**"
            click.echo(f"| {shape[0]} x {shape[1]} | {column} | {_summary(real)} | {_summary(ours)} | {agrees} |")


if __name__ == "__main__":
    main()
