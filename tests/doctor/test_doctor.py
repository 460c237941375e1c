import json
import re
import signal
import socket

import pytest

from tests.fixtures.findings import AILING, on_server
from tests.fixtures.harness import SMALL, wait_until
from tests.fixtures.samples import make_point, make_result
from xferbench import backends
from xferbench.backends.options import BackendOptions
from xferbench.cli.doctor import doctor
from xferbench.doctor import gpu_checks, probe_run
from xferbench.doctor.checkup import Checkup, Doctor
from xferbench.doctor.text import format_checkup
from xferbench.errors import UsageError
from xferbench.gpu import driver, vendor_info
from xferbench.judge.assess import judge_hosts
from xferbench.system.facts import Host, Limits, Port
from xferbench.units import MIB


def probes_of(outcome):
    probes = json.loads(outcome.stdout)["probes"]
    return {(each["backend"], f"{each['initiator_seg']}/{each['target_seg']}"): each for each in probes}


@pytest.mark.system
def test_each_backend_is_tried_on_each_pair_and_the_rest_have_cause_and_remedy(cli, fake_gpu):
    (folder := cli.folder / "files").mkdir()
    variables = fake_gpu | {"FAKE_GPU_NO_PEERS": "1"}
    outcome = cli("doctor --json --backend shm,CUDA_IPC,file,null --filepath", folder, env=variables)
    assert outcome.status == 0, outcome.stdout
    probes = probes_of(outcome)
    assert len(probes) == 14
    assert {key for key, probe in probes.items() if probe["status"] == "ok"} == {
        ("shm", "dram/dram"), ("cuda-ipc", "dram/vram"), ("cuda-ipc", "vram/dram"),
        ("file", "dram/file"), ("file", "vram/file"),
    }  # fmt: skip
    assert probes["shm", "dram/dram"]["paths"].keys() == {"write", "read"}
    assert probes["null", "dram/dram"]["status"] == "unverified"
    peerless = probes["cuda-ipc", "vram/vram"]  # only connecting shows this
    assert peerless["cause"] == "GPU 0 has no peer access to GPU 1" and peerless["remedy"].startswith("see `nvidia-smi")
    document = json.loads(outcome.stdout)
    assert "no-peer-access" in [finding["code"] for finding in document["findings"]]
    assert [gpu["name"] for gpu in document["hosts"][0]["gpus"]] == ["Fake GPU"] * 2
    assert not list(folder.iterdir()) and not cli.survivors()


@pytest.mark.system
def test_a_backend_that_breaks_hides_no_other_backend_and_no_other_pair(cli, fake_gpu):
    outcome = cli("doctor --json --backend idle,half-installed,crashes,shm", env=fake_gpu | AILING)
    assert outcome.status == 1
    probes = probes_of(outcome)
    causes = {key: probe["cause"] for key, probe in probes.items() if probe["status"] == "failed"}
    assert "data check failed" in causes.pop(("idle", "dram/dram"))
    assert "killed by signal 9" in causes.pop(("crashes", "vram/dram"))
    assert {name for name, _ in causes} == {"half-installed"} and "does not load" in causes.popitem()[1]
    assert "xferbench run --backend idle" in probes["idle", "dram/dram"]["remedy"]
    assert probes["idle", "vram/vram"]["status"] == "unavailable"
    assert {probes[key]["status"] for key in [("shm", "dram/dram"), ("crashes", "vram/vram")]} == {"ok"}


@pytest.mark.system
def test_a_backend_that_hangs_is_ended_and_the_other_pairs_are_still_tried(cli, monkeypatch):
    monkeypatch.setattr(probe_run, "LIMIT_IN_TIMEOUTS", 2)
    monkeypatch.setenv("PYTHONPATH", AILING["PYTHONPATH"])
    monkeypatch.setenv("XFERBENCH_TEST_MARK", cli.mark)
    checkup = Doctor(BackendOptions(), timeout_s=1, target=None, token=None).examine(["never-loads"])
    assert not checkup.is_healthy and len(checkup.probes) == 4
    assert checkup.probes[0].cause == "it hung: no end within 2 s"
    wait_until(lambda: not cli.survivors(), "the probes to end")


def test_a_backend_that_breaks_between_its_write_and_its_read_has_failed(monkeypatch):
    def run(_doctor, sweep):
        write = make_point(initiator_seg=sweep["initiator_seg_type"][0], target_seg=sweep["target_seg_type"][0])
        return make_result([write], status="failed", error="the target was lost"), None

    monkeypatch.setattr(Doctor, "_run", run)
    checkup = Doctor(BackendOptions(), timeout_s=1, target=None, token=None).examine(["shm"])
    assert not checkup.is_healthy and [probe.cause for probe in checkup.probes] == ["the target was lost"] * 4


def test_ctrl_c_ends_the_probes(cli):
    running = cli.start("doctor --backend never-loads", env=AILING)
    wait_until(lambda: len(cli.survivors()) > 2, "a probe to start")
    running.process.send_signal(signal.SIGINT)
    assert running.finish(limit_s=20).status == 130
    wait_until(lambda: not cli.survivors(), "the probes to end")


@pytest.mark.system
def test_a_target_is_probed_and_described(cli, fake_gpu):
    target = cli.target(env=fake_gpu | {"XFERBENCH_TOKEN": "a shared secret"})
    outcome = cli("doctor --backend shm --target", target.address, env={"XFERBENCH_TOKEN": "a shared secret"})
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert "1: Fake GPU, 4 GiB, peers 0" in outcome.stdout.partition("\ntarget\n")[2]
    assert "\nshm      ok         no [1]" in outcome.stdout
    assert "[1] shm moves DRAM only\n    remedy: use cuda-ipc for VRAM" in outcome.stdout
    assert "secret" not in outcome.stdout + outcome.stderr


def test_pairs_with_vram_do_not_repeat_why_there_is_no_gpu(cli):
    outcome = cli("doctor --backend shm", env={"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""})
    unavailable_reason = outcome.stdout.partition(" none: ")[2].splitlines()[0]
    assert (outcome.stdout.count(unavailable_reason), outcome.stdout.count("needs a GPU")) == (1, 2)


def test_a_port_that_is_down_is_told_from_one_without_a_rate():
    states = {"eth0": ("up", 100), "eth1": ("up", None), "eth2": ("down", None)}
    ports = [
        Port(name=name, kind="ethernet", state=state, gbit_s=gbit_s, pci_address="0000:01:00.0")
        for name, (state, gbit_s) in states.items()
    ]
    host = Host(role="initiator", pid=1, ports=ports)
    text = format_checkup(Checkup(hosts=[host], interfaces_gb_s={}, probes=[], findings=[]))
    assert re.findall("eth.*", text) == ["eth0, up, 100 Gbit/s", "eth1, up, rate not known", "eth2, down"]


def test_gpu_checks_neither_import_from_the_current_folder_nor_write_to_it(tmp_path, monkeypatch):
    (tmp_path / "xferbench.py").write_text("raise SystemExit('a checkout without a compiled core')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(driver, "unavailable_reason", lambda: None)
    monkeypatch.setattr(gpu_checks, "commands", lambda: [f"run --backend shm --block-size 4K {' '.join(SMALL)}"])
    assert gpu_checks.run_checks(tmp_path / "sent.json", print)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["sent.json", "xferbench.py"]


def test_a_target_that_is_not_there_is_one_error(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        outcome = cli(f"doctor --timeout 1 --target 127.0.0.1:{unused.getsockname()[1]}")
    assert (outcome.status, outcome.stdout) == (1, "")
    assert "no target answered" in outcome.error or "hung" in outcome.error  # on a very slow machine


@pytest.mark.long
def test_every_built_in_backend_is_probed_without_a_failure(cli):
    outcome = cli("doctor --format json")
    assert outcome.status == 0, outcome.stdout
    assert {name for name, _ in probes_of(outcome)} == set(backends.names()) - vendor_info.other_backends(
        driver.vendor_info()
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [("--backend smh", "did you mean 'shm'"), ("--filepath /dev/null", "not a folder"), ("--target a:b", "a:b")],
)
def test_bad_options_are_refused_at_once(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        doctor.main(arguments.split(), standalone_mode=False)


def test_advice_on_links_and_container_limits():
    assert judge_hosts(on_server([]).hosts).findings == []  # a link at rest is no fault
    hosts = on_server([], pcie_width=4).hosts
    for host in hosts:
        host.rdma_devices = ["mlx5_0"]
        host.limits = Limits(memory_bytes=512 * MIB, cpu_cores=0.5, locked_memory_bytes=MIB, dev_shm_bytes=64 * MIB)
    codes = [finding.code for finding in judge_hosts(hosts).findings]
    assert codes == ["cpu-limit", "memory-limit", "locked-memory-limit", "small-dev-shm", "pcie-link"]
