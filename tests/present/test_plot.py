import matplotlib.figure
import pytest

from tests.fixtures.findings import retyped
from tests.fixtures.fleets import make_fleet, nodes
from tests.fixtures.plotting import run_plot
from tests.fixtures.samples import SIZES, gpu_sweep, make_point, make_result
from xferbench.errors import UsageError
from xferbench.kinds.kv.point import KvPoint
from xferbench.present.plot.draw import render_plot
from xferbench.present.plot.series import arrange
from xferbench.results import store
from xferbench.results.model import Beside, TimelineWindow


@pytest.fixture
def canvas_of(monkeypatch):
    """Renders results, and gives the matplotlib figure that was saved."""
    saved, save = [], matplotlib.figure.Figure.savefig

    def keep(canvas, *arguments, **options):
        saved.append(canvas)
        save(canvas, *arguments, **options)

    def render(*results):
        render_plot(results, "svg")
        return saved[-1]

    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", keep)
    return render


def saved(path, points, **fields):
    store.save(make_result(points, **fields), path)
    return path


def test_a_gpu_sweep_has_distinct_lines_references_bands_and_a_caption(canvas_of):
    points = list(gpu_sweep())
    canvas = canvas_of(make_result(points))
    bandwidth, latency = canvas.axes
    lines = [line for line in bandwidth.lines if line.get_linestyle() == "-"]
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == 8
    assert (len(bandwidth.lines), len(bandwidth.collections), len(latency.lines)) == (16, 8, 8)
    assert list(lines[0].get_xdata()) == SIZES
    assert list(lines[0].get_ydata()) == [point.bandwidth_gb_s for point in points[:15]]
    assert (bandwidth.get_xscale(), bandwidth.get_yscale()) == ("log", "log")
    assert [label.get_text() for label in bandwidth.get_xticklabels()][::7] == ["4 KiB", "64 MiB"]
    caption = canvas.texts[-1].get_text()
    assert all(fact in caption for fact in ("H100", "release build", "share one GPU"))


def test_one_point_is_a_labelled_bar(canvas_of):
    (bandwidth,) = canvas_of(make_result([make_point(latency_us=None, limit_gb_s=20)])).axes
    assert [bar.get_width() for bar in bandwidth.patches] == [10.0]
    assert [text.get_text() for text in bandwidth.texts] == ["10.0 of 20.0 (50%)"]


def test_values_with_the_same_number_are_not_drawn_as_one():
    shape = {"model": "m", "tokens": 1, "page_size": 16, "kv_dtype": "bf16", "decode_tp": 8}
    points = [retyped(make_point(), KvPoint, prefill_tp=ranks, **shape) for ranks in (2, 4)]
    assert [line.name for line in arrange([make_result(points, kind="kv")]).series] == ["tp 2 to 8", "tp 4 to 8"]


def test_the_limit_is_drawn_and_the_points_own_ceiling_is_not(canvas_of):
    limit = {"limit_gb_s": 63, "limit_path": "PCIe 5.0 x16", "ceiling_is_own": True}
    canvas = canvas_of(make_result(make_point(block_bytes=size, **limit) for size in SIZES[:2]))
    assert [list(line.get_ydata()) for line in canvas.axes[0].lines] == [[10, 10], [63, 63]]
    assert "63.0 GB/s is PCIe 5.0 x16" in canvas.texts[-1].get_text()


def test_a_limit_that_lines_share_has_the_colour_of_none_and_the_last_size_has_a_tick(canvas_of):
    limits = {"a": 63, "b": 63, "c": 450}
    points = (
        make_point(backend=name, limit_gb_s=limits[name], block_bytes=n) for name in limits for n in (1, 900, 999)
    )
    panel = canvas_of(make_result(points)).axes[0]
    rates, limit_lines = ([each.get_color() for each in panel.lines if each.get_ls() == ls] for ls in ("-", "--"))
    assert [colour in rates for colour in limit_lines] == [False, False, True]
    assert list(panel.get_xticks()) == [1, 999]


@pytest.mark.parametrize("status", ["ok", "failed"])
def test_a_soak_is_drawn_over_time_under_its_limit(canvas_of, status):
    timeline = [TimelineWindow(seconds=second, gb_s=gb_s) for second, gb_s in ((1, 11), (4, 0.1), (5, 12))]
    panel = canvas_of(make_result([make_point(timeline=timeline, limit_gb_s=12.5, status=status)])).axes[0]
    rates, edges_s, _ = panel.patches[0].get_data()
    assert (list(rates), list(edges_s)) == ([11, 0.1, 12], [0, 1, 4, 5])
    assert panel.lines[0].get_ydata()[0] == 12.5 < panel.get_ylim()[1]


def test_users_text_stays_text(canvas_of):
    labels = ["_a $\\nonsense{$", "<script>--&\x00\u6771"]
    canvas = canvas_of(*(make_result([make_point(), make_point(batch=2)], label=label) for label in labels))
    assert [text.get_text() for text in canvas.legends[0].texts] == [
        labels[0],
        "<script>--&\\x00\u6771",
        "reference copy",
    ]


def test_the_axis_is_block_size_unless_only_batch_varies():
    both = arrange([make_result(make_point(block_bytes=size, batch=n) for size in (8, 4) for n in (1, 2))])
    assert (both.axis.title, [series.name for series in both.series]) == ("block", ["batch 1", "batch 2"])
    assert [point.block_bytes for point in both.series[0].points] == [4, 8]
    assert arrange([make_result(make_point(batch=n) for n in (1, 2))]).axis.title == "batch"


def test_results_of_one_name_are_told_apart():
    chart = arrange([make_result([make_point()], label="same")] * 2)
    assert [series.name for series in chart.series] == ["same (1)", "same (2)"]


def test_failed_points_are_counted_but_not_drawn():
    points = [make_point(verified=False), make_point(batch=2, status="failed")]
    chart = arrange([make_result(points, status="failed")])
    assert [series.points for series in chart.series] == [points[:1]]
    assert chart.caption[0].endswith("run failed; 1 point failed; 1 point not verified")


@pytest.mark.parametrize(("name", "start"), [("p.PNG", b"\x89PNG"), ("p.svg", b"<?xml"), ("new/p.pdf", b"%PDF")])
def test_the_suffix_picks_the_format(tmp_path, capsys, name, start):
    run_plot(saved(tmp_path / "a.json", [make_point()]), saved(tmp_path / "b.json", []), "-o", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    assert "b.json has no measured point" in capsys.readouterr().err


def test_an_input_is_never_overwritten(tmp_path):
    source = saved(tmp_path / "r.json", [make_point()])
    (tmp_path / "link.png").symlink_to(source)
    for output in (source, tmp_path / "link.png"):
        with pytest.raises(UsageError, match="would overwrite"):
            run_plot(source, "-o", output)
    assert len(store.load(source).points) == 1


def test_nothing_to_plot_says_why(tmp_path):
    source = saved(tmp_path / "r.json", [make_point(status="skipped", reason="no GPU")])
    with pytest.raises(UsageError, match=r"nothing to plot: .*r\.json has no measured point \(no GPU\)"):
        run_plot(source, "-o", tmp_path / "p.png")
    assert not (tmp_path / "p.png").exists()


def test_what_a_transfer_keeps_is_plotted_against_what_the_gemm_keeps(canvas_of):
    def point(engine, kept_percent, gb_s):
        alone = {"alone_tflop_s": 600.0, "transfer_alone_gb_s": 50.0}
        beside = Beside(workload="decode", kept_percent=kept_percent, transfer_kept_percent=2 * gb_s, **alone)
        return make_point(engine=engine, beside_workload="decode", beside=beside, bandwidth_gb_s=gb_s)

    canvas = canvas_of(make_result([point("kernel", 20.0, 50.0), point("gather", 95.0, 48.0)]))
    (panel,) = [each for each in canvas.axes if each.get_title("left").startswith("What the transfer keeps")]
    assert [line.get_xydata().tolist() for line in panel.lines] == [[[20, 100]], [[95, 96]]]
    assert [text.get_text() for text in canvas.legends[0].get_texts()][:2] == ["kernel engine", "gather engine"]


def test_a_plot_carries_the_findings_that_put_its_figures_in_doubt(canvas_of):
    shaky = make_result((make_point(batch=n, repeats_gb_s=[2, 10, 18]) for n in (1, 2, 4)), label="shaky")
    debug, sound = make_result([make_point()], label="debug"), make_result([make_point()], label="sound")
    debug.build.mode = "debug"
    doubts = canvas_of(shaky, debug, sound).texts[-2].get_text()
    assert "shaky: In doubt, as the rate is unstable" in doubts and "from 2.00 to 18.0 GB/s" in doubts
    assert "debug: In doubt, as this is not a release build" in doubts and "sound" not in doubts
    assert not arrange([sound]).doubts


def test_a_plot_of_very_many_runs_stays_small_and_says_what_it_leaves_out(canvas_of):
    results = [make_result([make_point()], label=f"run{n}", started=f"{3000 - n}-01-01") for n in range(992)]
    for number, result in enumerate(results):
        result.build.mode, result.hosts[0].cpu_model = f"debug{number}", "long " * 1000
    canvas = canvas_of(*results)
    assert canvas.get_figheight() < 18
    assert [label.get_text() for label in canvas.axes[0].get_yticklabels()] == [f"run{n}" for n in range(24)]
    text = "\n".join(each.get_text() for each in canvas.texts)
    assert all(fact in text for fact in ("newest 24 of 992 runs", "16 more set-ups", "16 more findings"))


def test_overlaid_bars_of_one_case_stand_together():
    chart = arrange([make_result([make_point(), make_point(op="read")], label=label) for label in "ab"])
    assert [series.name for series in chart.series] == ["a, write", "b, write", "a, read", "b, read"]


def test_many_large_heat_maps_stand_side_by_side(canvas_of, monkeypatch):
    monkeypatch.setattr("xferbench.present.plot.heat_map._draw_map", lambda *_: None)  # slow, and the size is the same
    canvas = canvas_of(*[make_fleet(nodes(16), partners=2, slow="node3")] * 7)
    assert canvas.get_figheight() < 36
    assert "and 4 more: Suspect: node3" in canvas.texts[-2].get_text()
    assert "first 12 of 14 maps" in canvas.texts[-1].get_text()


def test_results_of_two_kinds_are_refused_by_name():
    with pytest.raises(UsageError, match="one plot holds one kind of result, and these are sweep and cluster"):
        arrange([make_result([make_point()]), make_fleet(nodes(4))])
