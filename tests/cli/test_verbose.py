import pytest

from tests.fixtures.harness import SMALL

PLUG_IN = """
import os
from xferbench.backends.shm import Shm

def stumble(where):
    if os.environ.get("STUMBLE") == where:
        raise KeyError(where)

stumble("import")

class Clumsy(Shm):
    def load(self, setup):
        stumble(setup.role)
        return {}
"""
POINT = "--backend clumsy --block-size 4K --op-type write --target-seg-type dram"


@pytest.fixture
def stumbling(tmp_path):
    (tmp_path / "clumsy-0.dist-info").mkdir()
    (tmp_path / "clumsy-0.dist-info/METADATA").write_text("Name: clumsy\nVersion: 0\n")
    (tmp_path / "clumsy-0.dist-info/entry_points.txt").write_text("[xferbench.backends]\nclumsy = clumsy:Clumsy\n")
    (tmp_path / "clumsy.py").write_text(PLUG_IN)
    return lambda where: {"PYTHONPATH": str(tmp_path), "STUMBLE": where}


@pytest.mark.parametrize("where", ["initiator", "target", "import"])
def test_only_verbose_shows_a_plug_ins_traceback(cli, stumbling, where):
    assert "KeyError" in cli("run", POINT, *SMALL, env=stumbling(where)).error
    outcome = cli("run --verbose", POINT, *SMALL, env=stumbling(where))
    assert outcome.status != 0 and outcome.stderr.count("line 7, in stumble") == 1


def test_a_plug_in_that_does_not_load_on_another_host_shows_here(cli, stumbling):
    target = cli.target(env=stumbling("import"))
    outcome = cli("initiator --verbose --target", target.address, POINT, *SMALL, env=stumbling("nowhere"))
    assert "On the target" in outcome.stderr and "line 7, in stumble" in outcome.stderr


def test_nixlbench_takes_it_too(cli, stumbling):
    assert "line 7, in stumble" in cli("nixlbench --verbose --backend clumsy", env=stumbling("import")).stderr
