import pytest

from tests.fixtures.harness import SMALL

POINT = "--block-size 4K --op-type write --target-seg-type dram --no-ceiling"


def limited(option):
    return ["bash", "-c", f'ulimit {option} && exec "$@"', "-"]


@pytest.fixture
def matrix(cli):
    (cli.folder / "all.txt").write_text("4K 4K 4K 4K 4K 4K\n" * 6)
    return "matrix all.txt --target-seg-type dram --initiator-seg-type dram --no-ceiling --num-iter 2 --cache hot"


def test_a_low_soft_limit_is_raised(cli, matrix):
    cli(matrix, prefix=limited("-Sn 48")).verified_points()


@pytest.mark.parametrize("limit", [48, 49, 50])
def test_a_hard_limit_that_a_run_outgrows_is_named(cli, matrix, limit):
    assert f"limit of {limit} open files" in cli(matrix, prefix=limited(f"-n {limit}")).error


@pytest.mark.parametrize("limit", [12, 16])
def test_a_hopeless_limit_is_named_at_once(cli, limit):
    running = cli.start("run --timeout 600", POINT, *SMALL, prefix=limited(f"-n {limit}"))
    assert f"limit of {limit} open files" in running.finish(limit_s=30).error


def test_a_local_target_that_cannot_start_says_why_at_once(cli):
    (cli.folder / "sitecustomize.py").write_text(
        "import xferbench.control.hub as hub\n"
        "def refuse(*_): raise OSError('no sockets today')\n"
        "hub.Hub.__init__ = refuse\n"
    )
    running = cli.start("run --timeout 600", POINT, *SMALL, env={"PYTHONPATH": str(cli.folder)})
    assert "local target could not start: OSError: no sockets today" in running.finish(limit_s=30).error
