"""These watch the whole GPU, so nothing else may use it meanwhile."""

import signal
import time

import pynvml
import pytest

from tests.fixtures.harness import wait_until

pytestmark = pytest.mark.gpu
TIMEOUT_S = 2


def busy_percent():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByIndex(0)).gpu


@pytest.mark.parametrize(
    ("engine", "blow"), [("resident", signal.SIGSTOP), ("resident", signal.SIGKILL), ("device", signal.SIGSTOP)]
)
def test_a_frozen_or_killed_initiator_leaves_the_gpu_free(cli, engine, blow):
    wait_until(lambda: busy_percent() == 0, "an idle GPU")
    shape = "--initiator-seg-type vram --target-seg-type dram --op-type write --block-size 4K --warmup-iter 1000000000"
    running = cli.start(f"run --engine {engine} --timeout {TIMEOUT_S}", shape)
    wait_until(lambda: busy_percent() > 90, "the kernel")
    running.process.send_signal(blow)
    wait_until(lambda: busy_percent() == 0, "a free GPU", TIMEOUT_S)


def test_a_resident_kernel_that_left_during_a_pause_comes_back(cli):
    wait_until(lambda: busy_percent() == 0, "an idle GPU")
    shape = "--initiator-seg-type vram --target-seg-type vram --op-type write --block-size 100K --pipeline-depth 3"
    running = cli.start("run --engine resident --duration 2s --no-ceiling", shape)
    wait_until(lambda: busy_percent() > 50, "the kernel")
    running.process.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    running.process.send_signal(signal.SIGCONT)
    assert running.finish().verified_points()
