"""The Python API."""

import csv
import io
import socket
import sys

import pytest
from msgspec import structs

import xferbench
from tests.fixtures.harness import ROOT
from xferbench.results.kinds import KINDS

STORED = sorted((ROOT / "tests/released/results").glob("*.json"))
QUICK = {"backend": "shm", "total_buffer_size": "4M", "measure_time": "4ms", "no_ceiling": True}


@pytest.fixture
def sweep():
    return xferbench.load(ROOT / "tests/released/results/format-1-sweep.json")


def test_dir_lists_the_api_and_every_kinds_options_are_in_it():
    assert [name for name in dir(xferbench) if not name.startswith("_")] == sorted(xferbench.__all__)
    public = [getattr(xferbench, name) for name in xferbench.__all__]
    assert all(kind.options in public for kind in KINDS.values())
    # A dataclass without a docstring is given its signature as one.
    assert [each.__name__ for each in public if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")] == []


def test_options_print_what_was_given_and_no_secret():
    sweep = xferbench.Sweep(block_size="4K,8K", repeats=3, backend_param={"secret_key": "sesame", "region": "x"})
    assert repr(sweep) == "Sweep(block_size='4096,8192', repeats='3', backend_param=['secret_key=HIDDEN', 'region=x'])"
    assert repr(xferbench.AllToAll()) == "AllToAll()"


def test_a_number_as_a_label_leaves_a_file_that_loads(tmp_path):
    xferbench.run(xferbench.Sweep(block_size="4K", **QUICK), output=tmp_path / "result.json", label=7)
    assert xferbench.load(tmp_path / "result.json").label == "7"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("kv", xferbench.KvOptions(bytes_per_token="4K", tokens=64, **QUICK)),
        ("matrix", xferbench.MatrixOptions(block_size="64K", **QUICK)),
        ("gemm-scatter", xferbench.GemmScatter(device="cpu", m=64, n=64, k=64, method="torch", num_iter=2)),
    ],
)
def test_a_kind_runs(kind, options, tmp_path):
    result = xferbench.run(options, output=tmp_path / "result.json", label="mine")
    assert (result.kind, result.status, result.label) == (kind, "ok", "mine")
    assert {point.verified for point in result.points} == {True}
    assert xferbench.load(tmp_path / "result.json").points == result.points


def test_a_cluster_of_a_launchers_ranks_gives_its_result_to_rank_0(cli):
    program = (
        "import xferbench as x;"
        "print(x.run(x.ClusterOptions(backend='tcp', block_size='4K', measure_time='4ms', total_buffer_size='4M')))"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port - 1), "XFERBENCH_TOKEN": "test"}
    ranks = [cli.start(program=(sys.executable, "-P", "-c", program), env=env | {"RANK": rank}) for rank in "01"]
    first, second = (rank.finish() for rank in ranks)
    assert first.stdout.startswith("<Result cluster: ok, "), first.stderr
    assert second.stdout == "None\n", second.stderr


def test_a_run_that_cannot_be_right_is_refused(tmp_path):
    (traffic := tmp_path / "traffic.txt").write_text("0 4K\n4K 0\n")
    with pytest.raises(xferbench.UsageError, match="would overwrite the input"):
        xferbench.run(xferbench.MatrixOptions(matrix_file=traffic), output=traffic)
    with pytest.raises(xferbench.UsageError, match=r"alltoall .* takes no target"):
        xferbench.run(xferbench.AllToAll(), target="127.0.0.1:1")
    with pytest.raises(xferbench.UsageError, match=r"Sweep, CheckOptions, KvOptions.*not a dict"):
        xferbench.run({})


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_result_prints_briefly_and_has_the_columns_of_its_csv(path):
    result = xferbench.load(path)
    assert repr(result).startswith(f"<Result {result.kind}") and len(repr(result)) < 100
    assert all(30 < len(repr(point)) < 250 for point in result.points)
    assert "Verdict: " in result._repr_html_()
    titles, *rows = csv.reader(io.StringIO(xferbench.report(result, data_format="CSV")))
    frame = result.to_dataframe()
    assert (list(frame.columns), len(frame)) == (titles, len(rows))
    assert frame["verified"].tolist() == [point.verified for point in result.points]


def test_a_failed_point_shows_no_rate(sweep):
    assert "GB/s>" in repr(sweep.points[0])
    assert repr(structs.replace(sweep.points[0], status="failed", reason="wrong")).endswith(": failed, 'wrong'>")


def test_text_stays_text_in_jupyter(sweep):
    sweep.label = sweep.error = sweep.points[0].path = "</pre><script>\x1b"
    shown = sweep._repr_html_()
    assert "&lt;script&gt;" in shown and shown.count("<") == 2 and "\x1b" not in shown + repr(sweep)


def test_a_dataframe_without_pandas_says_what_to_install(sweep, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(xferbench.Unavailable, match="pip install pandas"):
        sweep.to_dataframe()


def test_results_are_compared_as_they_are_or_as_files(sweep, tmp_path):
    def scaled(factor):
        rates = [factor * rate for rate in (9.99, 10, 10.01, 10, 10)]
        points = [structs.replace(p, bandwidth_gb_s=rates[1], repeats_gb_s=rates) for p in sweep.points]
        return structs.replace(sweep, points=points)

    xferbench.save(scaled(1), tmp_path / "base.json")
    assert xferbench.compare(tmp_path / "base.json", scaled(1)).passed
    comparison = xferbench.compare([scaled(1)], scaled(0.5), output=tmp_path / "out.txt")
    assert not comparison.passed and "slower" in repr(comparison)
    assert (tmp_path / "out.txt").read_text() == str(comparison)
    with pytest.raises(xferbench.UsageError, match="empty"):
        xferbench.compare([], sweep)


def test_results_are_plotted_and_reported(sweep, tmp_path):
    xferbench.plot(sweep, tmp_path / "plot.svg")
    assert "<svg" in (tmp_path / "plot.svg").read_text()
    text = xferbench.report([sweep, structs.replace(sweep, label="again")], tmp_path / "report.txt")
    assert text.count("== sweep: ") == 2 and text == (tmp_path / "report.txt").read_text()


def test_a_plugins_boolean_is_spelled_as_nixl_reads_it():
    sweep = xferbench.Sweep(backend_param={"use_uring": True, "bucket": "True"})
    assert sweep.backend_param == ("use_uring=true", "bucket=True")
