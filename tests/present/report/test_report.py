import base64
import csv
import io
import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from msgspec import structs

from tests.fixtures.findings import VRAM, line, on_server, retyped
from tests.fixtures.fleets import make_fleet
from tests.fixtures.judged import healthy_result
from tests.fixtures.samples import SIZES, make_point, make_result
from xferbench.cli.report import report
from xferbench.errors import RunError, UsageError
from xferbench.kinds.alltoall.point import Phase
from xferbench.present.hardware import describe_machines
from xferbench.present.plot import draw
from xferbench.results import store
from xferbench.results.kinds import KINDS
from xferbench.results.model import Latency
from xferbench.system.facts import Build

MARKUP = "=<script>x</script> **b** [a](http://e.test) | `c` $\\frac{$ &amp; www.e.test"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        report.main([str(argument) for argument in arguments], standalone_mode=False)
        run.stdout, run.stderr = capsys.readouterr()
        return Path(arguments[-1]).read_text() if "-o" in arguments else run.stdout

    return run


def save(name, result, day=2, commit=None):
    result.started, result.build.commit = f"2025-01-{day:02}T03:04:05Z", commit
    Path(name).parent.mkdir(exist_ok=True)
    store.save(result, name)
    return name


def gemm(tflops, **fields):
    shape = {"device": "cuda", "ranks": 8, "m": 16384, "n": 16384, "k": 16384, "datatype": "fp16", "verified": True}
    points = [
        KINDS["gemm-scatter"].point(method=method, tflops=rate, total_ms=8800 / rate, **shape)
        for method, rate in (("torch", tflops / 2), ("fused", tflops))
    ]
    return make_result(points, kind="gemm-scatter", **fields)


def every_kind():
    phase = Phase(
        bytes=1, off_rank_bytes=1, time_us=9, latency_us=Latency(samples=1, mean=9), bandwidth_gb_s=77, off_rank_gb_s=7
    )
    moe = {"device": "cuda", "ranks": 2, "tokens": 128, "hidden": 8, "experts": 4, "top_k": 2, "dtype": "bf16"}
    kv = {"model": "llama", "tokens": 1000, "page_size": 16, "kv_dtype": "bf16", "ms_per_request": 4.25}
    points = {
        "sweep": line(),
        "kv": [retyped(make_point(), KINDS["kv"].point, **kv)],
        "matrix": [retyped(make_point(**VRAM, target_device=far), KINDS["matrix"].point) for far in range(2)],
        "alltoall": [KINDS["alltoall"].point(method="graph", dispatch=phase, combine=phase, total_us=18, **moe)],
        "gemm-scatter": gemm(600).points,
        "collective": healthy_result("collective").points,
        "check": healthy_result("check").points[:3],
        "cluster": make_fleet(["a", "b"]).points,
    }
    return [make_result(points[kind], kind=kind) for kind in KINDS]


def test_the_page_is_complete_and_needs_nothing_else(show):
    points = [
        make_point(block_bytes=size, batch=batch, bandwidth_gb_s=8 + batch, warnings=["look here"] * (batch == 2))
        for batch in (1, 2)
        for size in SIZES[:3]
    ]
    points += [
        make_point(op="read", status="failed", reason="wrong data"),
        make_point(status="skipped", reason="no GPU"),
    ]
    result = on_server(points)
    result.command, result.ci_url = ["xferbench", "run", "--label", "a b"], "https://ci.test/1"
    result.hosts[1].hostname, result.hosts[1].build = "node8", Build(version="0.1.0", mode="debug")
    page = Page(show(save("r.json", result), "-o", "r.html"))
    in_order = ["; 6 points verified", "Finding: this is not a release build", "batch \\ block", "look here",
                "FAILED: wrong data", "no GPU",
                "xferbench run --label 'a b'", "Machine: init", "Machine: target"]  # fmt: skip
    assert sorted(in_order, key=page.text.index) == in_order
    (image,) = page.all("img")
    assert base64.b64decode(image["src"].removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    assert sum("background" in cell.get("style", "") for cell in page.all("td")) == 6
    assert [link["href"] for link in page.all("a")] == ["https://ci.test/1"]
    assert not page.all("script") + page.all("link") and "url(" not in page.text


@pytest.mark.parametrize("name", ["r.html", "r.MD", "r.txt", "r.csv"])
def test_any_mix_of_kinds_and_runs_that_measured_nothing(show, name):
    for result in every_kind():
        save(f"runs/{result.kind}.json", result)
    save("runs/empty.json", make_result([], status="failed", error="no target answered", hosts=[]))
    text = show("runs", "-o", name)
    if name == "r.csv":
        assert {row["run.kind"] for row in csv.DictReader(io.StringIO(text))} == set(KINDS)
    else:
        assert all(fact in text for fact in ("10.0 GB/s", "4.25 ms", "77.0 GB/s", "600 TFLOPS", "no target answered"))
        assert text.count("Verdict: ") == len(KINDS) + 1 and "each pair by itself" in text


def test_markup_and_formulas_stay_text(show):
    points = [*line(path=MARKUP, bandwidth_gb_s=1, warnings=[MARKUP]), make_point(status="skipped", reason=MARKUP)]
    result = make_result(
        points, label=MARKUP, error=MARKUP + "\x1b[2J\n# x", ci_url="javascript:x", command=["```", MARKUP]
    )
    for host in result.hosts:
        host.hostname = host.cpu_model = host.role = MARKUP
    for day in (1, 2):
        save(f"runs/<i>{day}.json", result, day, commit=MARKUP)
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(show("runs", "-o", "r.md"))
    for page in Page(show("runs", "-o", "r.html")), Page(markdown):
        assert page.text.count("<script>") == page.text.count(MARKUP) > 15
        assert not page.all("script") + page.all("i") + page.all("em") and len(page.all("h1")) == 1
        assert all(link["href"].startswith("#") for link in page.all("a"))
    assert "www.e" not in show("runs", "-o", "r.md").partition("```")[0]  # GitHub would link it
    row = next(csv.DictReader(io.StringIO(show("runs", "-o", "r.csv"))))
    assert row["path"] == row["run.label"] == f"'{MARKUP}"
    assert "\x1b" not in show("runs")


def test_latest_answers_from_the_newest_successful_run(show):
    save("runs/z.json", gemm(500), day=1, commit="aaa")
    save("runs/m.json", gemm(640, ci_url="https://ci.test/7"), day=3, commit="bbb")
    save("runs/a.json", gemm(900, status="failed"), day=4)
    save("runs/sweep.json", make_result(line()), day=5)
    text = show("runs", "--latest", "--kind", "GEMM_scatter")
    facts = ["640 TFLOPS", "2025-01-03", "not measured now", "bbb", "H100", "M 16384", "https://ci.test/7"]
    assert all(fact in text for fact in facts)
    assert not any(other in text for other in ("500", "900", "sweep"))
    assert [run["file"] for run in json.loads(show("runs", "--latest", "--format", "json"))] == [
        "runs/sweep.json", "runs/m.json",
    ]  # fmt: skip
    on_cpus = gemm(0.1)
    for host in on_cpus.hosts:
        host.gpus = []
    save("runs/cpu.json", on_cpus, day=6)
    assert "H100 80GB HBM3: runs/m.json" in show("runs", "--latest", "--kind", "gemm-scatter")


def test_latest_says_so_if_only_failed_runs_have_the_format(show):
    save("runs/fleet.json", structs.replace(make_fleet(["node1", "node2"]), status="failed"))
    save("runs/sweep.json", make_result(line()))
    with pytest.raises(RunError, match="no successful run has the format exclude"):
        show("runs", "--latest", "--format", "exclude")


def test_a_trend_sets_like_beside_like(show):
    def record(name, day, rate_gb_s, hostname="node7", **fields):
        result = make_result([make_point(bandwidth_gb_s=rate_gb_s, **fields), make_point(block_bytes=1000 + day)])
        result.hosts[0].hostname = hostname
        return save(f"runs/{name}.json", result, day, commit=name) and result

    for name, day, rate_gb_s in (("c", 1, 10), ("b", 2, 10), ("a", 9, 5)):
        record(name, day, rate_gb_s)
    record("hot", 3, 99, cache="hot")
    record("elsewhere", 8, 99, hostname="node8")
    record("shared", 4, 99, shared_gpu=True)
    record("wrong", 5, 99, status="failed")
    other_cpu, debug = record("cpu", 6, 99), record("debug", 7, 99)
    other_cpu.hosts[0].cpu_model = other_cpu.hosts[1].cpu_model = "EPYC"
    debug.build.mode = "debug"
    save("runs/cpu.json", other_cpu, 6)
    save("runs/debug.json", debug, 7)
    _, trend = show("runs").split("== Trend: ")
    assert "3 runs from 2025-01-01 03:04 UTC (commit c) to 2025-01-09 03:04 UTC (commit a)" in trend
    (row,) = [row for row in trend.splitlines() if row.startswith("block")]
    assert "██▁ 10.0 to 5.00 (-50%)" in row and "0.410 to 0.410 (+0%)" in row


def test_of_a_folders_repeated_runs_the_newest_is_shown_in_full_but_named_files_all_are(show):
    names = [save(f"runs/{day}.json", make_result(line()), day) for day in (1, 2)]
    assert "== sweep: 2.json" in show("runs") and "== sweep: 1.json" not in show.stdout and "1 older run" in show.stdout
    assert show(*names).count("== sweep: ") == 2


def test_a_large_sweep_keeps_every_row_and_says_what_its_plot_leaves_out(show):
    points = [make_point(block_bytes=size, batch=batch) for batch in range(1, 66) for size in range(1, 66)]
    source = show(save("r.json", make_result(points)), "-o", "r.html")
    assert source.count("memcpy, huge pages") == 65 * 65
    assert "24 of 65 cases" in source and "too many or too large" in source


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer"),
        (lambda text: '{"name": "a package"}', "not an xferbench result file"),
    ],
)
def test_a_damaged_file_is_named_and_in_a_folder_hides_no_other(show, damage, complaint):
    good = save("runs/good.json", make_result(line()))
    Path("runs/bad.json").write_text(damage(Path(good).read_text()))
    with pytest.raises(UsageError, match=f"runs/bad.json .*{complaint}"):
        show("runs/bad.json")
    assert "good.json" in show("runs")
    assert (complaint in show.stderr) == ("xferbench" not in complaint)  # other files belong in a folder too


@pytest.mark.parametrize(
    ("arguments", "error", "complaint"),
    [
        ("r.json -o r.pdf", UsageError, "format"),
        ("r.json --format csv -o r.json", UsageError, "overwrite"),
        ("r.json --kind gemm", UsageError, "did you mean"),
        ("r.json --kind kv", RunError, "no recorded run of kind kv; those found are sweep"),
        ("r.json --latest", RunError, "no successful run"),
    ],
)
def test_what_cannot_be_answered_says_why(show, arguments, error, complaint):
    save("r.json", make_result(line(), status="interrupted"))
    with pytest.raises(error, match=complaint):
        show(*arguments.split())
    assert store.load("r.json").points


def test_a_real_run_is_reported_with_the_command_that_repeats_it(cli):
    measured = cli("run --backend shm --block-size 4K,8K --total-buffer-size 1M --num-iter 4")
    outcome = cli("report", measured.output)
    assert outcome.status == 0 and "xferbench run --backend shm --block-size 4096,8192" in outcome.stdout
    assert measured.stdout.partition("Verdict")[2] in outcome.stdout


def repeated(rate_gb_s, hostname="node7", sizes=SIZES[:2], **fields):
    repeats = [rate_gb_s * share for share in (0.999, 1, 1, 1, 1.001)]
    result = make_result(
        make_point(block_bytes=size, bandwidth_gb_s=rate_gb_s, repeats_gb_s=repeats, **fields) for size in sizes
    )
    for host in result.hosts:
        host.hostname = hostname
    return result


@pytest.fixture
def charts(monkeypatch):
    drawn = []
    monkeypatch.setattr(draw, "render_chart", lambda chart, _: drawn.append(chart) or b"png")
    return drawn


@pytest.mark.parametrize("name", ["r.html", "r.md", "r.txt"])
def test_runs_of_the_same_cases_show_their_difference(show, charts, name):
    new, old = save("new.json", repeated(5, sizes=SIZES[:3]), 2), save("old.json", repeated(10), 1)
    other = save("other.json", repeated(7, op="read"), 3)
    text = show(new, old, other, "-o", name).replace("\\", "")
    assert text.count("Difference: ") == 1 and "new.json against old.json" in text
    assert "2 slower, 1 new" in text and text.count("-50.0%") >= 2
    if name == "r.html":
        rates = {one.name: [point.bandwidth_gb_s for point in one.points] for one in charts[0].series}
        assert rates == {"old.json": [10, 10], "new.json": [5, 5]}


def test_runs_on_other_hosts_are_compared_one_by_one(show):
    for day, rate_gb_s in enumerate((99, 40, 20, 10, 10), 1):
        save(f"runs/{day}.json", repeated(rate_gb_s, hostname=f"node{day}"), day)
    differences = show("runs").partition("== sweep")[0].split("5.json against ")
    assert "Left out: 1 more run" in differences[0]
    for text, day, change in zip(differences[1:], (2, 3, 4), ("-75.0%", "-50.0%", "+0.0%"), strict=True):
        assert text.startswith(f"{day}.json") and f"node{day}" in text and change in text and "5/5" in text


def test_every_kind_is_overlaid_and_a_crowded_overlay_keeps_both_runs_of_a_case(show, charts):
    for day in (1, 2):
        for result in every_kind():
            if result.kind == "sweep":
                result.points = [make_point(block_bytes=size, batch=n) for size in SIZES[:2] for n in range(1, 21)]
            save(f"runs/{result.kind}{day}.json", result, day)
    source = show("runs", "-o", "r.html")
    assert source.count("Difference: ") == len(KINDS) and "12 of 20 cases" in source
    (sweep,) = [chart for chart in charts if chart.is_overlay and len(chart.series) == 24]
    assert len({one.parts[1:] for one in sweep.series}) == 12


@pytest.mark.parametrize(("count", "names"), [(2, ["member n0", "member n1"]), (3, ["n0, one of 3 alike"])])
def test_the_members_of_a_small_fleet_are_named_or_described_once(count, names):
    host = make_result([]).hosts[0]
    hosts = [structs.replace(host, role="member", hostname=f"n{number}") for number in range(count)]
    assert list(describe_machines(hosts)) == names
