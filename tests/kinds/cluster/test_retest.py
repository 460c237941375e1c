"""`cluster --retest` on simulated fleets: a first run with a fault, and a second with or without it."""

import pytest

import xferbench
from benchmarks.cluster_simulation import LeafSpine, SimulatedFleet, simulate, stocks_of
from tests.fixtures.samples import make_point, make_result
from xferbench.cli.main import commands
from xferbench.errors import UsageError
from xferbench.judge.fleet import excluded_hosts
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.retest import read_earlier
from xferbench.present.verdict import word_verdict
from xferbench.results import store


def halve(where):
    def spoil(point):
        if where(point):
            point.bandwidth_gb_s /= 2

    return {"spoil": spoil}


def on(point, host):
    return host in (point.sender, point.receiver)


def leaves(slow=None, spines=1):
    return {"fabric": LeafSpine(3, spines, 1, slow or {})}


NIC = halve(lambda p: p.sender == "node4" and p.rail == "mlx5_1")
FAULTS = {
    "nic": (NIC, {}),
    "host": (halve(lambda p: on(p, "node4") and not p.is_own), {}),
    "link": (halve(lambda p: on(p, "node1") and on(p, "node7") and p.rail == "mlx5_0"), {}),
    "gpu": ({"slow_gpu": ("node4", 1), "gpus": 2}, {"gpus": 2}),
    "intermittent": (halve(lambda p: on(p, "node4") and p.rail == "mlx5_0" and p.step % 3 == 0), {}),
    "unreachable": ({"lost": ["node4"]}, {}),
    "mtu": ({"odd_mtu": "node4"}, {}),
    "fleet": (halve(lambda p: not p.is_own), {}),
    "switch": (leaves({(1, 0): 0.25}), leaves()),
    "switch-given": (leaves({(1, 0): 0.25}) | {"is_given": True}, leaves()),
    "path": (leaves({(1, 0): 0.25}, spines=2) | {"is_given": True}, leaves(spines=2)),
}


@pytest.fixture
def run(tmp_path):
    """Runs on nine hosts. Each run but the first is a retest of the one before."""
    paths = []

    def run(
        spoil=lambda point: None, fabric=None, is_given=False, gpus=0, lost=(), without=(), odd_mtu=None, slow_gpu=None
    ):
        stocks = {name: stock for name, stock in stocks_of(9, 2, gpus).items() if name not in (*lost, *without)}
        for name, stock in stocks.items():
            stock.host.ports[0].mtu_bytes = 1500 if name == odd_mtu else 9000
        fleet = SimulatedFleet(spoil, len(paths), fabric)
        fleet.gpu_share = lambda *gpu: 0.5 if gpu == slow_gpu else 1
        fleet.lost = dict.fromkeys(lost, "never joined")
        options = {"retest": str(paths[-1])} if paths else {"block_size": "64M"}
        paths.append(tmp_path / f"{len(paths)}.json")
        return simulate(stocks, fleet, paths[-1], fabric.switches([*stocks]) if is_given else None, **options)[0]

    return run


def states(result):
    return [finding.code for finding in result.verdict.findings if finding.code.endswith(("mended", "cleared"))]


def test_a_retest_that_was_killed_clears_no_gpu(run):
    run(**FAULTS["gpu"][0])
    result = run(gpus=2)
    result.status = "running"
    assert states(result) == ["not-cleared"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_suspect_of_any_kind_is_mended_only_once_it_is(run, fault):
    broken, healthy = FAULTS[fault]
    first = run(**broken)
    assert (count := len(first.suspects)) == (2 if fault in ("fleet", "path") else 1)  # those are named on each rail
    again = run(**broken | {"is_given": False})
    assert (states(again), again.verdict.outcome) == (["not-mended"] * count, "fail")
    assert excluded_hosts(again, again.verdict) == excluded_hosts(first, first.verdict)
    mended = run(**healthy)
    assert (states(mended), mended.verdict.outcome) == (["mended"] * count, "pass")
    assert len(mended.points) < len(first.points) or fault == "path"


def test_only_the_suspects_rail_and_three_partners_are_measured_and_compare_shows_the_repair(run):
    first, mended = run(**NIC), run()
    assert word_verdict(first).scope == ["passed: 17 NICs"]
    assert (len(mended.hosts), {point.rail for point in mended.points}) == (4, {"mlx5_1"})
    comparison = xferbench.compare(first, mended)
    assert comparison.outcome == "pass" and "missing" not in str(comparison)
    assert [(c.part.host, c.part.name, c.verdict) for c in comparison.parts if c.verdict != "same"] == [
        ("node4", "mlx5_1", "mended")
    ]


def test_partners_that_have_slowed_too_clear_nobody(run):
    run(**halve(lambda p: p.sender == "node4" and p.rail == "mlx5_1"))

    def slow_with_a_lower_limit(point):
        point.bandwidth_gb_s, point.limit_gb_s = point.bandwidth_gb_s / 2, point.limit_gb_s / 2

    result = run(slow_with_a_lower_limit)
    assert (states(result), result.verdict.outcome) == (["not-cleared"], "inconclusive")
    assert excluded_hosts(result, result.verdict) == {"node4"}


def test_a_suspect_that_takes_no_part_stays_excluded_until_a_later_retest(run):
    run(**halve(lambda p: p.sender in ("node4", "node6") and p.rail == "mlx5_1"))
    result = run(without=["node6"])
    assert (states(result), result.verdict.outcome) == (["mended", "not-cleared"], "inconclusive")
    assert excluded_hosts(result, result.verdict) == {"node6"}
    assert states(run()) == ["mended"]


def test_a_retest_without_any_suspect_is_refused(run):
    run(**NIC)
    with pytest.raises(UsageError, match="the suspects are on node4"):
        run(without=["node4"])


def test_the_earlier_options_apply_unless_others_are_given(run, tmp_path):
    first = run(**NIC)
    first.options |= {"link_gbit_s": ["400"], "hosts": ["old"], "pattern": ["incast"]}
    store.save(first, path := tmp_path / "first.json")
    _, options = read_earlier(ClusterOptions(retest=path, max_block_size="1M", backend="tcp"))
    assert (options.link_gbit_s, options.device_list, options.backend) == (400, ("all",), ("tcp",))
    assert (options.block_size, options.hosts, options.pattern) == ((), None, "pairs")


def test_a_file_with_nothing_to_retest_is_refused(run, tmp_path):
    for result, cause in ((run(), "has no suspects"), (make_result([make_point()]), "not of cluster")):
        store.save(result, path := tmp_path / "first.json")
        with pytest.raises(UsageError, match=cause):
            read_earlier(ClusterOptions(retest=path))


def test_no_output_replaces_the_earlier_result(run, tmp_path, monkeypatch):
    monkeypatch.setattr("xferbench.interrupts.release", lambda: None)
    run(**NIC)
    before = (path := tmp_path / "0.json").read_bytes()
    with pytest.raises(UsageError, match=r"0\.json"):
        commands.main(["cluster", "--retest", str(path), "-o", str(path)], standalone_mode=False)
    assert path.read_bytes() == before
