import io

import matplotlib.figure
import pytest

from tests.fixtures.harness import SMALL
from xferbench.present.plot.draw import render_plot
from xferbench.present.plot.heat_map import draw_heat_maps
from xferbench.present.plot.series import arrange
from xferbench.present.view import Grid
from xferbench.results import store

QUICK = ("--op-type write --no-ceiling", *SMALL)
VRAM = "--initiator-seg-type vram --target-seg-type vram"


def devices(parts):
    return [(part["initiator_device"], part["target_device"]) for part in parts]


def check_totals(point, parts):
    """All bytes over one wall time, of which the parts are a breakdown."""
    assert point["bytes"] == sum(part["bytes"] for part in parts) == point["transfers"] * point["block_bytes"]
    assert point["bandwidth_gb_s"] == pytest.approx(point["bytes"] / point["seconds"] / 1e9)
    for part in parts:
        assert part["bandwidth_gb_s"] == pytest.approx(part["bytes"] / point["seconds"] / 1e9)
        assert part["active_gb_s"] >= part["bandwidth_gb_s"] * (1 - 1e-9)


@pytest.mark.parametrize(
    ("scheme", "counts", "on_gpus", "pairs"),
    [
        ("onetomany", (1, 3), False, [(0, 0), (0, 1), (0, 2)]),
        ("tp", (2, 4), False, [(0, 0), (0, 1), (1, 2), (1, 3)]),
        ("pairwise", (2, 2), True, [(0, 0), (1, 1)]),
        ("manytoone", (2, 1), True, [(0, 0), (1, 0)]),
    ],
)
def test_a_scheme_totals_all_its_pairs(cli, fake_gpu, scheme, counts, on_gpus, pairs):
    options = "--scheme {} --num-initiator-dev {} --num-target-dev {}".format(scheme, *counts)
    outcome = cli("run --block-size 64K --num-iter 7", options, VRAM * on_gpus, *QUICK, env=fake_gpu if on_gpus else {})
    (point,) = outcome.verified_points()
    assert (point["scheme"], devices(point["shares"]), point["shared_gpu"]) == (scheme, pairs, on_gpus)
    assert point["bytes"] == len(pairs) * 7 * 65536
    check_totals(point, point["shares"])
    assert outcome.stdout.count("until done") == len(pairs)


def test_every_pair_of_gpus_is_a_point_and_a_cell(cli, fake_gpu):
    outcome = cli("matrix --block-size 64K", *QUICK, env=fake_gpu)
    points = outcome.verified_points()
    assert devices(points) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [point["shared_gpu"] for point in points] == [True, False, False, True]
    result = store.load(outcome.output)
    (grid,) = arrange([result]).grids
    assert grid.cells["0", "1"] == points[1]["bandwidth_gb_s"]
    assert "\n".join(grid.lines()) in outcome.stdout
    assert render_plot([result], "png").startswith(b"\x89PNG")


def test_without_gpus_the_devices_are_regions(cli):
    points = cli("matrix --block-size 4K,8K --initiator-seg-type dram", *QUICK).verified_points()
    assert devices(points[::2]) == devices(points[1::2]) == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize("on_gpus", [False, True])
def test_a_traffic_matrix_moves_every_cell_in_each_round(cli, fake_gpu, on_gpus):
    (cli.folder / "m.txt").write_text("0 64K 0\n0 0 1000\n0 1M 0\n")
    outcome = cli("matrix m.txt --op-type write,read --num-iter 5", *SMALL, env=fake_gpu if on_gpus else {})
    write, read = outcome.verified_points()
    for point in (write, read):
        moved = [(pair["sender"], pair["receiver"], pair["bytes"]) for pair in point["pairs"]]
        assert moved == [(0, 1, 5 * 65536), (1, 2, 5 * 1000), (2, 1, 5 * 2**20)]
        check_totals(point, point["pairs"])
        assert point["ms_per_round"] == pytest.approx(1e3 * point["seconds"] / 5)
        assert point["shared_gpu"] == on_gpus  # three ranks on two GPUs
    third = 0 if on_gpus else 2
    assert devices(write["shares"]) == [(0, 1), (1, third), (third, 1)]
    assert devices(read["shares"]) == [(1, 0), (third, 1), (1, third)]


def test_ranks_in_dram_share_no_gpu(cli):
    rows = ["0 " * 1026] * 1026
    rows[0] = rows[1024] = "0 4K" + " 0" * 1024  # more ranks than a target has devices
    (cli.folder / "m.txt").write_text("\n".join(rows))
    (point,) = cli("matrix m.txt --initiator-seg-type dram", *QUICK).verified_points()
    assert not point["shared_gpu"]


def test_a_slow_pair_shows_in_its_own_rate(cli, plugins):
    (cli.folder / "m.txt").write_text("0 8K\n8191 0\n")  # this engine holds blocks of 8 KiB back for 50 ms
    outcome = cli("matrix m.txt --backend faulty --engine late --num-iter 4 --warmup-iter 0", *QUICK, env=plugins)
    slow, quick = outcome.verified_points()[0]["pairs"]
    assert slow["active_gb_s"] <= 8192 / 0.05 / 1e9 < quick["active_gb_s"]


def test_wrong_data_in_one_flow_fails_the_run(cli, plugins):
    (cli.folder / "m.txt").write_text("0 4K\n8K 0\n")
    outcome = cli("matrix m.txt --backend faulty --engine overrun", *QUICK, env=plugins)
    assert outcome.status == 1
    assert "data check failed" in outcome.error


def test_a_file_and_a_block_size_do_not_go_together(cli):
    assert "--block-size does not go with a matrix file" in cli("matrix m.txt --block-size 4K").error


def test_heat_maps_place_each_value_and_share_a_scale():
    def grid(cells):
        titles = {"title": "t", "unit": "GB/s", "row_title": "r", "column_title": "c"}
        return Grid(**titles, rows=["a", "b"], columns=["x", "y", "z"], cells=cells)

    canvas = matplotlib.figure.Figure()
    draw_heat_maps(canvas, [grid({("a", "z"): 2.0, ("b", "x"): None}), grid({("b", "y"): 8.0})], 13)
    canvas.savefig(io.BytesIO(), format="svg")
    panels = [panel for panel in canvas.axes if panel.get_xlabel() == "c"]
    assert [[(text.get_position(), text.get_text()) for text in panel.texts] for panel in panels] == [
        [((2.5, 0.5), "2.00")],
        [((1.5, 1.5), "8.00")],
    ]
    assert [panel.collections[0].get_clim() for panel in panels] == [(0, 8), (0, 8)]
