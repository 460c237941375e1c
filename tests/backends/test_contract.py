"""The one suite that every backend passes: on the CPU, on a GPU, and against the stand-in GPU driver."""

import importlib.util
from importlib import metadata

import pytest

from tests.fixtures.namespaces import ONLY_LOOPBACK
from tests.fixtures.stand_in_nvshmem import nvshmem_env
from xferbench import backends
from xferbench.gpu import driver, engines, vendor_info
from xferbench.testing import BackendContract

VRAM_ONLY = {"cuda-ipc", "hip-ipc", "nvshmem"}
DRAM_ONLY = {"shm", "cma", "null", "nixl-storage"}
OWN_GPU_RUNTIME = {"torch", "torch-copy", "nixl", "mooncake"}  # the stand-in driver cannot serve these
SAME_PAIRS_ONLY = {"torch"}
NEEDS_RDMA = {"verbs"}  # the stand-in NICs reach DRAM and the stand-in NVIDIA GPU only
NIXL = ("nixl", "nixl_cu12", "nixl_cu13")
EXTRAS = {"nixl": NIXL, "nixl-storage": NIXL, "mooncake": ("mooncake",)}
MOONCAKE_WITHOUT_CUDA = "mooncake-transfer-engine-non-cuda"
MARKS = {"mooncake": pytest.mark.netns} | dict.fromkeys(("torch", "torch-copy", "cuda-ipc"), pytest.mark.system)
LIMIT_S = 400  # beside other tests, each of a GPU sweep's thousands of waits lasts a time slice of every process


def places():
    for name in backends.BUILT_IN:
        if name not in VRAM_ONLY:
            yield pytest.param(name, "cpu", id=f"{name}-cpu", marks=MARKS.get(name, ()))
        if name not in DRAM_ONLY | SAME_PAIRS_ONLY | NEEDS_RDMA | vendor_info.other_backends(
            driver.vendor_info()
        ):  # NCCL has its own test
            yield pytest.param(
                name, "gpu", id=f"{name}-gpu", marks=[pytest.mark.gpu, pytest.mark.timeout(LIMIT_S + 20)]
            )
        if name not in DRAM_ONLY | OWN_GPU_RUNTIME | {"hip-ipc"}:
            yield pytest.param(name, "fake_gpu", id=f"{name}-fake-gpu", marks=pytest.mark.system)
        if name not in DRAM_ONLY | OWN_GPU_RUNTIME | NEEDS_RDMA | {"cuda-ipc", "nvshmem"}:
            yield pytest.param(name, "fake_hip", id=f"{name}-fake-hip", marks=pytest.mark.long)


@pytest.mark.parametrize(("name", "place"), list(places()))
class TestEveryBackend(BackendContract):
    @pytest.fixture(autouse=True)
    def choose(self, cli, name, place, request):
        if name in EXTRAS and not any(map(importlib.util.find_spec, EXTRAS[name])):
            pytest.skip(f"the {name} extra is not installed")
        if (name, place) == ("mooncake", "gpu") and any(metadata.distributions(name=MOONCAKE_WITHOUT_CUDA)):
            pytest.skip("this build of Mooncake moves DRAM only")
        self.cli, self.backend, self.arguments = cli, name, ("--filepath", str(cli.folder))
        if place != "cpu":
            self.pairs = (("dram", "vram"), ("vram", "dram"), ("vram", "vram"))
            self.pairs = self.pairs[1:] if backends.get(name).own_target_seg else self.pairs
        self.env = request.getfixturevalue(place) if place.startswith("fake") else None
        if name == "nvshmem":
            self.pairs = (("vram", "vram"),)
            self.env = nvshmem_env(self.env, cli.folder)
        if name == "verbs":
            nics = request.getfixturevalue("nics")
            nics.add("mlx5_0")
            self.env = nics.env(self.env)
        self.prefix = ONLY_LOOPBACK if backends.get(name).hazard else ()

    def _engines(self):
        return tuple(
            each for each in super()._engines() if self.backend != "hip-ipc" or each not in engines.NVIDIA_ONLY
        )

    def run_command(self, arguments, folder):
        outcome = self.cli.start(*arguments, env=self.env, prefix=self.prefix).finish(LIMIT_S)
        assert not self.cli.survivors()
        return outcome.status, outcome.stderr
