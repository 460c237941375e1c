"""Which points are one case, and which may be pooled."""

import dataclasses
from pathlib import Path

import pytest

from tests.fixtures.comparing import point, save
from tests.fixtures.nixlbench_logs import log
from tests.fixtures.samples import make_result
from xferbench import Sweep, settings
from xferbench.judge.identity import Conditions
from xferbench.present.report.runs import RecordedRun
from xferbench.present.report.trends import find_histories
from xferbench.results import store
from xferbench.results.model import SweepPoint


def command(**options):
    return ["xferbench", "run", *Sweep(**options).arguments()]


def save_on(name, hostnames, rate, day=1):
    result = make_result([point(rate)], started=f"2026-01-{day:02}T00:00:00Z")
    for host, hostname in zip(result.hosts, hostnames, strict=True):
        host.hostname = hostname
    Path(name).parent.mkdir(exist_ok=True)
    store.save(result, name)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"storage_enable_direct": True}),
        ({}, {"storage_sync": True}),
        ({"num_initiator_dev": 2, "num_target_dev": 2}, {"num_initiator_dev": 4, "num_target_dev": 4}),
        ({"device_list": "nic0"}, {"device_list": "nic0,nic1"}),
        ({"backend_param": "rails=1"}, {"backend_param": "rails=2"}),
        ({}, {"total_buffer_size": "1M"}),
    ],
)
def test_runs_with_other_options_are_other_cases(compare, one, other):
    save("both/a.json", [point(11)], command=command(**one))
    save("both/b.json", [point(21)], command=command(**other))
    outcome = compare("both/a.json both/b.json")
    assert outcome.verdicts == ["new", "missing"]
    assert f"--ignore {','.join(other)} matches" in outcome.stderr
    assert compare("both/a.json both/b.json --ignore", ",".join(other)).verdicts == ["faster"]
    assert [each["new"] for each in compare("both both").points] == [11, 21]


def test_how_long_and_how_often_it_was_measured_makes_no_other_case(compare):
    save("a.json", [point()], command=command(block_size="4K", backend_param=["a=1", "secret_key=x"]))
    lengths = {"repeats": 5, "measure_time": 1, "seed": 7, "timeout": 9, "no_ceiling": True, "link_gbit_s": 100}
    save("b.json", [point()], command=command(**lengths, backend_param=["secret_key=hunter2", "a=1"]))
    outcome = compare("a.json b.json")
    assert outcome.verdicts == ["same"]
    assert "hunter2" not in outcome.stdout


def test_a_new_option_is_part_of_the_identity_by_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(Sweep):
        turbo: bool = settings.setting(False, settings.flag, "", "")

    results = (make_result([], options=Later(turbo=turbo).texts()) for turbo in (False, True))
    assert [Conditions.of(result, Later, SweepPoint).case["turbo"] for result in results] == [False, True]


def test_tables_of_other_devices_are_other_cases_and_the_default_matches_ours(compare):
    Path("rails.log").write_text(log(11, device_list="nic0") + log(21, device_list="all", total_buffer_size=1 << 33))
    assert [each["new"] for each in compare("rails.log rails.log").points] == [11, 22, 21, 42]
    save("ours.json", [point()], command=command(total_buffer_size="1M"))
    assert [each["base"] for each in compare("rails.log ours.json").points if each["new"]] == [21]


def test_each_host_pair_is_held_to_the_floor_and_is_a_series_of_its_own(compare):
    for number in range(12):
        for day in (1, 2):
            save_on(f"fleet/{number:02}-{day}.json", ("hub", f"n{number}"), 0.048 if number < 3 else 0.68, day)
    Path("floors.toml").write_text("[[floor]]\nmin_gb_s = 0.2")
    outcome = compare("fleet --floors floors.toml")
    assert (outcome.status, outcome.verdicts) == (1, ["below"] * 3 + ["met"] * 9)
    assert "on hub and n2" in compare("fleet --floors floors.toml", data_format="table").stdout
    (history,) = find_histories([RecordedRun(path, store.load(path)) for path in Path("fleet").iterdir()])
    names, runs, *_ = zip(*history.trends.table.rows, strict=True)
    assert runs == ("2",) * 12
    assert len(set(names)) == 12


def test_a_base_from_the_same_hosts_is_preferred_and_another_is_warned_of(compare):
    save_on("base/a.json", "aa", 10, day=1)
    save_on("base/b.json", "bb", 20, day=2)
    save_on("a.json", "aa", 10, day=3)
    save_on("c.json", "cc", 10, day=3)
    outcome = compare("base a.json")
    assert (outcome.status, outcome.verdicts, outcome.warnings) == (0, ["same"], [])
    outcome = compare("base c.json")
    assert (outcome.verdicts, outcome.warnings) == (
        ["slower"],
        ["1 point measured elsewhere: on b in BASE, on c in NEW"],
    )


def test_a_host_that_a_fleet_lacks_is_listed_and_not_missing(compare):
    for folder, hosts in (("old", "abc"), ("new", "ab")):
        for host in hosts:
            save_on(f"{folder}/{host}.json", host * 2, 10)
    outcome = compare("old new")
    assert (outcome.status, outcome.verdicts, outcome.absent_hosts) == (0, ["same", "same"], ["c"])
    assert "1 host of BASE took no part in NEW: c" in compare("old new", data_format="table").stdout
