"""`xferbench check` as a command, on the stand-in GPU driver and RDMA devices."""

import itertools
import re
import subprocess
from unittest.mock import Mock

import pytest
from msgspec import structs

import xferbench
from tests.fixtures.harness import ROOT
from tests.fixtures.judged import checked, server
from xferbench.errors import UsageError
from xferbench.judge.fleet_checks import slower_than_the_fleet
from xferbench.kinds.check import runner, worker
from xferbench.kinds.check.options import CheckOptions
from xferbench.kinds.check.steps import steps_for
from xferbench.present.view import view_of
from xferbench.results import store
from xferbench.system.facts import Gpu, Host


def with_gpus(count):
    gpus = [Gpu(index=n, name="H100", uuid=str(n), peers=sorted({*range(count)} - {n})) for n in range(count)]
    return Host(role="initiator", pid=1, gpus=gpus)


def rounds_of(count):
    return [[point.gpus for point in step] for step in steps_for(with_gpus(count), False) if step[0].test == "P2P"]


@pytest.mark.parametrize("count", range(1, 9))
def test_up_to_eight_gpus_all_meet_in_rounds_of_disjoint_pairs(count):
    rounds = rounds_of(count)
    assert sorted(itertools.chain(*rounds)) == list(itertools.permutations(range(count), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


def test_the_work_grows_linearly_beyond_eight_gpus():
    assert sum(map(len, rounds_of(16))) == 2 * sum(map(len, rounds_of(8)))


def faults_named(alter, quick=False, last_description=None, make_result=lambda: checked(server()), like=None):
    """Runs a check whose worker answers with a healthy server's points, after `alter` has changed each step."""
    result = make_result()
    healthy, result.points = {(point.test, point.subject): point for point in result.points}, []

    def ask(request, *_):
        if isinstance(request, worker.Describe):
            return (result.points and last_description) or make_result().hosts[0], {}
        return alter([structs.replace(healthy[p.test, p.subject], attempts=p.attempts) for p in request])

    def record(point, index=None, **_):
        result.points[slice(len(result.points), None) if index is None else slice(index, index + 1)] = [point]

    recorder, process = Mock(result=result, record=record), Mock(ask=ask, has_driver_hung=False)
    runner._ServerCheck(CheckOptions(quick=quick), recorder, process, like).run()
    return {part.name: part.reason for part in result.verdict.parts if part.status in ("fail", "warn")}


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("fault", ["hang", "wrong bytes"])
def test_a_gpu_that_breaks_a_round_of_pairs_is_named_alone(fault, quick):
    def alter(step):
        is_broken = any(point.test == "P2P" and 2 in point.gpus for point in step)
        return [structs.replace(p, status="failed", fault=fault, reason=fault) for p in step] if is_broken else step

    assert list(faults_named(alter, quick)) == ["GPU 2"]


def test_a_slower_repeat_of_a_gemm_keeps_its_wrong_results():
    def alter(step):
        if (step[0].test, step[0].subject) == ("GEMM", "GPU 1"):
            step[0].tflop_s, step[0].wrong_elements = (400, 0) if step[0].attempts == 1 else (390, 3)
        return step

    assert "3 of its results wrong" in faults_named(alter)["GPU 1"]


def test_a_part_that_is_gone_at_the_end_fails():
    last = server()
    del last.gpus[1], last.ports[2]
    assert list(faults_named(list, last_description=last)) == ["GPU 1", "mlx5_2"]


def with_a_lesser_gpu(name="node1"):
    result = checked(server(name))
    result.hosts[0].gpus[3].name = "H20"
    next(point for point in result.points if (point.test, point.subject) == ("GEMM", "GPU 3")).tflop_s = 140
    return result


def test_a_gpu_is_held_only_to_those_of_its_model_in_the_good_server():
    assert faults_named(list, make_result=with_a_lesser_gpu, like=with_a_lesser_gpu()) == {}


def test_a_gpu_is_held_only_to_those_of_its_model_in_the_fleet():
    checks = {name: with_a_lesser_gpu(name) for name in ("node1", "node2", "node3")}
    fleet = Mock(hosts=[check.hosts[0] for check in checks.values()], options={})
    fleet.checks = {name: check.points for name, check in checks.items()}
    assert list(slower_than_the_fleet(fleet)) == []


def test_only_a_server_that_passed_can_be_the_good_one(tmp_path):
    result = checked(server())
    for point in result.points:
        point.bandwidth_gb_s = 42 if point.test == "H2D" else point.bandwidth_gb_s
    store.save(result, path := tmp_path / "marginal.json")
    with pytest.raises(UsageError, match="did not pass"):
        runner.run(CheckOptions(like=str(path)), Mock())


def test_the_exports_name_the_failed_part():
    result = checked(server())
    result.hosts[0].gpus[2].health.remap_failed = True
    line, metrics = (view_of("check").exports[name](result, pytest.fail) for name in ("line", "prometheus"))
    assert line == "FAIL  GPU 2: could not remap faulty memory\n"
    assert 'xferbench_check_part{kind="gpu",name="GPU 2",status="fail"} 1.0' in metrics


@pytest.mark.system
def test_without_a_gpu_it_is_inconclusive_or_fails_as_expected(cli):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    outcome = cli("check", "--quick", "--format", "line", "-o", "good.json", env=hidden)
    assert (outcome.status, outcome.stdout.split()[0]) == (3, "INCONCLUSIVE")
    outcome = cli("check", "--quick", "--expect-gpus", "8", "-o", "bad.json", env=hidden)
    assert outcome.status == 1 and "0 of 8 GPUs are present" in outcome.stdout
    refused = cli("check", "--like", "bad.json")
    assert refused.status == 2 and "did not pass its own check" in refused.stderr


@pytest.mark.system
def test_every_test_runs_and_is_verified_without_torch(cli, fake_gpu, nics):
    nics.add("mlx5_0")
    nics.add("mlx5_1")
    outcome = cli("check", "-o", "c.json", env=nics.env(fake_gpu) | {"PYTHONPROFILEIMPORTTIME": "1"})
    transfers = [point for point in outcome.result["points"] if point["test"] != "counters"]
    assert len({point["test"] for point in transfers}) == 11, outcome.stderr
    assert [point for point in transfers if not point["verified"]] == []
    assert not re.search(r"\| +torch$", outcome.stderr, re.MULTILINE) and "| xferbench" in outcome.stderr


@pytest.mark.system
def test_a_wrong_gemm_fails_its_gpu(cli, fake_gpu):
    outcome = cli("check", "--quick", "-o", "c.json", env=fake_gpu | {"FAKE_GPUS": "1", "FAKE_GPU_WRONG_GEMM": "1"})
    assert outcome.status == 1 and "of its results wrong" in outcome.stdout


@pytest.mark.system
def test_it_runs_on_amd(cli, fake_hip):
    outcome = cli("check", "--quick", "-o", "c.json", env=fake_hip | {"FAKE_GPUS": "1"})
    verified = {point["test"] for point in outcome.result["points"] if point["verified"]}
    assert verified == {"H2D", "D2H", "GPU memory"}, outcome.stderr


def test_beside_another_job_a_slow_link_blames_nothing():
    result = checked(server())
    for point in result.points:
        if point.subject == "mlx5_0":
            point.status, point.is_busy, point.cause = "skipped", True, "another program is using it"
        elif (point.test, point.subject) == ("H2D", "GPU 1"):
            point.bandwidth_gb_s /= 2
    untested = [part.name for part in result.verdict.parts if part.status != "pass" and part.kind != "host"]
    assert (result.verdict.outcome, untested) == ("inconclusive", ["GPU 1", "mlx5_0"])


def test_a_real_h100_passes_on_a_quiet_host_and_does_not_fail_on_a_busy_one():
    quiet, busy = (xferbench.load(ROOT / f"results/check/{name}.json") for name in ("h100", "h100-busy-host"))
    assert (quiet.verdict.outcome, busy.verdict.outcome) == ("pass", "inconclusive")


def test_a_comparison_takes_the_transfers_of_two_checks():
    base, new = (xferbench.load(ROOT / "results/check/h100.json") for _ in range(2))
    assert xferbench.compare(base, new).outcome == "pass"
    new.points[1].bandwidth_gb_s /= 4
    new.points[1].repeats_gb_s = []
    assert xferbench.compare(base, new).outcome == "fail"


def test_other_firmware_than_the_good_servers_fails_that_part():
    result = checked(server())
    result.like = server("good")
    for port in (*result.hosts[0].ports, *result.like.ports):
        port.firmware = "28.39"
    assert result.verdict.outcome == "pass"
    result.hosts[0].ports[2].firmware = "28.36"
    assert [part.name for part in result.verdict.parts if part.status == "fail"] == ["mlx5_2"]


@pytest.mark.gpu
@pytest.mark.free_gpu
def test_a_real_gpu_is_verified_and_does_not_fail(cli):
    """A virtual machine's neighbours may leave its link in doubt, which is inconclusive."""
    outcome = cli("check", "-o", "c.json")
    assert outcome.status in (0, 3), outcome.stdout
    assert all(p["verified"] for p in outcome.result["points"] if p["initiator_seg"] == "vram")


@pytest.mark.system
def test_a_driver_that_never_starts_fails_and_the_rest_is_tested(cli):
    source = 'int cuInit() { char *shown = getenv("CUDA_VISIBLE_DEVICES"); return shown && !*shown ? 100 : pause(); }'
    source += "int cuGetErrorName() { return 1; }"
    compiler = ["cc", "-include", "stdlib.h", "-include", "unistd.h", "-shared", "-fPIC", "-xc", "-", "-o"]
    subprocess.run([*compiler, cli.folder / "libcuda.so.1"], input=source, text=True, check=True)
    outcome = cli("check", "--timeout", "4", "-o", "c.json", env={"LD_LIBRARY_PATH": str(cli.folder)})
    assert outcome.status == 1 and "the driver does not answer" in outcome.stdout
    assert "DRAM" in [point["test"] for point in outcome.result["points"]] and not cli.survivors()
