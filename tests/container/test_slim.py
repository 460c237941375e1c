"""The commands without the packages that a slim install lacks. images.py and installs.py use real installs."""

import sys

import pytest

import xferbench
from container.requirements import NOT_IN_SLIM, ONLY_IN_SLIM, requirements
from tests.fixtures import cluster_members
from tests.fixtures.harness import ROOT, SMALL
from xferbench.cli.main import run_command
from xferbench.errors import Unavailable
from xferbench.gpu.gemm import Gemm

MODULES = [name.replace("-", "_") for name in NOT_IN_SLIM]
RUNS = [ROOT / "results/build-modes" / f"{mode}.json" for mode in ("debug", "release")]


@pytest.fixture
def slim(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("xferbench.interrupts.release", lambda: None)
    for module in MODULES:
        monkeypatch.setitem(sys.modules, module, None)


def test_the_slim_list_is_the_full_one_less_the_heavy_packages():
    full, slim = requirements(is_slim=False), requirements(is_slim=True)
    assert sorted(each.partition(">")[0] for each in {*full} - {*slim}) == sorted(NOT_IN_SLIM)
    assert {*slim} - {*full} == {*ONLY_IN_SLIM}


@pytest.mark.parametrize(
    ("arguments", "module"),
    [
        (["collective"], "torch"),
        (["alltoall"], "torch"),
        (["gemm-scatter"], "torch"),
        (["run", "--plot", "plot.png"], "matplotlib"),
        (["plot", RUNS[0], "-o", "plot.svg"], "matplotlib"),
        (["compare", *RUNS], "scipy"),
        (["kv", "--model", "owner/name"], "huggingface_hub"),
    ],
)
def test_what_needs_a_missing_package_says_so_in_one_line_and_leaves_nothing(slim, capsys, tmp_path, arguments, module):
    assert run_command(list(map(str, arguments))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"needs {module}, which is not installed; pip install {module}" in line
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_clusters_all_reduce_is_refused_before_the_pairs_run(slim, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert run_command(["cluster", "--pattern", "allreduce", "--rendezvous", "127.0.0.1:1"]) == 2
    assert "--pattern allreduce needs torch" in capsys.readouterr().err


def test_a_case_beside_a_gemm_is_skipped(slim):
    with pytest.raises(Unavailable, match="--beside needs torch"):
        Gemm(0, "decode")


def test_a_report_is_written_and_says_what_it_leaves_out(slim):
    page = xferbench.report(RUNS, data_format="html")
    assert "<table" in page and "This plot needs matplotlib" in page and "Comparing these runs needs scipy" in page
    assert "needs" not in xferbench.report(RUNS, data_format="csv")


@pytest.mark.system
def test_a_sweep_a_check_and_a_cluster_run_without_them(cli, fake_gpu):
    (cli.folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({MODULES}))")
    blocked = {"PYTHONPATH": str(cli.folder)}
    assert "needs torch" in cli("collective", env=blocked).error
    cli("run --block-size 4K", *SMALL, env=blocked | fake_gpu).verified_points()
    checked = cli("check --quick -o check.json", env=blocked | fake_gpu | {"FAKE_GPUS": "1"})
    assert {point["verified"] for point in checked.points if point["test"] != "counters"} == {True}
    coordinator, _ = cluster_members.start(cli, 2, env=blocked)
    assert {point["verified"] for point in coordinator.finish().points} == {True}
