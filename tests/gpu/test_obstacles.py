"""GPUs that are there but refuse part of the work, on the stand-in driver."""

import json

from tests.fixtures.harness import SMALL

ONE_POINT = "--block-size 64K --op-type write"


def test_a_gpu_that_admits_one_process_skips_only_the_cases_that_need_two(cli, fake_gpu, tmp_path):
    exclusive = fake_gpu | {"FAKE_GPUS": "1", "FAKE_GPU_EXCLUSIVE": str(tmp_path)}
    outcome = cli("run", ONE_POINT, *SMALL, env=exclusive)
    assert outcome.status == 0, outcome.stderr
    assert [point["status"] for point in outcome.points] == ["ok", "ok", "skipped", "skipped"]
    assert "EXCLUSIVE_PROCESS" in " ".join(outcome.points[1]["warnings"])  # why it went another way
    assert all("-c DEFAULT" in point["reason"] for point in outcome.points[2:])


def test_a_driver_older_than_nvrtc_is_named_and_its_kernels_are_not_advised(cli, fake_gpu):
    old = fake_gpu | {"FAKE_GPU_OLD_DRIVER": "1"}
    shape = "--initiator-seg-type vram --target-seg-type vram --op-type write --block-size 64 --batch-size 1024"
    outcome = cli("run --engine auto,kernel", shape, *SMALL, env=old)
    chosen, named = outcome.points
    assert (outcome.status, chosen["status"], named["status"]) == (0, "ok", "skipped")
    assert "update the driver" in named["reason"]
    assert any("update the driver" in warning for warning in chosen["warnings"])
    assert "--engine kernel moves" not in " ".join((outcome.stdout + outcome.stderr).split())

    probes = json.loads(cli("doctor --json --backend cuda-ipc", env=old).stdout)["probes"]
    assert "update the driver" in probes[-1]["warnings"][0]
