import csv
import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import click
import pytest

from benchmarks.cluster_simulation import SimulatedFleet, simulate, stocks_of
from tests.fixtures.harness import ROOT
from tests.fixtures.samples import make_point, make_result
from xferbench.cli.output import Output, output_options
from xferbench.errors import UsageError
from xferbench.results.recorder import Recorder

RUN_IN_CHILD = """
import os, sys
from pathlib import Path
from tests.fixtures.samples import make_point, make_result
from xferbench.cli.output import Output

output, result = Output(Path(os.devnull)), make_result([make_point(), make_point(batch=2)], label="\\u6771")
output.planned(result, result.points, 1)
for point in result.points:
    output.advanced()
    output.finished(point)
status = output.conclude(result)
print("loaded", *sorted({"rich", "matplotlib", "numpy", "torch"} & set(sys.modules)), file=sys.stderr, flush=True)
os._exit(status)
"""


def run_in_child(stdout=subprocess.PIPE, stderr=subprocess.PIPE, **variables):
    command, root = [sys.executable, "-c", RUN_IN_CHILD], ROOT
    return subprocess.run(command, stdout=stdout, stderr=stderr, text=True, cwd=root, env=os.environ | variables)


def test_the_options_make_an_output(tmp_path):
    def measure(output_path, plot_path, data_format, label, size):
        output = Output(output_path, plot_path, data_format, label)
        return output.path, output.label, size

    command = click.command()(measure)
    for add_option in [*output_options(), click.option("--size")]:
        add_option(command)
    arguments = ["-o", str(tmp_path / "r.json"), "--format", "JSON", "--label", "a\udcff", "--size", "4K"]
    assert command.main(arguments, standalone_mode=False) == (tmp_path / "r.json", "a\ufffd", "4K")


@pytest.mark.parametrize(
    ("result", "plot", "complaint"),
    [
        ("r.json", "p.gif", "format"),
        ("r.png", "r.png", "overwrite"),
        ("r.json", "file/p.png", "cannot write"),
        ("file/r.json", "p.png", "cannot write"),
    ],
)
def test_bad_files_are_refused_at_once(tmp_path, result, plot, complaint):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=complaint):
        Output(tmp_path / result, tmp_path / plot)


def test_rows_appear_as_points_finish_and_only_once(tmp_path, capsys):
    result = make_result([make_point(), make_point(block_bytes=8192)], warnings=["debug build"])
    output = Output(tmp_path / "r.json", tmp_path / "p.svg")
    output.planned(result, result.points, 1)
    output.warn("debug build")
    output.finished(result.points[0])
    out, err = capsys.readouterr()
    assert "4 KiB" in out and "8 KiB" not in out and err == "warning: debug build\n"
    output.path.touch()
    assert output.conclude(result) == 0
    out, err = capsys.readouterr()
    rows, verdict = out.split("Verdict: ")
    assert "4 KiB" not in rows and "8 KiB" in rows and "; 2 points verified" in verdict
    assert err == f"result: {output.path}\nplot: {tmp_path / 'p.svg'}\n"
    assert b"<svg" in (tmp_path / "p.svg").read_bytes()


@pytest.mark.parametrize("data_format", ["table", "json", "csv"])
@pytest.mark.parametrize(("status", "exit_status"), [("ok", 0), ("failed", 1), ("interrupted", 130)])
def test_every_format_stays_valid_and_gives_the_same_status(tmp_path, capsys, data_format, status, exit_status):
    result = make_result([make_point()], status=status, error="peer lost" if status == "failed" else None)
    output = Output(tmp_path / "r.json", data_format=data_format)
    output.planned(result, result.points, 1)
    output.finished(result.points[0])
    assert output.conclude(result) == exit_status
    out, err = capsys.readouterr()
    assert err == {"ok": "", "failed": "error: peer lost\n", "interrupted": "interrupted\n"}[status]
    if data_format == "json":
        assert json.loads(out)["status"] == status
    elif data_format == "csv":
        assert [row["run.status"] for row in csv.DictReader(io.StringIO(out))] == [status]
    else:
        assert out.count("4 KiB") == 1


def test_a_healthy_fleet_whose_result_cannot_be_written_exits_with_1(capsys):
    result = simulate(stocks_of(4, 2), SimulatedFleet(lambda point: None, 1), block_size="64M")[0]
    full_disk = Path("/dev/full")
    Recorder(result, full_disk).conclude()
    assert (result.verdict.outcome, Output(full_disk).conclude(result)) == ("pass", 1)
    assert "error: cannot write /dev/full" in capsys.readouterr().err


def test_a_run_with_only_skips_gives_one_message(tmp_path, capsys):
    points = [make_point(batch=batch, status="skipped", reason="no GPU") for batch in range(1, 31)]
    result = make_result(points, status="failed", error="no GPU")
    assert Output(tmp_path / "r.json", tmp_path / "p.png").conclude(result) == 1
    assert capsys.readouterr() == ("", "error: no GPU\n")
    assert not (tmp_path / "p.png").exists()


def test_a_plain_table_loads_nothing_heavy_and_suits_any_encoding():
    child = run_in_child(PYTHONIOENCODING="latin-1")
    assert (child.returncode, child.stderr) == (0, f"result: {os.devnull}\nloaded\n")
    assert child.stdout.startswith("\\u6771\n")


def test_a_closed_pipe_is_no_fault_but_a_full_disk_is():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        assert run_in_child(stdout=pipe).returncode == 0
        child = run_in_child(stdout=full)
    assert child.returncode == 1
    assert "error: cannot write to standard output" in child.stderr


def test_a_terminal_gets_a_bar_that_is_erased_and_keeps_its_cursor():
    screen, terminal = pty.openpty()
    child = run_in_child(stderr=terminal, TERM="xterm")
    os.write(terminal, b"END")
    shown = b""
    while not shown.endswith(b"END"):
        shown += os.read(screen, 65536)
    os.close(terminal)
    os.close(screen)
    assert b" 2/2 " in shown and b"\x1b[?25l" not in shown
    assert shown.rsplit(b"\r\x1b[K", 1)[1].startswith(b"result: ")
    assert "\x1b" not in child.stdout


def test_an_error_spells_out_the_control_characters_of_a_file(cli, tmp_path):
    (tmp_path / "config.json").write_text(r'{"model_type": "mamba\u001b]0;title\u0007"}')
    assert r"mamba\x1b]0;title\x07 is not supported" in cli("kv --plan --model config.json").error
