import csv
import io
import itertools
import json
import re

import pytest
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families

from tests.fixtures.fleets import make_fleet, nodes
from xferbench.cli.main import commands
from xferbench.cli.output import Output
from xferbench.errors import RunError, UsageError
from xferbench.judge.assess import judge_result
from xferbench.kinds.cluster.view import VIEW
from xferbench.present import progress
from xferbench.present.table import format_table
from xferbench.results import store
from xferbench.results.model import FabricFacts, Suspect

ODD_NAME = '=<b>"x"\\\x1b\n$y$'


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs a command in this process, on results and words. Gives its output, and its error if it fails."""
    monkeypatch.setattr("xferbench.interrupts.release", lambda: None)

    def run(*arguments):
        words = [each if isinstance(each, str) else str(tmp_path / f"{n}.json") for n, each in enumerate(arguments)]
        for word, each in zip(words, arguments, strict=True):
            if word is not each:
                store.save(each, tmp_path / word)
        try:
            commands.main(words, standalone_mode=False)
        except RunError as error:
            return f"{capsys.readouterr().out}error: {error}"
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(("slow", "status", "start"), [("node7", 1, "1 suspect;"), (None, 0, "12 hosts joined;")])
def test_the_suspects_come_first_and_decide_the_status(tmp_path, capsys, slow, status, start):
    result, output = make_fleet(nodes(12), slow=slow), Output(tmp_path / "r.json")
    output.planned(result, result.points, 1)
    for point in result.points:
        output.finished(point)
    assert output.conclude(result) == status
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Verdict: ") and f"; {start}" in lines[0]
    assert any("mlx5_1 on node7" in line for line in lines[:8]) == bool(slow)
    assert len(lines) < 40


def test_the_table_makes_room_for_slow_rates():
    result = make_fleet(nodes(3))
    for point, gb_s in zip(result.points[::2], itertools.cycle([0.000199, 0.00497, 47])):
        point.bandwidth_gb_s, point.limit_gb_s = gb_s, gb_s * 1.01
    header, *rows = format_table(result).split("\n\n")[1].splitlines()
    assert all(row[header.index("GB/s") + 4 :].startswith("  ") for row in rows)
    assert {row.index("yes") for row in rows} == {header.index("verified")}


@pytest.mark.parametrize(
    ("parts", "name", "remedy"),
    [
        ({"host": "node1", "peer": "node2", "nic": "eth0"}, "node1 and node2 on eth0", "switch ports"),
        ({"host": "node1", "peer": "node1", "gpu": 2}, "GPU 2 to another GPU", "the two GPUs"),
        ({"nic": "eth0"}, "the whole fleet on eth0", "what the hosts share"),
    ],
)
def test_each_sort_of_link_has_its_own_remedy(parts, name, remedy):
    result = make_fleet(nodes(2))
    result.suspects = [Suspect(kind="link", evidence="slow", **parts)]
    (part,) = [part for part in judge_result(result).parts if part.status == "fail"]
    assert part.name == name and remedy in part.remedy


def test_a_run_is_complete_despite_a_failed_pair_but_not_if_too_few_joined(run):
    finished = structs.replace(make_fleet(nodes(3)), status="failed")
    finished.points[0].status = "failed"
    absent = Suspect(kind="unreachable", host="node2", evidence="never joined")
    unstarted = structs.replace(finished, points=[], suspects=[absent])
    assert "cluster_complete 1" in run("report", finished, "--format", "prometheus")
    assert "cluster_complete 0" in run("report", unstarted, "--format", "prometheus")


def test_progress_says_the_time_left(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", iter([0, 100]).__next__)
    bar = progress.Progress(40, io.StringIO())
    bar.done_steps = 10
    assert bar.words() == "10/40  100 s, about 5 min left"


def test_each_rail_has_a_map_of_senders_by_receivers():
    first, second = VIEW.grids_of(make_fleet(nodes(12), slow="node7"))
    assert (first.title, second.title, first.rows) == ("mlx5_0", "mlx5_1", nodes(12))
    assert {cell for cell, gb_s in second.cells.items() if gb_s < 30} == {
        ("node7", n) for n in nodes(12) if n != "node7"
    }
    assert min(first.cells.values()) > 40


def test_a_large_fleets_map_is_small_and_still_names_the_slow_host():
    (grid,) = VIEW.grids_of(make_fleet(nodes(1024), rails=1, partners=3, slow="node517"))
    assert len(grid.rows) == 33
    assert {sender for (sender, _), gb_s in grid.cells.items() if gb_s < 30} == {"node517"}


def test_the_page_leads_with_the_suspects_host_and_paints_its_row_strongest(run):
    result = make_fleet(nodes(6), slow="node3")
    result.hosts[2] = structs.replace(result.hosts[2], kernel="5.4-of-the-suspect")
    result.points[0].status = "failed"
    page = run("report", result, "--format", "html")
    assert page.index("Suspect: node3 mlx5_1") < page.index("5.4-of-the-suspect") < page.index("Heat maps")
    healthy, faulty = page.split('<table class="map">')[1:]
    assert re.findall(r",([\d.]+)\)\">failed", healthy) == ["1.00"] and 'class="suspect"' not in healthy
    for row in faulty.partition("</table>")[0].split("<tr")[2:]:
        shades = [float(shade) for shade in re.findall(r"rgba\(192,49,31,([\d.]+)\)", row)]
        assert min(shades) > 0.9 if 'class="suspect">node3' in row else max(shades) < 0.1


def test_a_map_is_ordered_by_leaf():
    result = make_fleet(nodes(4), rails=1)
    result.fabric = FabricFacts(leaves={"leaf10": ["node3", "node1"], "leaf2": ["node2", "node4"]})
    (grid,) = VIEW.grids_of(result)
    assert (grid.rows, grid.sections) == (["node2", "node4", "node1", "node3"], {"node2": "leaf2", "node1": "leaf10"})


def test_exports(run):
    result = make_fleet(nodes(4), slow="node3")
    result.suspects += [
        Suspect(kind="link", host="node4", peer="node1", evidence="slow"),
        Suspect(kind="unreachable", host="rank 5", evidence="never joined"),
    ]
    assert run("report", result, "--format", "exclude") == "node1,node3,node4\n"
    assert run("report", make_fleet(nodes(2)), "--format", "exclude") == "\n"
    families = text_string_to_metric_families(run("report", result, "--format", "prometheus"))
    samples = {family.name.removeprefix("xferbench_cluster_"): family.samples for family in families}
    assert [each.labels["host"] for each in samples["host_suspect"] if not each.value] == ["node2"]
    (slow,) = [each for each in samples["bandwidth_bytes_per_second"] if each.value < 40e9]
    assert [slow.labels[name] for name in ("host", "nic", "direction")] == ["node3", "mlx5_1", "send"]
    assert slow.value == pytest.approx(23.5e9, rel=0.02)
    with pytest.raises(UsageError, match="prometheus"):
        run("report", result, "--format", "prometeus")


def test_host_names_stay_text(run):
    result = make_fleet([ODD_NAME, "b", "c"], slow=ODD_NAME)
    texts = {name: run("report", result, "--format", name) for name in ("table", "html", "markdown", "csv", "exclude")}
    assert not any("\x1b" in text for text in texts.values())
    assert '<b>"x"' not in texts["html"] + texts["exclude"]
    assert next(csv.DictReader(io.StringIO(texts["csv"])))["initiator_host"].startswith("'=<b>")
    families = text_string_to_metric_families(run("report", result, "--format", "prometheus"))
    assert ODD_NAME in {sample.labels.get("host") for family in families for sample in family.samples}


def test_compare_finds_the_pairs_that_slowed_though_a_host_has_left(run):
    now = structs.replace(make_fleet(nodes(7), slow="node3", share=0.85, seed=1), suspects=[])
    text = run("compare", make_fleet(nodes(8)), now, "--format", "json")
    comparison = json.loads(text.rpartition("error:")[0])
    slower = [point["new_case"] for point in comparison["points"] if point["verdict"] == "slower"]
    assert [(case["initiator_host"], case["initiator_nic"]) for case in slower] == [("node3", "mlx5_1")] * 12
    assert (comparison["absent_hosts"], comparison["failures"]) == (["node8"], ["12 points slower", "1 part slower"])
    assert comparison["routes"] == []
    assert run("compare", make_fleet(nodes(8)), make_fleet(nodes(8), seed=1)).endswith("PASSED\n")


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_compare_names_the_one_nic_that_lost_a_little(run, seed):
    now = structs.replace(make_fleet(nodes(8), slow="node3", share=0.92, seed=seed), suspects=[])
    text = run("compare", make_fleet(nodes(8)), now)
    (row,) = [line.split() for line in text.splitlines() if "SLOWER" in line]
    assert row[:3] == ["node3", "mlx5_1", "sends"] and float(row[5].strip("%")) == pytest.approx(-8, abs=1)
    assert "64 B" not in text and "16 parts: 1 slower, 15 same" in text and "1 part slower" in text


def test_compare_blames_no_partner_of_a_slow_nic_and_still_shows_a_slow_link(run):
    now = make_fleet(nodes(8), slow="node3", seed=1)
    for point in now.points:
        if point.test[:3] == ("node5", "node6", "mlx5_0"):
            point.bandwidth_gb_s /= 2
    lines = run("compare", make_fleet(nodes(8)), now).splitlines()
    rows = [line.split()[:2] for line in lines if "%" in line and ("SLOWER" in line or "FAILED" in line)]
    assert rows == [["node3", "mlx5_1"], ["node5", "node6"]]


def test_compare_with_a_few_of_the_hosts_shows_the_repair_and_claims_no_other(run):
    before = make_fleet(nodes(12), slow="node3")
    before.suspects.append(Suspect(kind="nic", host="node9", nic="mlx5_0", evidence="is down"))
    comparison = json.loads(run("compare", before, make_fleet(nodes(4), seed=1), "--format", "json"))
    changed = [(part["host"], part["name"], part["verdict"]) for part in comparison["parts"][:2]]
    assert changed == [("node9", "mlx5_0", "not retested"), ("node3", "mlx5_1", "mended")]
    assert comparison["parts"][1]["change_percent"] == pytest.approx(100, abs=3)
    assert {part["verdict"] for part in comparison["parts"][2:]} == {"same"}


def test_floors_hold_each_pair_and_a_second_look_replaces_the_first(run, tmp_path):
    def check(result, hostname="*"):
        floor = f'[[floor]]\nhostname = "{hostname}"\nblock_size = "64M"\nmin_limit_percent = 80\n'
        (tmp_path / "floors.toml").write_text(floor)
        return run("compare", result, "--floors", str(tmp_path / "floors.toml"))

    result = make_fleet(nodes(4), slow="node3")
    assert "has 1 suspect" in check(result)
    result.suspects = []
    assert "24 floor checks: 3 below" in check(result)
    assert "12 floor checks: 1 below" in check(result, "node1")
    result.points += [structs.replace(point, stage="retest") for point in make_fleet(nodes(4)).points]
    assert check(result).endswith("24 floor checks: 24 met\nPASSED\n")
